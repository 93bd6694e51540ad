"""Writing model folders. Each gives the trained model in stock libraries, or does not load."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from vlmcore.errors import DamagedError, InputError
from vlmcore.models.export.adapter import as_one_adapter
from vlmcore.models.families.registry import family_of
from vlmcore.models.loading.deferred import cast_later
from vlmcore.models.loading.overlays import is_adapter, merge_lora
from vlmcore.models.modules.nf4 import Nf4Linear
from vlmcore.models.source import EXPORT_NOTES, Source, export_notes, read_json
from vlmcore.store.checkpoints import WEIGHTS, Checkpoint
from vlmcore.store.files import MANIFEST, read_manifest, seal, staged, write_manifest
from vlmcore.store.runs import RunRecord

_OWN_KEY = "vlmflow"  # in an export's config.json
_GENERATION = "generation_config.json"
_LOWEST_DEFAULT = 128  # of the recipes' `max_new_tokens`
LONGEST_ANSWER = 4096  # transformers' own limit is 20


def export(
    source: Source,
    destination: Path,
    dtype: str = "auto",
    generation: Mapping[str, Any] | None = None,
    adapter: bool = False,
    max_new_tokens: int | None = None,
) -> None:
    """A folder that needs nothing of vlmflow: with the adapters merged, or as one PEFT adapter."""
    require_free(source, destination)
    with staged(destination) as draft:
        draft.mkdir()
        settings = {**generation_settings(source), **(generation or {})}
        notes: dict[str, Any] = {"trained_as": source.entries} if source.entries else {}
        if adapter:
            notes |= _write_adapter_alone(source, draft) | {"generation": settings}
        else:
            _write_merged(source, draft, exact_dtype(source) if dtype == "auto" else dtype)
            _set_own_key(draft, settings)
        if notes:
            (draft / EXPORT_NOTES).write_text(json.dumps(notes, indent=2))
        if not max_new_tokens and (own := source.last_folder / _GENERATION).exists():
            max_new_tokens = read_json(own).get("max_new_tokens")
        write_generation_config(source, draft, max_new_tokens or LONGEST_ANSWER)


def answer_limit(record: RunRecord) -> int:
    """That at which its scored answers were cut, or a low one that its user set. Else ample."""
    config, last = record.config, record.scoring
    given = config.get(config["recipe"], {}).get("max_new_tokens")
    limit = (last.scores or {}).get("max_new_tokens") or given or LONGEST_ANSWER
    binds = limit < _LOWEST_DEFAULT or (last.metrics or {}).get("cut_share")
    return limit if binds else max(limit, LONGEST_ANSWER)


def write_generation_config(source: Source, folder: Path, max_new_tokens: int) -> None:
    """Makes a bare `generate()` decode as vlmflow scores.

    Runs with other limits share a stored model, so this file is in no key and no manifest, and
    each run writes it.
    """
    if not (settings := family_of(source).generation_config(source, max_new_tokens)):
        return
    if (folder / MANIFEST).exists():
        manifest = read_manifest(folder / MANIFEST)
        if manifest["files"].pop(_GENERATION, None):  # an earlier release sealed the base's in
            write_manifest(folder / MANIFEST, manifest)
    path, text = folder / _GENERATION, GenerationConfig(**settings).to_json_string()
    if not (path.exists() and path.read_text("utf-8") == text):
        with staged(path) as draft:
            draft.write_text(text, "utf-8")


def require_free(source: Source, destination: Path) -> None:
    for folder in (source.folder, *source.overlays):
        if destination.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{destination} is inside the model's own folder. Choose another.")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Choose another.")


def _write_adapter_alone(source: Source, folder: Path) -> dict[str, Any]:
    """Returns what it must be run with."""
    family = family_of(source)
    if family.read_config(source).model_type != source.model_type:
        raise InputError(
            f"--adapter: PEFT could not put it on a {source.model_type}. Leave it out."
        )
    if not (adapter := source.overlays and as_one_adapter(source.overlays)):
        raise InputError("--adapter: no one LoRA adapter gives this model. Leave it out, to merge.")
    adapter.write(source, folder)
    family.write_processor(source, folder)
    notes = source.model_dump(include={"settings", "added_tokens"})
    return notes | {"dtype": trained_dtype(source)}


def write_trained(checkpoint: Checkpoint, base: Source, dtype: str, folder: Path) -> None:
    """A stage's model, from a checkpoint of it. Under LoRA or in 4 bits it lies over its base."""
    trained = base.model_copy(update={"overlays": [*base.overlays, checkpoint.folder]})
    fields: dict[str, Any] = {"kind": "model", "dtype": dtype}
    with staged(folder) as draft:
        draft.mkdir()
        if checkpoint.manifest["lora"] or base.is_quantised:
            fields |= _write_adapter(checkpoint, trained, draft)
            fields["base"] = base.model_dump(mode="json")
        else:
            _write_merged(trained, draft, dtype)
            _set_own_key(draft, {})  # the manifest has them, where they change no fingerprint
        seal(draft, **fields, generation=generation_settings(trained))


