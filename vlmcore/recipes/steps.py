"""The kinds of step that a recipe lists.

A step is given what it reads as functions, such as an earlier step's `model`. So listing steps
computes nothing, and asking one raises `NotYetError` while an earlier step has still to run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from vlmcore.config.evaluation import Evaluation as Scoring
from vlmcore.config.grid import SWEEP_TAG
from vlmcore.config.train import LARGE_WIDTH, Scale
from vlmcore.config.train import Train as TrainSettings
from vlmcore.data.examples import Examples
from vlmcore.data.overlap import Overlap
from vlmcore.data.schedule import Schedule
from vlmcore.data.splitting import validation_of
from vlmcore.errors import InputError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import BEFORE, Evaluation, Evaluator, Trial
from vlmcore.hardware import GIB, Hardware
from vlmcore.hashing import digest
from vlmcore.models.families import family_of
from vlmcore.models.features import Features
from vlmcore.models.overlays import DORA_MAGNITUDE, inject_lora
from vlmcore.models.source import Source
from vlmcore.models.tuning import adapter_to_continue, trainable, tune
from vlmcore.precompute.computation import Computation
from vlmcore.precompute.job import TableJob
from vlmcore.recipes.finishing import Finishing
from vlmcore.recipes.lineage import overlap_with_training
from vlmcore.store.tables import Table
from vlmcore.train.batches import Batches
from vlmcore.train.job import NotYetError, TrainJob
from vlmcore.train.memory import Choice, Footprint, choose_for_training
from vlmcore.train.objective import Objective

if TYPE_CHECKING:
    from vlmcore.recipes.base import Recipe

StepKind = Literal["prepare", "precompute", "train", "evaluate"]
Splits = dict[str, Examples]
"""The rows of `train` and, if the run has any, of `eval` and `validation`."""
TRIAL_STEPS = 2
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
_AS_A_TRIAL: dict[str, Any] = {"max_steps": TRIAL_STEPS, "save_every": TRIAL_STEPS}
_AS_A_TRIAL |= dict.fromkeys(("epochs", "eval_every", "keep_best", "patience"))
_VALIDATES = "validates"  # the column that marks such rows among those that `Evaluate` scores
_CHOSEN_ON_THESE_ROWS = (
    "This run began without a validation split, so these rows also chose the step that was kept. "
    "`vlmflow run` chooses on other rows."
)


def with_validation(splits: Splits, recipe: "Recipe[Any]") -> Splits:
    """A run that chooses a step, or is one of a sweep, sets training rows aside to choose by."""
    chooses = any(step.settings.chooses_by for step in recipe.training_steps)
    if not ({"train", "eval"} <= splits.keys() and (chooses or _is_of_a_sweep(recipe))):
        return splits
    if "wording" not in (rows := splits["train"]).table.column_names:
        return splits  # an earlier release prepared them, and its run goes on as it began
    if not (chosen := validation_of(rows)).any():
        raise InputError("one training row is too few to set a validation split aside")
    return splits | {"train": rows.select(~chosen), "validation": rows.select(chosen)}


def _is_of_a_sweep(recipe: "Recipe[Any]") -> bool:
    return SWEEP_TAG in recipe.config.tracking.tags


@dataclass
class Step:
    kind: ClassVar[StepKind]

    recipe: "Recipe[Any]"
    name: str

    def failed_keys(self) -> set[str]:
        """Of the rows that failed up to this step. A later failure leaves its work as it was."""
        names = [step.name for step in self.recipe.steps]
        so_far = names[: names.index(self.name) + 1]
        return {key for name in so_far for key in self.recipe.failed_rows.get(name, ())}

    def check_rows(self) -> None:
        """Raise `InputError` for what would otherwise fail this step, hours later."""

    def usable(self, splits: Splits) -> Splits:
        return {split: rows.without(self.failed_keys()) for split, rows in splits.items()}


@dataclass
class Prepare(Step):
    """Checks and encodes the rows, with the recipe's `encoder`."""

    kind = "prepare"

    name: str = "prepare"


@dataclass
class TableStep(Step, ABC):
    """Fills tables, a shard at a time."""

    _: KW_ONLY
    rows: Callable[[], Splits]

    @property
    def on_devices(self) -> bool:
        """Else it needs no model, and runs in the run's own process."""
        return True

    @abstractmethod
    def tables(self) -> dict[str, TableJob]:
        """What there is to fill, by name."""

    @abstractmethod
    def results(self) -> Evaluation | None:
        """What the filled tables show. It logs its own warnings."""

    def _sped_up(self, job: TableJob, features: Features | None) -> TableJob:
        own = self.recipe.config.compute
        return replace(job, features=features, compile=own.compile, cuda_graphs=own.cuda_graphs)


