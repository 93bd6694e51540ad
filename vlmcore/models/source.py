"""Where a model's files are, and fingerprints of what is in them."""

import json
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from vlmcore.config.fields import in_bucket
from vlmcore.config.run import ModelSettings
from vlmcore.errors import DamagedError, InputError, describe
from vlmcore.hashing import digest
from vlmcore.store.downloads import fetch_folder
from vlmcore.store.files import MANIFEST, read_manifest
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROCESSOR_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template*", "*processor_config.json", "*.py"),
)
_SAFETENSORS = ("model*.safetensors", ADAPTER_WEIGHTS, "weights-*.safetensors")
_TORCH_WEIGHTS = ("pytorch_model*.bin",)
_HUB_FILES = (*PROCESSOR_FILES, "*config.json", "*.index.json")


class AddedToken(BaseModel):
    """A token that a recipe adds. Its rows start as the mean of those that spelled it before."""

    text: str
    id: int
    spelling: list[int]


class Source(BaseModel):
    """A stock model's folder, and the adapters or checkpoints that lie over it, in order."""

    folder: Path
    overlays: list[Path] = []
    revision: str | None = None
    trust_remote_code: bool = False
    image_settings: dict[str, Any] = {}  # changes to the image processor
    added_tokens: list[AddedToken] = []
    overlays_before_tokens: int = 0  # how many were made before those tokens were added
    processing: str = ""  # fingerprint of the config, tokenizer, template and image processor
    weights: str = ""  # fingerprint of the weights, with the overlays'

    @property
    def model_type(self) -> str:
        return self.raw_config.get("model_type", "")

    @property
    def raw_config(self) -> dict[str, Any]:
        return _read_json(self.folder / "config.json")

    @property
    def processor_folder(self) -> Path:
        """An adapter that comes with its own tokenizer was trained with it."""
        own = (p for p in reversed(self.overlays) if (p / "tokenizer_config.json").exists())
        return next(own, self.folder)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"model.weights": self.weights, "model.processing": self.processing}

    def fingerprinted(self, store: Store) -> Self:
        def contents(files: list[Path]) -> list[tuple[str, str]]:
            return [(path.name, store.file_digest(path)) for path in files]

        processing = [
            self.folder / "config.json",
            *files_in(self.processor_folder, PROCESSOR_FILES),
        ]
        weights = [contents(_weight_files(folder)) for folder in (self.folder, *self.overlays)]
        weights += [contents(files_in(folder, (ADAPTER_CONFIG,))) for folder in self.overlays]
        added = [token.model_dump() for token in self.added_tokens]
        found = {
            "processing": digest([contents(processing), self.image_settings, *added]),
            "weights": digest(weights),
        }
        return self.model_copy(update=found)

    def with_tokens(self, tokens: list[AddedToken], store: Store) -> Self:
        if not tokens:
            return self
        update = {"added_tokens": tokens, "overlays_before_tokens": len(self.overlays)}
        return self.model_copy(update=update).fingerprinted(store)

    def require_readable(self) -> None:
        """Finds a cut-off download or a Git LFS pointer from the files' headers alone."""
        for folder in (self.folder, *self.overlays):
            for path in (path for path in _weight_files(folder) if path.suffix == ".safetensors"):
                try:
                    with safe_open(path, "pt"):
                        pass
                except SafetensorError as error:
                    raise InputError(f"{path} is not a whole weights file: {error}") from error

    def require_unchanged(self, store: Store, since: str) -> None:
        if not self.folder.exists() or self.fingerprinted(store) != self:
            raise InputError(f"the model in {self.folder} has changed or is gone since {since}")


def resolve_model(settings: ModelSettings, store: Store) -> Source:
    """Find or download the model that a config names. No weights are loaded."""
    folder = _locate(settings.path, settings.revision, store)
    store.use(folder)
    source = _with_base(folder, store)
    revision = folder.name if folder.parent.name == "snapshots" else source.revision
    update: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code, "revision": revision}
    own = settings.model_dump(exclude=set(ModelSettings.model_fields), exclude_none=True)
    update["image_settings"] = source.image_settings | own
    return source.model_copy(update=update).fingerprinted(store)


def files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _locate(name: str, revision: str | None, store: Store) -> Path:
    if in_bucket(name):
        try:
            return fetch_folder(store, name, _model_files)
        except InputError as error:
            raise InputError(f"model.path: {error}") from None
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise InputError(f"model.path: {name} is not a folder")
        return Path(name)
    if name.endswith("@latest"):
        record = Runs(store).latest(name.removesuffix("@latest"))
        if record is None or record.model is None:
            raise InputError(f"{name}: no finished run of that name is in {store.root}")
        return _locate(record.model, None, store)
    return _download(name, revision)


def _model_files(names: list[str]) -> list[str]:
    """What a download needs of a folder, which may hold a trainer's state as well."""

    def matching(*patterns: str) -> list[str]:
        return [name for name in names if any(fnmatchcase(name, p) for p in patterns)]

    weights = matching(*_SAFETENSORS) or matching(*_TORCH_WEIGHTS)
    return weights and [*weights, *matching(*_HUB_FILES, MANIFEST)]


@cache  # one process is one run, whose revision must not move
def _download(name: str, revision: str | None) -> Path:
    try:
        for weights in (_SAFETENSORS, _TORCH_WEIGHTS):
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


def _with_base(folder: Path, store: Store) -> Source:
    if (folder / MANIFEST).exists():
        try:
            recorded = read_manifest(folder / MANIFEST).get("base")
        except DamagedError:
            if not (folder / "config.json").exists():  # else some other tool's manifest
                raise
            recorded = None
        if recorded:
            base = Source.model_validate(recorded)
            for path in (base.folder, *base.overlays):
                store.use(path)
            base.require_unchanged(store, since=f"{folder} was trained from it")
            return base.model_copy(update={"overlays": [*base.overlays, folder]})
    if (folder / ADAPTER_CONFIG).exists():
        adapter = _read_json(folder / ADAPTER_CONFIG)
        if not adapter.get("base_model_name_or_path"):
            raise InputError(f"{folder / ADAPTER_CONFIG} names no base_model_name_or_path")
        below = ModelSettings(path=adapter["base_model_name_or_path"]).path
        base = _with_base(_locate(below, adapter.get("revision"), store), store)
        return base.model_copy(update={"overlays": [*base.overlays, folder]})
    if not (folder / "config.json").exists():
        raise InputError(f"{folder} has no config.json, so it is not a model folder")
    return Source(folder=folder)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():  # transformers prefers it to an index
        return [folder / "model.safetensors"]
    for index in folder.glob("model.safetensors.index.json"):
        files = sorted({folder / name for name in _read_json(index)["weight_map"].values()})
        if missing := [path.name for path in files if not path.exists()]:
            raise InputError(f"{folder} lacks {missing[0]}, which {index.name} lists")
        return files
    if files := files_in(folder, _SAFETENSORS) or files_in(folder, _TORCH_WEIGHTS):
        return files
    raise InputError(f"{folder} has no weights (model.safetensors)")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
