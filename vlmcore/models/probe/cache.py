"""Keeps each probe's route beside the hub's cache, so that a model is probed once a machine."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from vlmcore.errors import DamagedError
from vlmcore.hashing import digest, digest_bytes
from vlmcore.models.route import Route
from vlmcore.models.source import Source, files_in
from vlmcore.store.files import read_manifest, write_manifest

# A fine-tune may differ from its base in these, and runs as it does.
_IDLE = {
    *("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version", "vlmflow"),
    *("vocab_size", "use_cache", "tie_word_embeddings"),
}
_FORMATS = ("chat_template*", "tokenizer_config.json", "*processor_config.json", "*.py")
_known: dict[str, Route] = {}


def remembered(adapter: type, source: Source, config: Any, probe: Callable[[], Route]) -> Route:
    formats = [digest_bytes(path.read_bytes()) for path in files_in(source.folder, _FORMATS)]
    key = digest(
        [adapter.__name__, repr(_what_matters(config.to_dict())), formats, source.chat, _software()]
    )
    if key not in _known:
        with suppress(OSError, DamagedError):
            _known[key] = Route(**read_manifest(_path(key))["route"])
    if key not in _known:
        _known[key] = probe()
        with suppress(OSError):  # on a node whose cache is read-only, it only costs time
            write_manifest(_path(key), {"route": _known[key].model_dump()})
    return _known[key]


def _path(key: str) -> Path:
    return cached_assets_path("vlmflow", "routes") / f"{key}.json"


def _what_matters(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return sorted((str(k), _what_matters(own)) for k, own in value.items() if k not in _IDLE)


@cache
def _software() -> list[str]:
    library = Path(__file__).parents[2]
    files = sorted(x for part in ("models", "kernels") for x in (library / part).rglob("*.py"))
    code = digest_bytes(b"".join(path.read_bytes() for path in files))
    return [code, version("transformers"), version("torch")]