@dataclass
class Precompute(TableStep):
    """Fills a table with what `compute` finds for each row, under a frozen `model` or none."""

    kind = "precompute"

    _: KW_ONLY
    model: Callable[[], Source] | None
    compute: Callable[[], Computation]
    needed: bool = True
    dtype: Callable[[], str] | None = None  # by default the run's
    most_bytes: Callable[[], int] | None = None  # for `plan`, while its rows are not yet known
    like_base: bool = True  # the model is the run's or trained from it, so it shares its tower
    summarise: Callable[[], Evaluation] | None = None

    @property
    def on_devices(self) -> bool:
        return self.model is not None

    def job(self) -> TableJob:
        recipe, rows = self.recipe, Examples.joined([*self.usable(self.rows()).values()])
        model = self.model() if self.model else None
        # A reference must round as its policy does, whose adapter stays apart if it goes on.
        loras = (step.settings.lora for step in recipe.training_steps)
        merge = not (self.like_base and any(lora and lora.same_adapter for lora in loras))
        dtype = self.dtype() if self.dtype else recipe.dtype
        job = TableJob.of(recipe.store, self.compute(), model, dtype, rows, merge, recipe.code)
        return self._sped_up(job, recipe.features) if model and self.like_base else job

    def tables(self) -> dict[str, TableJob]:
        return {self.name: job} if self.needed and len((job := self.job()).examples) else {}

    def filled(self) -> Table:
        """The table, for a later step whose rows are made from it."""
        if (job := self.job()).missing():
            raise NotYetError(f"it depends on what {self.name} finds")
        return job.table

    def results(self) -> Evaluation | None:
        return self.summarise() if self.summarise else None


@dataclass(frozen=True)
class Candidate:
    """A model on trial."""

    model: Source
    computation: Computation
    keyed: Callable[[Examples], Examples]  # the rows as its table has them
    features: Features | None
    merge: bool = False
    dtype: str | None = None  # by default the run's


@dataclass
class Trials(TableStep):
    """Fills a table for each of several models, on the same held-out rows. There may be none."""

    kind = "evaluate"

    @abstractmethod
    def candidates(self) -> dict[str, Candidate]:
        """By the names of their tables."""

    def tables(self) -> dict[str, TableJob]:
        """One model under two names is computed once."""
        distinct = {job.table.entry.key: (name, job) for name, job in self._jobs().items()}
        return dict(distinct.values())

    def trials(self) -> dict[str, Trial]:
        return {name: Trial.of(job) for name, job in self._jobs().items()}

    def overlap(self, trials: Mapping[str, Trial]) -> Overlap:
        """Of their rows, with all that trained a model of this run or an earlier one."""
        recipe, rows = self.recipe, [*trials.values()][-1].rows
        models = recipe.source, *recipe.pins.models.values()
        return overlap_with_training(rows, recipe.prepared, models, recipe.store)

    def deliver(self) -> Path | None:
        """Write the file that the user asked for, if any, once the tables are filled."""
        return None

    def asked(self) -> Examples:
        """The held-out rows and, in a sweep, those by which its runs are ranked."""
        splits = self.usable(self.rows())
        held_out, ranking = splits["eval"], splits.get("validation")
        if not (held_out and ranking and _is_of_a_sweep(self.recipe)):
            return held_out
        marks = {_VALIDATES: [False] * len(held_out) + [True] * len(ranking)}
        return Examples.joined([held_out, ranking]).with_columns({_VALIDATES: pa.bool_()}, **marks)

    def _jobs(self) -> dict[str, TableJob]:
        if "eval" not in self.recipe.prepared or not (rows := self.asked()):
            return {}
        recipe, candidates = self.recipe, self.candidates()
        views = {name: candidate.keyed(rows) for name, candidate in candidates.items()}
        # A row that failed under one model is left out for all, so that they stay comparable.
        keys = zip(*(view.column("key") for view in views.values()), strict=True)
        sound = np.fromiter(map(self.failed_keys().isdisjoint, keys), bool)
        jobs = {}
        for name, own in candidates.items() if sound.any() else ():
            rows, dtype = views[name].select(sound), own.dtype or recipe.dtype
            job = TableJob.of(
                recipe.store, own.computation, own.model, dtype, rows, own.merge, recipe.code
            )
            jobs[name] = self._sped_up(job, own.features)
        return jobs


