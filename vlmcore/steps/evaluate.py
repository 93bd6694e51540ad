"""Steps that score models on the held-out rows. Their per-row results are tables too."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from vlmcore.config.evaluation import Scoring
from vlmcore.data.examples import Examples
from vlmcore.data.overlap import Overlap
from vlmcore.errors import InputError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import BEFORE, Evaluation, Evaluator, Trial
from vlmcore.hashing import digest
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.precompute.computation import Computation
from vlmcore.precompute.job import TableJob
from vlmcore.steps.finishing import Finishing
from vlmcore.steps.lineage import overlap_with_training
from vlmcore.steps.precompute import TableStep
from vlmcore.steps.recipe import Step

_VALIDATES = "validates"  # the column that marks such rows among those that `Evaluate` scores
_CHOSEN_ON_THESE_ROWS = (
    "This run began without a validation split, so these rows also chose the step that was kept. "
    "`vlmflow run` chooses on other rows."
)


@dataclass(frozen=True)
class Candidate:
    """A model on trial."""

    model: Source | None  # a server has none
    computation: Computation
    keyed: Callable[[Examples], Examples]  # the rows as its table has them
    features: Features | None
    merge: bool = False
    dtype: str | None = None  # by default the run's


@dataclass
class EvalStep(TableStep):
    """Fills a table for each of several models, on the same held-out rows. There may be none."""

    kind = "evaluate"

    @abstractmethod
    def candidates(self) -> dict[str, Candidate]:
        """By the names of their tables."""

    def waits_for(self) -> Step | None:
        return super().waits_for() if "eval" in self.recipe.prepared else None

    def tables(self) -> dict[str, TableJob]:
        """One model under two names is computed once, if both have the rows by the same keys."""
        distinct = {
            (job.table.entry.key, *job.examples.column("key")): (name, job)
            for name, job in self._jobs().items()
        }
        return dict(distinct.values())

    def trials(self) -> dict[str, Trial]:
        return {name: Trial.of(job) for name, job in self._jobs().items()}

    def overlap(self, trials: Mapping[str, Trial]) -> Overlap:
        """Of their rows, with all that trained a model of this run or an earlier one."""
        recipe, rows = self.recipe, [*trials.values()][-1].rows
        models = recipe.source, *recipe.pins.models.values(), *recipe.pins.rivals
        return overlap_with_training(rows, recipe.rows_read, models, recipe.store)

    def deliver(self) -> Path | None:
        """Write the file that the user asked for, if any, once the tables are filled."""
        return None

    def asked(self) -> Examples:
        """The held-out rows and, in a sweep, those by which its runs are ranked."""
        splits = self.usable(self.rows())
        held_out, ranking = splits["eval"], splits.get("validation")
        if not (held_out and ranking and self.recipe.is_of_a_sweep):
            return held_out
        marks = {_VALIDATES: [False] * len(held_out) + [True] * len(ranking)}
        return Examples.joined([held_out, ranking]).with_columns({_VALIDATES: pa.bool_()}, **marks)

    def _jobs(self) -> dict[str, TableJob]:
        if "eval" not in self.recipe.prepared or not (rows := self.asked()):
            return {}
        if not (candidates := self.candidates()):
            return {}
        recipe = self.recipe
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
class Evaluate(EvalStep):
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
        if rivals := self.recipe.pins.rivals:
            own = after[self.table]
            return {f"rival{n}": replace(own, model=x) for n, x in enumerate(rivals, 1)} | after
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
            self.evaluator().check(held_out)

    def answers(self) -> dict[str, Trial]:
        """On the held-out rows alone."""
        return without_validation(self.trials())[0]

    def results(self) -> Evaluation | None:
        trials, validation = without_validation(self.trials())
        if not trials:
            return None
        is_chosen = any(step.chooses_a_checkpoint for step in self.recipe.steps)
        doubts = [_CHOSEN_ON_THESE_ROWS] * (is_chosen and "validation" not in self.recipe.rows())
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


def without_validation(trials: dict[str, Trial]) -> tuple[dict[str, Trial], Trial | None]:
    """And the last model's trial on the validation rows, if it answered any."""
    last = next(reversed(trials.values()), None)
    if not last or _VALIDATES not in last.rows.table.column_names:
        return trials, None
    validates = last.rows.column(_VALIDATES).astype(bool)
    return {name: own.select(~validates) for name, own in trials.items()}, last.select(validates)
