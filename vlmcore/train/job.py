"""One training stage: what determines its weights, and where the store keeps them."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlmcore.config.run import ModelSettings
from vlmcore.config.train import TrainSettings
from vlmcore.data.examples import Examples
from vlmcore.data.schedule import Schedule
from vlmcore.data.splitting import image_groups
from vlmcore.errors import DamagedError, InputError, RunError
from vlmcore.hashing import digest
from vlmcore.models.base import Model
from vlmcore.models.export.folder import write_trained
from vlmcore.models.families.registry import family_of
from vlmcore.models.features import Features
from vlmcore.models.source import Source, recorded_base, require_base, resolve_model
from vlmcore.models.tuning import Tuning, tune
from vlmcore.store.checkpoints import Checkpoints
from vlmcore.store.files import (
    MANIFEST,
    check,
    read_manifest,
    refresh_listing,
    remove,
    write_manifest,
)
from vlmcore.store.journal import Journal
from vlmcore.store.root import Entry, Store
from vlmcore.store.rungs import Rung
from vlmcore.train.engine import Engine
from vlmcore.train.objective import Objective, OptimizerStep
from vlmcore.train.retaining import Retaining
from vlmcore.train.steps import StepBuilder

VERSION = 1

log = logging.getLogger(__name__)


class Batches:
    """Where the loop gets its steps: by default the job's rows. Every rank makes the same calls."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # as of the last step given. Each checkpoint holds it.

    @property
    def has_ended(self) -> bool:
        """Whether the last step that it gave is to be the training's last."""
        return False

    def can_resume(self, job: "TrainJob", step: int) -> bool:
        """Whether it can give the steps after this one, as an unbroken run would."""
        return True

    def begin(self, job: "TrainJob", model: Model) -> None:
        """`model` is as training starts, before a checkpoint or a strategy has changed it."""

    def steps(
        self, job: "TrainJob", engine: Engine, builder: StepBuilder, numbers: range
    ) -> Iterator[OptimizerStep]:
        return builder.ahead(job.examples, [(n, job.schedule.rows_of(n)) for n in numbers])

    def evaluate(self, job: "TrainJob", engine: Engine, builder: StepBuilder) -> dict[str, float]:
        """The held-out rows' figures."""
        assert job.held_out is not None
        count = math.ceil(len(job.held_out) / job.settings.batch)
        plan = [(0, rows) for rows in np.array_split(np.arange(len(job.held_out)), count)]
        engine.model.eval()
        with torch.no_grad():
            metrics = job.objective.evaluate(engine, builder.ahead(job.held_out, plan))
        engine.model.start_training(job.objective.dropout)
        return metrics


@dataclass(frozen=True)
class TrainJob:
    """All that a rank needs to train one model."""

    name: str
    store: Store
    source: Source
    dtype: str
    seed: int
    settings: TrainSettings
    objective: Objective
    examples: Examples  # in canonical order
    held_out: Examples | None
    given: Source | None = None  # a finished model that stands for this stage
    features: Features | None = None
    weights: np.ndarray | None = None  # of `examples`, unless all are 1
    generation: dict[str, Any] = field(default_factory=dict)  # for its checkpoints to record
    batches: Batches = field(default_factory=Batches)
    code: dict[str, str] = field(default_factory=dict)  # the version of an installed recipe
    retaining: Retaining | None = None
    validation: Examples | None = None  # on which a sweep's runs are judged at its rungs

    @cached_property
    def entry(self) -> Entry:
        description = {
            "name": self.name,
            "version": VERSION,
            "seed": self.seed,
            "rows": self.examples.digest(),
            "model.dtype": self.dtype,
            **self.source.fingerprints,
            **self.settings.maths(),
            **self.objective.settings,
            **self.code,
            **(self.retaining.settings if self.retaining else {}),
        }
        if self.weights is not None:
            description["data.weights"] = digest(self.weights.tolist())
        if self.settings.chooses_by and self.held_out:
            description["held_out"] = self.held_out_key
            description |= self.objective.held_out_settings(self.held_out.in_canonical_order())
        if self.given:
            description = {key: description[key] for key in ("name", "version", "rows")}
            description["given"] = self.given.fingerprints
        return self.store.entry("models", description)

    @cached_property
    def schedule(self) -> Schedule:
        groups = image_groups(self.examples) if self.settings.groups_rows else None
        return Schedule(self.settings, len(self.examples), self.seed, self.weights, groups)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.entry.folder)

    @property
    def model_folder(self) -> Path:
        if self.given:
            return [self.given.folder, *self.given.overlays][-1]
        return self.entry.folder / "model"

    @property
    def curves(self) -> Journal:
        return Journal(self.entry.folder / "metrics.jsonl")

    @cached_property
    def held_out_key(self) -> str:
        """Marks the held-out points of `curves`, since runs with other such rows share them."""
        return self.held_out.in_canonical_order().digest() if self.held_out else ""

    def rung(self, step: int) -> Rung:
        assert self.validation
        return Rung(self.entry.folder, step, self.validation.in_canonical_order().digest())

    def load(self, deferred: bool = False) -> Model:
        """Earlier adapters are merged, except one that is to go on."""
        goes_on = self.settings.lora and self.settings.lora.same_adapter
        return family_of(self.source).load(self.source, self.dtype, not goes_on, deferred)

    def tuned(self) -> tuple[Model, Tuning]:
        """The model as training starts, with deferred weights."""
        model = self.load(deferred=True)
        self.objective.adapt(model)
        return model, tune(model, self.settings, self.seed)

    def is_finished(self) -> bool:
        return bool(self.given) or (self.model_folder.exists() and not self._damage())

    def mend(self) -> None:
        """Remove a damaged model, and tell a whole one where this run found its base."""
        if self.given or not self.model_folder.exists():
            return
        if damage := self._damage():
            log.warning("%s. The model will be written again.", damage)
            remove(self.model_folder)
        elif base := recorded_base(self.model_folder):
            try:
                require_base(self.model_folder, self.store)
            except InputError:
                manifest = read_manifest(self.model_folder / MANIFEST)
                here = {"folder": self.source.folder, "overlays": self.source.overlays}
                manifest["base"] = base.model_copy(update=here).model_dump(mode="json")
                write_manifest(self.model_folder / MANIFEST, manifest)

    def _damage(self) -> DamagedError | None:
        try:
            check(self.model_folder, digest_of=self.store.file_digest)
        except DamagedError as error:
            return error
        return None

    def trained(self) -> Source:
        if self.given:
            return self.given
        if not self.is_finished():
            raise RunError(f"{self.name} has not finished")
        own = self.source.settings | {"trust_remote_code": self.source.trust_remote_code}
        settings = ModelSettings(path=str(self.model_folder), **own)
        return resolve_model(settings, self.store, self.source.folder)

    def write_model(self) -> None:
        refresh_listing(self.checkpoints.folder)  # another node may have published the last
        checkpoint = self.checkpoints.all()[-1]
        write_trained(checkpoint, self.source, self.dtype, self.model_folder)
