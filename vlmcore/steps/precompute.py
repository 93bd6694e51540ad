"""Steps that fill tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

from vlmcore.data.examples import Examples
from vlmcore.errors import RunError
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.precompute.computation import Computation
from vlmcore.precompute.job import TableJob
from vlmcore.steps.recipe import Splits, Step
from vlmcore.steps.train import Train
from vlmcore.store.tables import Table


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

    def is_done(self) -> bool:
        return not any(job.missing() for job in self.tables().values())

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

    def waits_for(self) -> Step | None:
        return super().waits_for() if self.needed else None

    def job(self) -> TableJob:
        job = self._job_on(Examples.joined([*self.usable(self.rows()).values()]))
        return self._sped_up(job, self.recipe.features) if self.model and self.like_base else job

    def tables(self) -> dict[str, TableJob]:
        return {self.name: job} if self.needed and len((job := self.job()).examples) else {}

    def table(self) -> Table:
        """Filled or not. Any rows give the same one, so this waits for no other step."""
        return self._job_on(self.recipe.prepared["train"].examples).table

    def filled(self) -> Table:
        """The table, for a later step whose rows are made from it."""
        if (job := self.job()).missing():
            raise RunError(f"a step reads the table of {self.name}, which is not filled")
        return job.table

    def _job_on(self, rows: Examples) -> TableJob:
        recipe, model = self.recipe, self.model() if self.model else None
        # A reference must round as its policy does, whose adapter stays apart if it goes on.
        loras = (step.settings.lora for step in recipe.steps_of(Train))
        merge = not (self.like_base and any(lora and lora.same_adapter for lora in loras))
        dtype = self.dtype() if self.dtype else recipe.dtype
        return TableJob.of(recipe.store, self.compute(), model, dtype, rows, merge, recipe.code)

    def results(self) -> Evaluation | None:
        return self.summarise() if self.summarise else None
