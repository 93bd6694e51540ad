"""Opening a recipe: afresh from a config, or as a run's record has it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlmcore.config.keys import lasting
from vlmcore.config.loading import recorded_config
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import Config
from vlmcore.data.prepare import reopen
from vlmcore.data.sources import DataFile
from vlmcore.errors import InputError
from vlmcore.hardware import find_hardware
from vlmcore.hashing import digest
from vlmcore.models.source import Source
from vlmcore.steps.gate import gate_of
from vlmcore.steps.judge import pin_judge
from vlmcore.steps.pins import Pins, Subrecipe
from vlmcore.steps.recipe import Recipe, StepKind
from vlmcore.steps.train import TRIAL_STEPS, Train
from vlmcore.store.root import Store
from vlmcore.store.runs import GATE, RunRecord

_NOT_IDENTITY = ("compute", "precompute", "schedule", "notify", "promote")

log = logging.getLogger(__name__)


def step_kinds(config: Config) -> dict[str, StepKind]:
    """The recipe's steps in order, without a look at its model or data."""
    recipe = build_recipe(config, Store(config.store.folder), Source(folder=Path()))
    return {step.name: step.kind for step in recipe.all_steps}


def build_recipe(config: Config, store: Store, source: Source) -> Recipe[Any]:
    recipe = RECIPES[config.recipe].recipe_class.of(config, store, source)
    recipe.closing = gate_of
    return recipe


def recipe_of(record: RunRecord, store: Store) -> Recipe[Any]:
    """The recipe as the run began it. All that it reads in the store is leased."""
    recipe = _rebuilt(record, store, record.run)
    recipe.failed_rows = failed = {step.name: set(step.failed_rows) for step in record.steps}
    for label, part in recipe.pins.contest.items():
        recipe.contest[label] = own = _rebuilt(part, store, record.run)
        first = next(step.name for step in own.steps if step.kind == "evaluate")
        own.failed_rows = failed | {first: failed.get(first, set()) | failed[GATE]}
        if part.share:
            own.prepared = {"eval": replace(own.prepared["eval"], side=("eval", part.share))}
    if record.is_trial:
        most = TRIAL_STEPS * max(step.settings.batch for step in recipe.steps_of(Train))
        recipe.prepared = {"train": replace(recipe.prepared["train"], longest=most)}
        recipe.is_trial = True
    return recipe


def _rebuilt(fields: RunRecord | Subrecipe, store: Store, run: str) -> Recipe[Any]:
    config = recorded_config(fields.config, origin=run)
    recipe = build_recipe(config, store, Source.model_validate(fields.source))
    recipe.prepared = reopen(store, fields.prepared, config.data.eval_share)
    recipe.pins = pins = recipe.resolve_names() if fields.pins is None else Pins(**fields.pins)
    if pins.code != recipe.code:
        raise InputError(
            f"the code of the recipe {config.recipe} is not that with which {run} began. "
            "Use `vlmflow run`, with one version of it on every node."
        )
    for model in filter(None, (recipe.source, *pins.models.values(), pins.judge, *pins.rivals)):
        for folder in (model.folder, *model.overlays):
            store.use(folder)
    for rows in recipe.prepared.values():
        store.use(rows.folder)
    return recipe


def pin_for_retry(record: RunRecord, store: Store) -> None:
    """Find the run's models unchanged, wherever they lie now. A record without pins gets them."""
    since = f"{record.run} began"
    if (source := Source(**record.source)).weights:  # `evaluate` may have no model
        record.source = source.located(store, since).model_dump(mode="json")
    (recipe := recipe_of(record, store)).pin_functions()
    recipe.pin_session()
    pins = recipe.pins
    pins.models = {setting: model.located(store, since) for setting, model in pins.models.items()}
    pins.judge = pins.judge and pins.judge.located(store, since)
    record.pins = pins.model_dump(mode="json")


def pin_edited_functions(record: RunRecord, store: Store) -> None:
    """A retry takes a fix to a function, or to what it reads. Whatever it scored gets a new key."""
    if not (record.pins and record.pins.get("files")):
        return
    recipe = build_recipe(
        recorded_config(record.config, origin=record.run), store, Source(**record.source)
    )
    recipe.pins = pins = Pins(**record.pins)
    for setting, (file, _) in recipe.config.own_functions.items():
        reads = recipe.functions[setting].reads
        code = Path(file).read_bytes() if Path(file).is_file() else pins.files[setting]
        if code != pins.files[setting] or (reads and reads.has_changed()):
            log.info("%s has changed, so all that it scored is scored again", setting)
            pins.files[setting] = code
            pins.versions.pop(setting, None)
            record.identity = digest([record.identity, pins.fingerprints])
            for step in record.steps:
                step.failed_rows = {}
    record.pins = pins.model_dump(mode="json")


def open_recipe(config: Config, store: Store) -> Recipe[Any]:
    """Resolve a config afresh, and check all that can be checked without reading rows."""
    find_hardware(config.compute)  # which fails sooner than a download
    for extra in (name for name in config.tracking.also if not find_spec(name)):
        raise InputError(f"tracking.also: {extra} is missing. pip install 'vlmflow[{extra}]'")
    with _naming_the_file():
        recipe = RECIPES[config.recipe].recipe_class.open(config, store)
    for folder in (recipe.source.folder, *recipe.source.overlays):
        if store.root.is_relative_to(folder):
            raise InputError(f"the store, {store.root}, may not lie inside the model's folder")
    recipe.closing = gate_of
    return complete(recipe)


def complete(recipe: Recipe[Any]) -> Recipe[Any]:
    """Pin what any recipe may name: a judge, the user's functions, and servers."""
    with _naming_the_file():
        pin_judge(recipe)
        for setting, (file, _) in recipe.config.own_functions.items():
            recipe.pins.files[setting] = Path(file).read_bytes()
    recipe.pins.flops = find_hardware(recipe.config.compute).flops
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
    contents = [file.digest(recipe.store) for split in files.values() for file in split]
    return digest(
        [fixed, recipe.source.fingerprints | recipe.pins.fingerprints | recipe.code, contents]
    )
