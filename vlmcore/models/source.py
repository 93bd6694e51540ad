"""Where a model's files are, and fingerprints of what is in them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from itertools import product
from operator import not_
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from vlmcore.config.fields import in_bucket, is_address
from vlmcore.config.keys import flatten, keyed
from vlmcore.config.run import ModelSettings
from vlmcore.config.stages import stage_named
from vlmcore.errors import DamagedError, InputError, describe
from vlmcore.hashing import digest
from vlmcore.store.downloads import fetch_folder
from vlmcore.store.files import MANIFEST, read_manifest
from vlmcore.store.moving import entry_of, hub_name, possible_places
from vlmcore.store.names import Names, is_tagged
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EXPORT_NOTES = "vlmflow_config.json"
PROCESSOR_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template*", "*processor_config.json", "*.py"),
)
_SAFETENSORS = ("model*.safetensors", ADAPTER_WEIGHTS, "weights-*.safetensors")
_COMMON_SETTINGS = ModelSettings.model_fields  # a subclass's own are for the image processor
_TORCH_WEIGHTS = ("pytorch_model*.bin",)
_HUB_FILES = (*PROCESSOR_FILES, "*config.json", "*.index.json")
_shapes_suffice = ContextVar("shapes_suffice", default=False)
_stages: "ContextVar[Mapping[str, Source] | None]" = ContextVar("stages", default=None)


@contextmanager
def without_weights() -> Iterator[None]:
    """Models that are resolved meanwhile need only their configs, and no weights are fetched."""
    token = _shapes_suffice.set(True)
    try:
        yield
    finally:
        _shapes_suffice.reset(token)


@contextmanager
def naming_stages(models: "Mapping[str, Source]") -> Iterator[None]:
    """What `@NAME` means meanwhile: a stage's model, or one that `stands_for` it."""
    token = _stages.set(models)
    try:
        yield
    finally:
        _stages.reset(token)


class AddedToken(BaseModel):
    """A token that a recipe adds. Its rows start as the mean of those that spelled it before."""

    text: str
    id: int
    spelling: list[int]
    special: bool = Field(True, exclude_if=bool)  # else rows may type it, and answers show it


class Source(BaseModel):
    """A stock model's folder, and the adapters or checkpoints that lie over it, in order."""

    folder: Path
    overlays: list[Path] = []
    revision: str | None = None
    trust_remote_code: bool = False
    settings: dict[str, Any] = Field({}, exclude_if=not_)  # the `Keyed` of `ModelSettings`
    image_settings: dict[str, Any] = {}  # changes to the image processor
    chat: dict[str, str] = Field({}, exclude_if=not_)  # for `chosen_template`
    added_tokens: list[AddedToken] = []
    overlays_before_tokens: int = 0  # how many were made before those tokens were added
    processing: str = ""  # fingerprint of the config, tokenizer, template and image processor
    weights: str = ""  # fingerprint of the weights, with the overlays'
    stands_for: str = Field("", exclude_if=not_)  # the model of this stage, until it is trained

    @property
    def model_type(self) -> str:
        return self.raw_config.get("model_type", "")

    @property
    def is_quantised(self) -> bool:
        return "quantize" in self.settings

    @property
    def raw_config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @property
    def last_folder(self) -> Path:
        return [self.folder, *self.overlays][-1]

    @property
    def entries(self) -> list[str]:
        """Those of a store that hold its weights, or held them before it was exported."""
        folders = self.folder, *self.overlays
        exported = (x for folder in folders for x in export_notes(folder).get("trained_as", ()))
        return sorted({*filter(None, map(entry_of, folders)), *exported})

    @property
    def processor_folder(self) -> Path:
        """An adapter that comes with its own tokenizer was trained with it."""
        own = (p for p in reversed(self.overlays) if (p / "tokenizer_config.json").exists())
        return next(own, self.folder)

    @property
    def fingerprints(self) -> dict[str, Any]:
        return flatten(
            {"weights": self.weights, "processing": self.processing} | self.settings, "model."
        )

    def fingerprinted(self, store: Store) -> Self:
        def contents(files: list[Path]) -> list[tuple[str, str]]:
            return [(path.name, store.file_digest(path)) for path in files]

        processing = [
            self.folder / "config.json",
            *files_in(self.processor_folder, PROCESSOR_FILES),
        ]
        weights = [contents(weight_files(folder)) for folder in (self.folder, *self.overlays)]
        is_whole = all(weights)
        weights += [contents(files_in(folder, (ADAPTER_CONFIG,))) for folder in self.overlays]
        added = [token.model_dump() for token in self.added_tokens]
        added += [self.chat] * bool(self.chat)
        found = {
            "processing": digest([contents(processing), self.image_settings, *added]),
            "weights": digest(weights) if is_whole else self.weights or "not fetched",
        }
        return self.model_copy(update=found)

    def with_tokens(self, tokens: list[AddedToken], store: Store) -> Self:
        if not tokens:
            return self
        if self.added_tokens:
            raise InputError(
                f"{self.overlays[-1]} has new tokens of its own. To add {tokens[0].text!r} too, "
                "export it first."
            )
        update = {"added_tokens": tokens, "overlays_before_tokens": len(self.overlays)}
        return self.model_copy(update=update).fingerprinted(store)

    def require_readable(self) -> None:
        """Finds a cut-off download or a Git LFS pointer from the files' headers alone."""
        if self.is_quantised and not find_spec("bitsandbytes"):
            raise InputError("model.quantize needs bitsandbytes: pip install 'vlmflow[nf4]'")
        if self.is_quantised and (dora := next(filter(_has_dora, self.overlays), None)):
            raise InputError(f"{dora} is DoRA, which takes no model.quantize. Export it first.")
        for folder in (self.folder, *self.overlays):
            for path in (path for path in weight_files(folder) if path.suffix == ".safetensors"):
                try:
                    with safe_open(path, "pt"):
                        pass
                except SafetensorError as error:
                    raise InputError(f"{path} is not a whole weights file: {error}") from error

    def located(self, store: Store, since: str, base: Path | None = None) -> Self:
        """This very model, wherever its folders lie now. `base` is a place that a user named."""
        overlays = [list(possible_places(path, store.root)) for path in self.overlays]
        for folder in self._base_folders(store, base):
            for places in product(*overlays):
                for path in (folder, *places):
                    store.use(path)
                moved = self.model_copy(update={"folder": folder, "overlays": list(places)})
                with suppress(InputError, FileNotFoundError):
                    if moved.fingerprinted(store) == moved:
                        return moved
        gone = (path for path, places in zip(self.overlays, overlays, strict=True) if not places)
        raise InputError(
            f"the model in {next(gone, self.folder)} has changed or is gone since {since}"
        )

    def _base_folders(self, store: Store, named: Path | None) -> Iterator[Path]:
        places = [*filter(None, [named]), *possible_places(self.folder, store.root)]
        yield from places
        if (name := hub_name(self.folder)) and self.folder not in places:
            yield _download(name, self.folder.name, _shapes_suffice.get())