@dataclass
class Evaluate(Trials):
    """Scores `model`, and `against` before it, on the held-out rows."""

    name: str = "evaluate"
    _: KW_ONLY
    model: Callable[[], Source]
    compute: Callable[[], Computation]
    evaluator: Callable[[], Evaluator]
    against: Callable[[], Source | None] | None = None
    compute_before: Callable[[], Computation] | None = None  # if `against` needs another
    between: Mapping[str, Callable[[], tuple[Source, Computation]]] = field(default_factory=dict)
    table: str = "after"  # the name of `model`'s
    keyed: Callable[[Examples, str], Examples] = lambda rows, _table: rows
    finishing: type[Finishing] = Finishing

    def candidates(self) -> dict[str, Candidate]:
        def on_trial(table: str, model: Source, computation: Computation) -> Candidate:
            features, merge = self.recipe.features, table == BEFORE
            return Candidate(model, computation, lambda x: self.keyed(x, table), features, merge)

        after = {self.table: on_trial(self.table, self.model(), self.compute())}
        if not (against := self.against and self.against()):
            return after
        compute = self.compute_before or self.compute
        between = {name: on_trial(name, *own()) for name, own in self.between.items()}
        return {BEFORE: on_trial(BEFORE, against, compute())} | between | after

    def tables(self) -> dict[str, TableJob]:
        """Once those of the candidates are filled, also those that finish their cut answers."""
        tables = super().tables()
        if not any(job.missing() for job in tables.values()):
            longer = {name: own.longer for name, own in self._answers(tables).items()}
            tables |= {f"{name}_finished": job for name, job in longer.items() if job}
        return tables

    def trials(self) -> dict[str, Trial]:
        answers = self._answers(jobs := self._jobs())
        return {n: answers[n].finished() if n in answers else Trial.of(x) for n, x in jobs.items()}

    def deliver(self) -> None:
        for answers in self._answers(self._jobs()).values():
            answers.share()

    def _answers(self, jobs: Mapping[str, TableJob]) -> dict[str, Finishing]:
        greedy = {name: job for name, job in jobs.items() if job.computation.answer_limit}
        return {
            n: self.finishing(self.recipe, job, self.failed_keys()) for n, job in greedy.items()
        }

    def check_rows(self) -> None:
        if held_out := self.recipe.rows().get("eval"):
            with suppress(NotYetError):  # this evaluator reads what earlier steps find
                self.evaluator().check(held_out)

    def results(self) -> Evaluation | None:
        if not (trials := self.trials()):
            return None
        is_chosen = any(step.settings.chooses_by for step in self.recipe.training_steps)
        doubts = [_CHOSEN_ON_THESE_ROWS] * (is_chosen and "validation" not in self.recipe.rows())
        validation = None
        if _VALIDATES in (last := trials[self.table]).rows.table.column_names:
            validates = last.rows.column(_VALIDATES).astype(bool)
            validation = last.select(validates)
            trials = {name: trial.select(~validates) for name, trial in trials.items()}
        found = self.evaluator().judge(trials, doubts=doubts, overlap=self.overlap(trials))
        if found.scores and (last_answers := self._answers(self._jobs()).get(self.table)):
            found.scores["max_new_tokens"] = last_answers.final_limit
        if validation and validation.rows:
            found.metrics.update(self._validated(validation))
            found.keys["validation"] = digest(sorted(validation.rows.column("lot").tolist()))
        return found

    def _validated(self, trial: Trial) -> dict[str, float]:
        evaluator = self.evaluator()
        try:
            evaluator.check(trial.rows)
        except InputError:  # training rows need not suit the held-out rows' metric
            if not isinstance(evaluator, AnswerEvaluator):
                raise
            evaluator = replace(evaluator, settings=Scoring(metric="correct"), own=None)
        return {f"{name}/validation": x for name, x in evaluator.mark(*trial).metrics.items()}


