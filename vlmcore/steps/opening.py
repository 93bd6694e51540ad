"""Opening a recipe: afresh from a config, or as a run's record has it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlmcore.config.keys import lasting
from vlmcore.config.loading import build_config, recorded_config, stages_of
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import Config
from vlmcore.config.stages import SHARED
from vlmcore.data.prepare import reopen
from vlmcore.data.sources import DataFile, find_files
from vlmcore.errors import InputError
from vlmcore.hardware import find_hardware
from vlmcore.hashing import digest
from vlmcore.models.families.registry import family_of, is_masked
from vlmcore.models.source import Source, naming_stages
from vlmcore.steps.gate import gate_of, scoring_steps
from vlmcore.steps.judge import pin_judge
from vlmcore.steps.pins import Pins, Subrecipe, resolving
from vlmcore.steps.recipe import Recipe, StepKind
from vlmcore.steps.server import require_client
from vlmcore.steps.train import TRIAL_STEPS, Train
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, GATE, RunRecord

_NOT_IDENTITY = ("compute", "precompute", "schedule", "notify", "promote")

log = logging.getLogger(__name__)


def step_kinds(config: Config) -> dict[str, StepKind]:
    """The run's steps in order, without a look at its models or data."""
    store, unknown = Store(config.store.folder), Source(folder=Path())
    recipe = build_recipe(config, store, unknown)
    for name, own in stages_of(config).items():
        recipe.stages[name] = build_recipe(own, store, unknown, prefix=f"{name}.")
    return {step.label: step.kind for step in recipe.all_steps}


def build_recipe(
    config: Config, store: Store, source: Source, pins: Pins | None = None, prefix: str = ""
) -> Recipe[Any]:
    recipe = RECIPES[config.recipe].recipe_class.of(config, store, source)
    recipe.pins = pins.model_copy(deep=True) if pins else recipe.pins
    return _placed(recipe, prefix)


def _placed(recipe: Recipe[Any], prefix: str) -> Recipe[Any]:
    """With the steps that any recipe may have beside its own."""
    recipe.prefix, recipe.closing = prefix, gate_of
    if not (retain := recipe.config.retain):
        return recipe
    settings = recipe.config.model_dump(mode="json", include={"seed", "compute", "store"})
    settings["model"] = {"path": "/", "dtype": recipe.config.model.dtype}
    settings["data"] = {"train": retain.data, "max_length": recipe.config.data.max_length}
    settings["data"] |= retain.model_dump(include={"prompt", "limit"})
    # The trained model's tower may not stay the same.
    settings["precompute"] = recipe.config.precompute.model_dump() | {"image_features": False}
    method = {"teacher": "/", "answers": "teacher", "max_new_tokens": retain.max_new_tokens}
    is_exact = recipe.source.weights and family_of(recipe.source).route.head == "chunked"
    method["top_k"] = "all" if is_exact else 32
    config = build_config(settings | {"recipe": "distill", "distill": method}, origin="retain")
    pins = Pins(models={"distill.teacher": recipe.source})
    recipe.retainer = build_recipe(config, recipe.store, recipe.source, pins, f"{prefix}retain.")
    if folder := recipe.pins.retained:
        recipe.retainer.prepared = reopen(recipe.store, {"train": folder}, None)
    return recipe


def recipe_of(record: RunRecord, store: Store) -> Recipe[Any]:
    """The recipe as the run began it. All that it reads in the store is leased."""
    failed = {step.name: set(step.failed_rows) for step in record.steps}
    recipe = _rebuilt(record, record, store, failed)
    for name, stage in recipe.pins.stages.items():
        shared = {key: record.config[key] for key in SHARED} | {"name": None}
        stage = stage.model_copy(update={"config": stage.config | shared})  # as a retry has them
        recipe.stages[name] = _rebuilt(stage, record, store, failed, f"{name}.")
    for label, part in recipe.pins.contest.items():
        recipe.contest[label] = own = _rebuilt(part, record, store, failed)
        first = scoring_steps(own)[0].name
        own.failed_rows = failed | {first: failed.get(first, set()) | failed[GATE]}
        if part.share:
            own.prepared = {"eval": replace(own.prepared["eval"], side=("eval", part.share))}
    if record.is_trial:
        most = TRIAL_STEPS * max(step.settings.batch for step in recipe.steps_of(Train))
        for own in filter(None, (recipe, recipe.retainer)):
            own.prepared = {"train": replace(own.prepared["train"], longest=most)}
        recipe.is_trial = True
    return recipe


def _rebuilt(
    fields: RunRecord | Subrecipe,
    record: RunRecord,
    store: Store,
    failed: Mapping[str, set[str]],
    prefix: str = "",
) -> Recipe[Any]:
    config = recorded_config(fields.config, origin=record.run)
    pins = None if fields.pins is None else Pins(**fields.pins)
    recipe = build_recipe(config, store, Source.model_validate(fields.source), pins, prefix)
    recipe.prepared = reopen(store, fields.prepared, config.data.eval_share)
    recipe.pins = pins = pins or recipe.resolve_names()
    for own in filter(None, (recipe, recipe.retainer)):
        own.failed_rows = failed
    if pins.code != recipe.code:
        raise InputError(
            f"the code of the recipe {config.recipe} is not that with which {record.run} began. "
            "Use `vlmflow run`, with one version of it on every node."
        )
    for model in filter(None, (recipe.source, *pins.models.values(), pins.judge, *pins.rivals)):
        for folder in (model.folder, *model.overlays):
            store.use(folder)
    for rows in recipe.rows_read.values():
        store.use(rows.folder)
    return recipe