def generation_settings(source: Source) -> dict[str, Any]:
    """What the model's folders record of `Config.generation_settings`. The last to train wins."""
    settings = dict(source.raw_config.get(_OWN_KEY, {}))
    for folder in (source.folder, *source.overlays):
        settings |= export_notes(folder).get("generation", {})
        with suppress(DamagedError):  # it has no manifest, or some other tool's
            settings |= read_manifest(folder / MANIFEST).get("generation", {})
    return settings


def _write_adapter(checkpoint: Checkpoint, trained: Source, folder: Path) -> dict[str, Any]:
    """PEFT's files hold all the overlays as one adapter, or are left out where none is exact.

    Unless they hold just this stage's weights, vlmflow reads those from a copy of the
    checkpoint's files. Returns what the manifest must then say of them.
    """
    family_of(trained).write_processor(trained, folder)
    if adapter := as_one_adapter(trained.overlays):
        adapter.write(trained, folder)
        if len(trained.overlays) == 1:
            return {}
    for path in checkpoint.folder.glob(f"{WEIGHTS}-*"):
        shutil.copyfile(path, folder / path.name)
    return {
        name: checkpoint.manifest[name]
        for name in ("lora", "whole_modules", "continues")
        if name in checkpoint.manifest
    }


def _write_merged(source: Source, folder: Path, dtype: str) -> None:
    """The model is loaded as it is scored, with all the rounding of that, and merged in float32."""
    family = family_of(source)
    network = family.read_with_overlays(
        source, trained_dtype(source), merge=False, quantised=source.is_quantised, deferred=True
    )
    for name, module in list(network.named_modules()):
        if isinstance(module, Nf4Linear):
            network.set_submodule(name, module.dequantised())
    if any(map(is_adapter, source.overlays)):
        cast_later(network, torch.float32)
        merge_lora(network)
    cast_later(network, getattr(torch, dtype))
    with torch.no_grad():
        family.write(network, source, folder)


def _set_own_key(folder: Path, settings: dict[str, Any]) -> None:
    path = folder / "config.json"
    config = json.loads(path.read_bytes())
    if config.pop(_OWN_KEY, {}) != settings:
        path.write_text(json.dumps(config | ({_OWN_KEY: settings} if settings else {}), indent=2))


def exact_dtype(source: Source) -> str:
    """The least that holds the scored weights. In 16 bits, most of a small update would be lost."""
    return "float32" if any(map(is_adapter, source.overlays)) else trained_dtype(source)


def trained_dtype(source: Source) -> str:
    """The precision that the model was last trained or saved in."""
    if not source.overlays:
        return source.raw_config.get("dtype") or source.raw_config.get("torch_dtype") or "float32"
    if (manifest := source.last_folder / MANIFEST).exists():
        return read_manifest(manifest)["dtype"]
    return export_notes(source.last_folder).get("dtype", "float32")
