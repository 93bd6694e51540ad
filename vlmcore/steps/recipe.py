"""A recipe is a list of steps. Flows, workers, ranks and `plan` all build their jobs from it."""

import json
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, overload

import torch

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.config.operation import SWEEP_TAG
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import OWN_METRIC, Config
from vlmcore.config.server import Server
from vlmcore.data.examples import Example, Examples
from vlmcore.data.prepare import Encoder, Place, Prepared, prepare
from vlmcore.data.rows import Image, Part, Row, Turn, Video
from vlmcore.data.sources import DataFile, Files, find_files
from vlmcore.data.splitting import validation_of
from vlmcore.errors import InputError
from vlmcore.evaluation.answers import metric_suiting
from vlmcore.evaluation.own_metric import OwnMetric
from vlmcore.evaluation.own_reads import Reads
from vlmcore.hardware import local_devices, local_hardware, resolve_dtype
from vlmcore.hashing import digest, digest_bytes
from vlmcore.models.decoding.sampling import GREEDY, Sampling
from vlmcore.models.features import Features
from vlmcore.models.source import Source, resolve_model
from vlmcore.models.spreading import place
from vlmcore.steps.answerer import Answerer
from vlmcore.steps.pins import Pins, Subrecipe, resolving
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs, StepRecord
from vlmcore.store.tables import Value

StepKind = Literal["prepare", "precompute", "train", "evaluate", "promote"]
Splits = dict[str, Examples]
"""The rows of `train` and, if the run has any, of `eval` and `validation`."""

ConfigT = TypeVar("ConfigT", bound=Config)
StepT = TypeVar("StepT", bound="Step")
_MAY_CHANGE_TO_RESUME: dict[str, Any] = {
    **dict.fromkeys(("compute", "precompute", "schedule", "notify", "store", "promote"), True),
    "distill": {"server": {"concurrency", "retries", "seconds"}, "allow_weak_teacher": True},
    "evaluate": {"judge": {"concurrency"}},
}


@dataclass(frozen=True)
class Request:
    """What `vlmflow generate` asks of a model."""

    prompt: str
    images: Sequence[Path] = ()
    max_new_tokens: int | None = None
    block: int = 32
    steps: int | None = None
    videos: Sequence[Path] = ()
    system: str | None = None
    sampling: Sampling = GREEDY
    json_schema: str | None = None

    def asked_of(self, answerer: Answerer) -> Example:
        if not (self.prompt.strip() or self.images or self.videos):
            raise InputError("give a prompt")
        parts: list[Part] = []
        for kind, paths, takes in (
            (Image, self.images, answerer.takes_images),
            (Video, self.videos, answerer.takes_videos),
        ):
            name = kind.__name__.lower()
            if paths and not takes:
                raise InputError(f"--{name}: this model takes no {name}")
            if missing := [path for path in paths if not path.is_file()]:
                raise InputError(f"--{name}: {missing[0]} is not a file")
            parts += [kind(str(path.absolute())) for path in paths]
        system = [Turn("system", (self.system,))] if self.system else []
        row = Row((*system, Turn("user", (*parts, self.prompt))))
        return answerer.prompt(row, Place(DataFile(Path(), ""), 1))