def pin_for_retry(record: RunRecord, store: Store) -> None:
    """Find the run's models unchanged, wherever they lie now. A record without pins gets them."""
    since = f"{record.run} began"

    def located(model: Source) -> Source:
        return model.located(store, since) if model.weights else model  # `evaluate` may have none

    record.source = located(Source(**record.source)).model_dump(mode="json")
    recipe = recipe_of(record, store)
    for own in (*recipe.stages.values(), recipe):
        own.pin_functions()
        own.pin_session()
        own.source, pins = located(own.source), own.pins
        pins.models = {setting: located(model) for setting, model in pins.models.items()}
        pins.judge = pins.judge and located(pins.judge)
    record.pins = recipe.record_fields()["pins"]


def pin_edited_functions(record: RunRecord, store: Store) -> None:
    """A retry takes a fix to a function, or to what it reads. Whatever it scored gets a new key."""
    own: dict[str, Any] = {"config": record.config, "source": record.source, "pins": record.pins}
    stages = {f"{name}.": fields for name, fields in record.stages.items()} | {"": own}
    begun = {step.name for step in record.steps if step.state in DONE}
    for number, (prefix, fields) in enumerate(stages.items(), 1):
        if not (fields["pins"] or {}).get("files"):
            continue
        is_built_on = any(f"{later}prepare" in begun for later in [*stages][number:])
        config = recorded_config(fields["config"], origin=record.run)
        recipe = build_recipe(config, store, Source(**fields["source"]), Pins(**fields["pins"]))
        pins = recipe.pins
        for setting, (file, _) in config.own_functions.items():
            reads = recipe.functions[setting].reads
            code = Path(file).read_bytes() if Path(file).is_file() else pins.files[setting]
            if code != pins.files[setting] or (reads and reads.has_changed()):
                if is_built_on:
                    raise InputError(
                        f"stages.{prefix}{setting} has changed since later stages began from the "
                        "old one's model. Use `vlmflow run`, which reuses what is stored."
                    )
                log.info("%s has changed, so all that it scored is scored again", setting)
                pins.files[setting] = code
                pins.versions.pop(setting, None)
                record.identity = digest([record.identity, pins.fingerprints])
                for step in record.steps:
                    step.failed_rows = {}
        fields["pins"] |= pins.model_dump(mode="json", include={"files", "versions"})


def open_recipe(config: Config, store: Store) -> Recipe[Any]:
    """Resolve a config afresh, and check all that can be checked without reading rows."""
    find_hardware(config.compute)  # which fails sooner than a download
    for extra in (name for name in config.tracking.also if not find_spec(name)):
        raise InputError(f"tracking.also: {extra} is missing. pip install 'vlmflow[{extra}]'")
    stages: dict[str, Recipe[Any]] = {}
    stand_ins: dict[str, Source] = {}
    with naming_stages(stand_ins):
        for name, own in stages_of(config).items():
            with resolving(name):
                stages[name] = open_alone(own, store, f"{name}.")
            stand_ins[name] = stages[name].base.model_copy(update={"stands_for": name})
        recipe = open_alone(config, store)
    recipe.stages = stages
    return recipe


def open_alone(config: Config, store: Store, prefix: str = "") -> Recipe[Any]:
    """Without any earlier stages."""
    with _naming_the_file():
        recipe = _placed(RECIPES[config.recipe].recipe_class.open(config, store), prefix)
    for folder in (recipe.source.folder, *recipe.source.overlays):
        if store.root.is_relative_to(folder):
            raise InputError(f"the store, {store.root}, may not lie inside the model's folder")
    if recipe.retainer and is_masked(recipe.source):
        raise InputError("retain needs a causal model, and this is a masked one")
    return complete(recipe)


def complete(recipe: Recipe[Any]) -> Recipe[Any]:
    """Pin what any recipe may name: a judge, the user's functions, and servers."""
    with _naming_the_file():
        pin_judge(recipe)
        for setting, (file, _) in recipe.config.own_functions.items():
            recipe.pins.files[setting] = Path(file).read_bytes()
    recipe.pins.flops = find_hardware(recipe.config.compute).flops
    for server in recipe.servers:
        require_client(server.url)
    recipe.pin_functions()
    recipe.pin_session()
    return recipe


@contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error


def run_identity(recipe: Recipe[Any], files: Mapping[str, Sequence[DataFile]]) -> str:
    """A hash of all that makes a run this one and no other. `files` are its data's, by split."""
    settings = lasting(recipe.config)
    settings["model"]["dtype"] = recipe.dtype
    settings.get("store", {}).pop("keep", None)
    fixed = {key: value for key, value in settings.items() if key not in _NOT_IDENTITY}
    contents: list[object] = [x.digest(recipe.store) for split in files.values() for x in split]
    for own in filter(None, (*recipe.stages.values(), recipe.retainer)):
        with own.naming_it():
            contents.append(run_identity(own, find_files(own.config.data)))
    return digest(
        [fixed, recipe.source.fingerprints | recipe.pins.fingerprints | recipe.code, contents]
    )