def resolve_model(settings: ModelSettings, store: Store, base: Path | None = None) -> Source:
    """Find or download the model that a config names. No weights are loaded.

    `base` is where the model under an adapter or a checkpoint may have moved to.
    """
    if stage := stage_named(settings.path):
        if not (source := (_stages.get() or {}).get(stage)):
            raise InputError(f"model.path: @{stage} means an earlier one of `stages`, and none is")
        folder = source.last_folder
    else:
        store.use(folder := _locate(settings.path, settings.revision, store))
        source = _with_base(folder, store, base)
    revision = folder.name if hub_name(folder) else source.revision
    update: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code, "revision": revision}
    own = {name: value for name, value in keyed(settings).items() if value is not None}
    common = {name: own.pop(name) for name in [*own] if name.split(".")[0] in _COMMON_SETTINGS}
    common = {name: value for name, value in (source.settings | common).items() if value != "none"}
    update |= {"settings": common, "image_settings": source.image_settings | own}
    update["chat"] = source.chat | _chat_settings(settings)
    source = source.model_copy(update=update).fingerprinted(store)
    if not stage:
        found = settings.path, settings.revision, source
        store.models_read[digest([*found[:2], source.model_dump(mode="json")])] = found
    return source


def still_means(name: str, revision: str | None, source: Source, store: Store) -> bool:
    """Whether `resolve_model` would find the very files that it found before."""
    now = _with_base(_locate(name, revision, store), store)
    own = {"folder", "overlays", "added_tokens"}
    is_there = now.model_dump(include=own) == source.model_dump(include=own)
    return is_there and source.fingerprinted(store) == source


def _chat_settings(settings: ModelSettings) -> dict[str, str]:
    found = {} if settings.system_prompt is None else {"system_prompt": settings.system_prompt}
    if settings.chat_template:
        from vlmcore.models.templates import read_template  # which imports transformers

        found["chat_template"] = read_template(Path(settings.chat_template))
    return found


def recorded_base(folder: Path) -> Source | None:
    """What an adapter or a checkpoint that vlmflow wrote lies over, as its manifest has it."""
    if not (folder / MANIFEST).exists():
        return None
    try:
        recorded = read_manifest(folder / MANIFEST).get("base")
    except DamagedError:
        if (folder / "config.json").exists():  # some other tool's manifest
            return None
        raise
    return Source.model_validate(recorded) if recorded else None