@dataclass
class Train(Step):
    """Trains the model `start` on `rows`, by `objective`."""

    kind = "train"
    whose_bytes: ClassVar[str] = "the teacher's"

    _: KW_ONLY
    start: Callable[[], Source]
    objective: Callable[[], Objective]
    rows: Callable[[], Splits]
    settings: TrainSettings
    batches: Callable[[], Batches] = Batches
    generation: dict[str, Any] | None = None  # in place of the config's `generation_settings`
    given: Source | None = None  # a finished model that stands for this step
    teacher_bytes: Callable[[], int] | None = None  # of a frozen model that each rank holds too
    summarise: Callable[[TrainJob], Evaluation | None] | None = None

    def job(self) -> TrainJob:
        recipe, rows = self.recipe, self.usable(self.rows())
        if not rows["train"]:
            raise InputError(f"no rows are left for {self.name}")
        validates = bool(self.settings.chooses_by) and "validation" in rows
        if validates and not rows["validation"]:
            raise InputError(f"no validation rows are left for {self.name} to choose a step by")
        examples = rows["train"].in_canonical_order()
        return TrainJob(
            name=self.name,
            store=recipe.store,
            source=self.given or self.start(),
            dtype=recipe.dtype,
            seed=recipe.config.seed,
            settings=self.resolved().model_copy(update=_AS_A_TRIAL if recipe.is_trial else {}),
            objective=self.objective(),
            examples=examples,
            weights=self._weights(examples),
            held_out=rows.get("validation" if validates else "eval") or None,
            given=self.given,
            features=recipe.features,
            generation=self.generation or recipe.config.generation_settings(),
            batches=self.batches(),
            code=recipe.code,
        )

    def schedule(self, rows: Examples) -> Schedule:
        """The one that these rows would have, for its length."""
        return Schedule(self.resolved(), len(rows), self.recipe.config.seed, self._weights(rows))

    def resolved(self) -> TrainSettings:
        return self.settings.resolved(self.scale)

    @property
    def scale(self) -> Scale:
        """By the prepared rows, so that it is known before any step has chosen among them."""
        config = self.recipe.source.raw_config
        text = config.get("text_config") or config
        width = next(filter(None, map(text.get, _WIDTHS)), LARGE_WIDTH)
        return Scale(len(self.recipe.prepared["train"].examples), width)

    def _weights(self, rows: Examples) -> np.ndarray | None:
        weights = np.array(self.recipe.config.data.weights)
        return weights[rows.column("source")] if (weights != 1).any() else None

    def model(self) -> Source:
        """What this step makes."""
        job = self.job()
        if self.recipe.has_stand_ins and not job.is_finished():
            return job.source.model_copy(update={"weights": f"to come from {job.entry.key}"})
        return job.trained()

    def footprint(self) -> Footprint:
        tuned = self.settings.model_dump_json(include={"lora", "parts", "optimizer"})
        return _footprint(self.recipe.source.model_dump_json(), tuned, self.recipe.dtype)

    def longest_row(self) -> int:
        """Sampled answers make a row longer than it was prepared, and a teacher may read more."""
        splits = self.recipe.rows, self.rows
        return int(max(rows()["train"].column("tokens").max() for rows in splits))

    def sample_bytes(self, job: TrainJob) -> int:
        """What it stores besides checkpoints and the model."""
        return 0

    def choose_compute(self, hardware: Hardware, longest: int | None = None) -> Choice:
        """`longest` stands in for the rows."""
        recipe, footprint = self.recipe, self.footprint()
        longest = longest or self.longest_row()
        teacher = self.teacher_bytes() if self.teacher_bytes else 0
        hardware = replace(hardware, memory=max(0, hardware.memory - teacher))
        choice = choose_for_training(
            footprint, recipe.config.compute, hardware, longest, recipe.encoder.takes_images
        )
        why = f"beside {self.whose_bytes} {teacher / GIB:.1f} GiB, " if teacher else ""
        return replace(choice, bytes_needed=choice.bytes_needed + teacher, why=why + choice.why)

    def results(self) -> Evaluation | None:
        """What the finished training shows besides its curves."""
        return self.summarise(self.job()) if self.summarise else None


@lru_cache(maxsize=16)
def _footprint(source_json: str, tuned_json: str, dtype: str) -> Footprint:
    """A run asks for each stage several times, and a large model's skeleton takes seconds."""
    source = Source.model_validate_json(source_json)
    skeleton = family_of(source).skeleton(source)
    settings = TrainSettings.model_validate_json(tuned_json)
    is_adapted = settings.lora and "language_model" in settings.lora.parts
    if source.is_quantised and "language_model" in settings.parts and not is_adapted:
        raise InputError(
            "model.quantize: 4-bit weights cannot train. Set train.lora, or model.quantize: none."
        )
    if settings.lora and settings.lora.same_adapter:
        inject_lora(skeleton.network, adapter_to_continue(source, settings.lora))
    tune(skeleton, settings, seed=0)
    if source.is_quantised and any(DORA_MAGNITUDE in name for name in trainable(skeleton)):
        raise InputError("train.lora.dora needs the whole weights, so it takes no model.quantize")
    footprint = Footprint.of(skeleton, dtype, source.is_quantised)
    return replace(footprint, moments=2 if settings.optimizer == "adamw" else 1)