@dataclass
class Step:
    """One of a recipe's steps. Its inputs are functions, so that listing steps computes nothing.

    They are called only once the steps that it `reads` are done.
    """

    kind: ClassVar[StepKind]

    recipe: "Recipe[Any]"
    name: str
    _: KW_ONLY
    reads: "Sequence[Step] | None" = None  # whose tables or models it needs. None: all before it.

    @property
    def label(self) -> str:
        """Its name in the run, as in `teacher.train` for an earlier stage's."""
        return self.recipe.prefix + self.name

    def waits_for(self) -> "Step | None":
        """The first step that has still to make something which this one needs."""
        if self.reads is None:
            earlier = takewhile(lambda step: step.label != self.label, self.recipe.own_steps)
            return next((step for step in earlier if not step.is_done()), None)
        for step in self.reads:
            if waited_for := step.waits_for() or (None if step.is_done() else step):
                return waited_for
        return None

    def is_done(self) -> bool:
        """Ask only once it waits for nothing."""
        return True

    def outlook(self) -> str:
        """What `plan` can tell of it while it waits."""
        return ""

    @property
    def chooses_a_checkpoint(self) -> bool:
        return False

    def check_model(self) -> None:
        """Raise `InputError` if its settings do not suit the model's shapes."""

    def failed_keys(self) -> set[str]:
        """Of the rows that failed up to this step. A later failure leaves its work as it was."""
        names = [step.label for step in self.recipe.own_steps if step.recipe is self.recipe]
        so_far = names[: names.index(self.label) + 1]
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
class Recipe(ABC, Generic[ConfigT]):
    """A config with its model found, and the steps that train it."""

    config: ConfigT
    store: Store
    source: Source
    prepared: dict[str, Prepared] = field(default_factory=dict)
    failed_rows: Mapping[str, Collection[str]] = field(
        default_factory=dict
    )  # keys, by step's label
    pins: Pins = field(default_factory=Pins)
    has_stand_ins: bool = False  # for models still to be trained, so that `plan` sizes later steps
    is_trial: bool = False  # each stage takes `TRIAL_STEPS`
    closing: "Callable[[Recipe[Any]], list[Step]]" = field(default=lambda _: [])  # the gate
    contest: "dict[str, Recipe[Any]]" = field(default_factory=dict)  # built from `pins.contest`
    stages: "dict[str, Recipe[Any]]" = field(default_factory=dict)  # a pipeline's earlier ones
    retainer: "Recipe[Any] | None" = None  # under `retain`, a `distill` of the model into itself
    prefix: str = ""  # of its steps' labels

    @classmethod
    def of(cls, config: ConfigT, store: Store, source: Source) -> "Recipe[ConfigT]":
        """A recipe may have a class for each kind of model. All must list the same steps."""
        return cls(config, store, source)

    @classmethod
    def open(cls, config: ConfigT, store: Store) -> "Recipe[ConfigT]":
        """Resolve the config's models, and check all that needs no rows."""
        recipe = cls.of(config, store, resolve_model(config.model, store))
        recipe.check_model()
        recipe.pins = recipe.resolve_names()
        recipe.pins.code = recipe.code
        return recipe

    @property
    @abstractmethod
    def steps(self) -> list[Step]:
        """In the order that they run. Listing them computes nothing."""

    @property
    def own_steps(self) -> list[Step]:
        """With those of `retain`, and the gate."""
        first, *others = self.steps
        teaching = self.retainer.steps if self.retainer else []
        precomputes = [step for step in teaching if step.kind == "precompute"]
        return [first, *precomputes, *others, *self.closing(self)]

    @property
    def all_steps(self) -> list[Step]:
        """Those of the whole run."""
        return [*(step for own in self.stages.values() for step in own.own_steps), *self.own_steps]

    @property
    def awaited(self) -> set[str]:
        """The earlier stages whose models it has only stand-ins for."""
        models = filter(None, (self.source, *self.pins.models.values(), self.pins.judge))
        return {model.stands_for for model in models if model.stands_for}

    def naming_it(self) -> AbstractContextManager[None]:
        """An error in an earlier stage, or in `retain`, says where."""
        return resolving(self.prefix[:-1]) if self.prefix else nullcontext()

    @overload
    def step(self, name: str) -> Step: ...
    @overload
    def step(self, name: str, kind: type[StepT]) -> StepT: ...
    def step(self, name: str, kind: type[Step] = Step) -> Step:
        [found] = (
            x for x in self.all_steps if x.label == self.prefix + name and isinstance(x, kind)
        )
        return found

    def steps_of(self, kind: type[StepT]) -> list[StepT]:
        return [step for step in self.steps if isinstance(step, kind)]

    @property
    def base(self) -> Source:
        """The model that training starts from: `source`, with what the recipe adds to it."""
        return self.source

    @property
    def language_models(self) -> list[Source]:
        """Those that the run starts with."""
        return [self.source]

    @property
    def code(self) -> dict[str, str]:
        """An installed recipe's version, which is in the keys of all that it makes."""
        return RECIPES[self.config.recipe].code

    def prepare(
        self, files: Files, on_rows: Callable[[int], None] = lambda _: None
    ) -> dict[str, Prepared]:
        """Fills in `prepared`, and returns it."""
        data = self.config.data
        self.prepared = prepare(self.store, data, files, self.encoder, on_rows, self.code)
        if retainer := self.retainer:
            with resolving("retain"):
                retainer.prepare(find_files(retainer.config.data), on_rows)
            self.pins.retained = retainer.prepared_folders()["train"]
        return self.prepared

    @property
    def rows_read(self) -> dict[str, Prepared]:
        """`prepared`, and the rows of `retain`."""
        retained = self.retainer and self.retainer.prepared.get("train")
        return self.prepared | ({"retain": retained} if retained else {})

    @cached_property
    def dtype(self) -> str:
        return resolve_dtype(self.config.model.dtype, self.config.compute)

    @cached_property
    def features(self) -> Features | None:
        """The table of image features, if this run keeps one."""
        return None

    @property
    def reads_an_image_once(self) -> bool:
        """Whether its model does so for all the rows of a pack that have the image."""
        return False

    @property
    @abstractmethod
    def encoder(self) -> Encoder:
        """Raises `InputError` if the model does not suit the recipe."""

    @abstractmethod
    def preview(self, example: Example) -> list[tuple[str, bool]]:
        """The row as the model reads it, in runs of text that are targets or are not."""

    @abstractmethod
    def answerer(self, data: Data, decoding: Decoding) -> Answerer:
        """How `base` answers rows that are read under these settings."""

    @torch.no_grad()
    def answer(self, request: Request) -> Value:
        """The `answer`, and whether it was `cut`."""
        data = self.config.data.model_copy(update={"max_length": sys.maxsize, "boxes": None})
        decoding = Decoding(**{name: getattr(request, name) for name in Decoding.model_fields})
        answerer = replace(self.answerer(data, decoding), sampling=request.sampling)
        answerer = answerer.under(request.json_schema)
        prompt = request.asked_of(answerer)
        return answerer.compute(self.loaded, [prompt], prompt["tokens"])[0]

    @cached_property
    def loaded(self) -> torch.nn.Module:
        """`base`, on this machine's devices."""
        answerer = self.answerer(self.config.data, Decoding())
        model = answerer.load(self.base, self.dtype, merge=False)
        size = answerer.weight_bytes(self.base, self.dtype) if torch.cuda.device_count() > 1 else 0
        place(model, local_devices(local_hardware(None).devices_for(size)))
        return model

    @cached_property
    def functions(self) -> dict[str, OwnMetric]:
        """The user's own, by setting. A metric gives a share, and a reward any number."""
        found, pins, seconds = {}, self.pins, self.config.compute.function_seconds
        cwd = pins.cwd if pins.cwd and Path(pins.cwd).is_dir() else str(Path.cwd())
        for setting, named in self.config.own_functions.items():
            own = *named, pins.files[setting]
            reads = Reads(self.store, *own, cwd, pins.versions.get(setting))
            is_share = setting == OWN_METRIC
            found[setting] = OwnMetric(setting, *own, seconds, is_share, reads, self._first_record)
        return found

    def pin_functions(self) -> None:
        """Load each function that has no version yet, and check that of any other."""
        for setting, function in self.functions.items():
            reads = function.reads
            assert reads
            reads.require_unchanged()
            if not reads.version:
                function.load()
            assert reads.version
            self.pins.versions[setting], self.pins.cwd = reads.version, reads.cwd
            file, name = self.config.own_functions[setting]
            code = digest_bytes(self.pins.files[setting])
            self.store.functions_read.append((file, name, code, reads.cwd, reads.version))

    @property
    def servers(self) -> list[Server]:
        """Those that it asks."""
        judge = self.config.scoring and self.config.scoring.judge
        return [judge.server] if judge and judge.server else []

    def pin_session(self) -> None:
        """Where a server's weights are unknown: a new one, or that of a run to be resumed."""
        if self.pins.session or all(server.revision for server in self.servers):
            return
        settings = self.config.model_dump(mode="json", exclude=_MAY_CHANGE_TO_RESUME)
        name = digest(settings)[:12]
        self.pins.session = f"{name}-{secrets.token_hex(8)}"
        for record in reversed(Runs(self.store).all()):
            pins = record.pins or {}
            sessions = (own.get("session") or "" for own in (pins, *record.stage_pins))
            if session := next((own for own in sessions if own.startswith(name)), None):
                if record.state == "failed" and not record.made:
                    self.pins.session = session
                return

    def _first_record(self) -> dict[str, Any] | None:
        records = (rows[0].get("record") for rows in self.rows().values() if rows)
        return json.loads(next(filter(None, records), "{}")) if self.prepared else None

    @property
    def own_metric(self) -> OwnMetric | None:
        return self.functions.get(OWN_METRIC)

    @property
    def suited_metric(self) -> str | None:
        """The metric that the held-out references choose, in a recipe that lets them."""
        scoring, held_out = self.config.scoring, self.rows().get("eval")
        if scoring and held_out and not scoring.metric and self.lets_references_choose:
            return metric_suiting(held_out)
        return None

    @property
    def lets_references_choose(self) -> bool:
        """Whether it scores answers, and has no other metric where `evaluate.metric` is not set."""
        return False

    @property
    def loss_name(self) -> str | None:
        """Of the held-out loss that gives the verdict where the references are long."""
        return None

    @property
    def is_of_a_sweep(self) -> bool:
        return SWEEP_TAG in self.config.tracking.tags

    def rows(self) -> Splits:
        """The prepared rows. A run that chooses a step, or is of a sweep, sets some aside."""
        splits = {split: found.examples for split, found in self.prepared.items()}
        chooses = self.is_of_a_sweep or any(step.chooses_a_checkpoint for step in self.steps)
        if not (chooses and {"train", "eval"} <= splits.keys()):
            return splits
        if "wording" not in (rows := splits["train"]).table.column_names:
            return splits  # an earlier release prepared them, and its run goes on as it began
        if not (chosen := validation_of(rows)).any():
            raise InputError("one training row is too few to set a validation split aside")
        return splits | {"train": rows.select(~chosen), "validation": rows.select(chosen)}

    def resolve_names(self) -> Pins:
        """Look up and check the models and files that the config names, besides `model.path`."""
        return Pins()

    def record_fields(self) -> dict[str, Any]:
        """What a new `RunRecord` needs, so that `recipe_of` gives this very recipe again."""
        settings = self.config.model_dump(mode="json")
        settings["model"]["dtype"] = self.dtype
        stages = {name: stage.as_subrecipe() for name, stage in self.stages.items()}
        return {
            "config": settings,
            "source": self.source.model_dump(mode="json"),
            "pins": self.pins.model_copy(update={"stages": stages}).model_dump(mode="json"),
            "steps": [StepRecord(name=step.label) for step in self.all_steps],
        }

    def prepared_folders(self) -> dict[str, str]:
        return {s: str(p.folder.relative_to(self.store.root)) for s, p in self.prepared.items()}

    def as_subrecipe(self, share: float | None = None) -> Subrecipe:
        own = Subrecipe(**self.record_fields(), prepared=self.prepared_folders(), share=share)
        own.pins |= {"contest": {}, "stages": {}}
        return own

    def check_rows(self) -> None:
        """Check what `prepare` cannot tell row by row, before any device is held."""
        for step in self.steps:
            step.check_rows()

    def check_model(self) -> None:
        """Check the model, and every stage's settings against its shapes."""
        _ = self.encoder
        self.source.require_readable()
        for step in self.steps:
            step.check_model()
