"""The step that trains a model."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from vlmcore.config.train import LARGE_WIDTH, Scale, TrainSettings
from vlmcore.data.examples import Examples
from vlmcore.data.schedule import Schedule
from vlmcore.data.splitting import image_groups
from vlmcore.errors import InputError
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.hardware import GIB, Hardware
from vlmcore.models.families.registry import family_of
from vlmcore.models.loading.overlays import DORA_MAGNITUDE, inject_lora
from vlmcore.models.source import Source
from vlmcore.models.tuning import adapter_to_continue, trainable, tune
from vlmcore.steps.recipe import Splits, Step
from vlmcore.train.job import Batches, TrainJob
from vlmcore.train.memory import Choice, Footprint, choose_for_training
from vlmcore.train.objective import Objective, SumObjective
from vlmcore.train.retaining import Retaining

TRIAL_STEPS = 2
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
_AS_A_TRIAL: dict[str, Any] = {"max_steps": TRIAL_STEPS, "save_every": TRIAL_STEPS}
_AS_A_TRIAL |= dict.fromkeys(("epochs", "eval_every", "keep_best", "patience"))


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

    def waits_for(self) -> Step | None:
        if self.given:
            return None
        retaining = self._retainers_step
        return (retaining and retaining.waits_for()) or super().waits_for()

    @property
    def _retainers_step(self) -> "Train | None":
        return self.recipe.retainer.step("train", Train) if self.recipe.retainer else None

    def _retaining(self) -> Retaining | None:
        if self.given or not (
            (step := self._retainers_step) and (own := self.recipe.config.retain)
        ):
            return None
        job, count = step.job(), math.ceil(own.share * self.resolved().batch)
        assert isinstance(job.objective, SumObjective)
        return Retaining(job.objective, job.examples, own.weight, count, job.seed)

    def is_done(self) -> bool:
        return self.recipe.has_stand_ins or self.job().is_finished()

    @property
    def chooses_a_checkpoint(self) -> bool:
        return bool(self.settings.chooses_by)

    def check_model(self) -> None:
        self.footprint()

    def job(self) -> TrainJob:
        recipe, rows = self.recipe, self.usable(self.rows())
        if not rows["train"]:
            raise InputError(f"no rows are left for {self.name}")
        validates = bool(self.settings.chooses_by) and "validation" in rows
        if validates and not rows["validation"]:
            raise InputError(f"no validation rows are left for {self.name} to choose a step by")
        examples = rows["train"].in_canonical_order()
        changes = _AS_A_TRIAL if recipe.is_trial else {}
        if self.settings.groups_rows and not self._shares_images(examples):
            changes = changes | {"group_by_image": False}  # which leaves it out of the key
        return TrainJob(
            name=self.name,
            store=recipe.store,
            source=self.given or self.start(),
            dtype=recipe.dtype,
            seed=recipe.config.seed,
            settings=self.resolved().model_copy(update=changes),
            objective=self.objective(),
            examples=examples,
            weights=self._weights(examples),
            held_out=rows.get("validation" if validates else "eval") or None,
            given=self.given,
            features=recipe.features,
            generation=self.generation or recipe.config.generation_settings(),
            batches=self.batches(),
            code=recipe.code,
            retaining=self._retaining(),
            validation=rows.get("validation"),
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

    def _shares_images(self, rows: Examples) -> bool:
        if not self.recipe.reads_an_image_once:
            return False
        return bool((image_groups(rows) != np.arange(len(rows))).any())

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
        # A stand-in has no adapter to go on with, and a new one is of like size.
        unknown = {"lora": {"same_adapter"}} if self.recipe.source.stands_for else None
        tuned = self.settings.model_dump_json(
            include={"lora", "parts", "optimizer"}, exclude=unknown
        )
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
        if (retaining := self._retainers_step) and (retain := recipe.config.retain):
            teacher += retaining.teacher_bytes() if retaining.teacher_bytes else 0
            if rows := retaining.recipe.rows().get("train"):
                longest = max(longest, rows.lengths()["max"] + retain.max_new_tokens)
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