def require_base(folder: Path, store: Store) -> None:
    """For `store verify`, which downloads nothing. The hub has what this machine's cache lacks."""
    if base := recorded_base(folder):
        if hub_name(base.folder) and not base.folder.exists():
            if gone := [p for p in base.overlays if not any(possible_places(p, store.root))]:
                raise InputError(f"{folder} was trained from {gone[0]}, which is missing")
        else:
            base.located(store, since=f"{folder} was trained from it")


def files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _locate(name: str, revision: str | None, store: Store) -> Path:
    if is_address(name):
        raise InputError(f"model.path: {name} is a server, which can only answer")
    if in_bucket(name):
        try:
            return fetch_folder(store, name, _model_files)
        except InputError as error:
            raise InputError(f"model.path: {error}") from None
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise InputError(f"model.path: {name} is not a folder")
        return Path(name)
    if is_tagged(name):
        return stored_model(Names(store).find(name), name)
    return _download(name, revision, _shapes_suffice.get())


def stored_model(record: RunRecord, name: str) -> Path:
    """The folder of the run that `name` stands for."""
    if not record.model:
        raise InputError(f"{name} has no finished model. See `vlmflow status {name}`.")
    if not Path(record.model).is_dir():
        raise InputError(
            f"the model of {name}, {record.model}, is missing. `vlmflow retry {record.run}` makes "
            "it again."
        )
    return Path(record.model)


def _model_files(names: list[str]) -> list[str]:
    """What a download needs of a folder, which may hold a trainer's state as well."""

    def matching(*patterns: str) -> list[str]:
        return [name for name in names if any(fnmatchcase(name, p) for p in patterns)]

    weights = matching(*_SAFETENSORS) or matching(*_TORCH_WEIGHTS)
    others = matching(*_HUB_FILES, MANIFEST)
    if _shapes_suffice.get():
        return weights and [*matching(ADAPTER_WEIGHTS), *others]
    return weights and [*weights, *others]


@cache  # one process is one run, whose revision must not move
def _download(name: str, revision: str | None, shapes_suffice: bool) -> Path:
    try:
        for weights in [(ADAPTER_WEIGHTS,)] if shapes_suffice else [_SAFETENSORS, _TORCH_WEIGHTS]:
            patterns = [*_HUB_FILES, *weights]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
            if files_in(folder, weights):
                break
    except Exception as error:
        cause = describe(error).strip().splitlines()[0]
        raise InputError(
            f"model.path: {name} is not a folder, and the hub did not give it ({cause})"
        ) from error
    return folder


def _with_base(folder: Path, store: Store, moved_to: Path | None = None) -> Source:
    if recorded := recorded_base(folder):
        since = f"{folder} was trained from it. If it has moved, give its folder as model.path."
        base = recorded.located(store, since, moved_to)
        return base.model_copy(update={"overlays": [*base.overlays, folder]})
    if (folder / ADAPTER_CONFIG).exists():
        adapter = read_json(folder / ADAPTER_CONFIG)
        if not adapter.get("base_model_name_or_path"):
            raise InputError(f"{folder / ADAPTER_CONFIG} names no base_model_name_or_path")
        below = ModelSettings(path=adapter["base_model_name_or_path"]).path
        base = _with_base(_locate(below, adapter.get("revision"), store), store)
        own = export_notes(folder)
        if tokens := [AddedToken(**token) for token in own.get("added_tokens", ())]:
            base = base.with_tokens(tokens, store)
        update = {
            "overlays": [*base.overlays, folder],
            "settings": base.settings | own.get("settings", {}),
        }
        return base.model_copy(update=update)
    if not (folder / "config.json").exists():
        raise InputError(f"{folder} has no config.json, so it is not a model folder")
    return Source(folder=folder)


def export_notes(folder: Path) -> dict[str, Any]:
    """Where an export comes from and, for an adapter, what PEFT's files have no place for."""
    return read_json(folder / EXPORT_NOTES) if (folder / EXPORT_NOTES).exists() else {}


def weight_files(folder: Path) -> list[Path]:
    try:
        return _weight_files(folder)
    except InputError:
        if _shapes_suffice.get():
            return []
        raise


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():  # transformers prefers it to an index
        return [folder / "model.safetensors"]
    for index in folder.glob("model.safetensors.index.json"):
        files = sorted({folder / name for name in read_json(index)["weight_map"].values()})
        if missing := [path.name for path in files if not path.exists()]:
            raise InputError(f"{folder} lacks {missing[0]}, which {index.name} lists")
        return files
    if files := files_in(folder, _SAFETENSORS) or files_in(folder, _TORCH_WEIGHTS):
        return files
    raise InputError(f"{folder} has no weights (model.safetensors)")


def _has_dora(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).exists():
        return bool(read_json(folder / ADAPTER_CONFIG).get("use_dora"))
    return bool((read_manifest(folder / MANIFEST).get("lora") or {}).get("use_dora"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
