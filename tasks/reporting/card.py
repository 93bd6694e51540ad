"""An export's model card: its base, data, settings and held-out scores, and how to load it."""

import json
from pathlib import Path, PurePosixPath

from huggingface_hub import ModelCardData
from torch import nn

from vlmcore.config.keys import flatten
from vlmcore.errors import redact
from vlmcore.models.causal import CausalModel
from vlmcore.models.export.folder import answer_limit, exact_dtype, export, trained_dtype
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import Source
from vlmcore.steps.finding import recorded_settings
from vlmcore.store.moving import hub_name
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.reporting.markdown import block, escape, table
from vlmflow.tasks.reporting.results import base_name, scores_of
from vlmflow.tasks.reporting.score_tables import scores_summary
from vlmflow.tasks.reporting.step_details import BEFORE_AND_AFTER, before_and_after

_NOT_OF_THE_MODEL = (
    *("name", "compute", "precompute", "store", "tracking", "schedule", "notify", "promote"),
)
_WHERE_IMAGES_LIE = ("data.image_root", "data.image_prefix", "data.image_path")
_NOT_SCORED = (
    "This is not the model that its run scored: it was {}. `vlmflow evaluate` scores this folder."
)


def export_with_card(
    source: Source,
    record: RunRecord | None,
    folder: Path,
    name: str,
    adapter: bool,
    dtype: str = "auto",
    scored: Source | None = None,
) -> None:
    card = model_card(source, record, name, adapter, dtype, scored)
    limit = answer_limit(record) if record else None
    export(source, folder, dtype, recorded_settings(source, record), adapter, card, limit)


def model_card(
    source: Source,
    record: RunRecord | None,
    name: str,
    adapter: bool,
    dtype: str = "auto",
    scored: Source | None = None,
) -> str:
    """It may be published, so of paths and addresses it has only the last part.

    `scored` is the model as its run left it, which the export's own settings may have changed.
    """
    dtype = exact_dtype(source) if dtype == "auto" else dtype
    changes = [f"rounded to {dtype}"] * (dtype not in ("float32", exact_dtype(source)))
    if scored and scored.fingerprints != source.fingerprints:
        changes.append("exported with other model settings")
    folder = Path(record.source["folder"]) if record else source.folder
    base = base_name(record) if record else hub_name(folder) or folder.name
    on_hub = hub_name(folder)
    tags = ["vlmflow", *([record.config["recipe"]] if record else []), *["lora"] * adapter]
    library = "peft" if adapter else "transformers"
    header = ModelCardData(base_model=on_hub, library_name=library, tags=tags).to_yaml()
    about = f"{'A LoRA adapter for' if adapter else 'Made from'} {escape(base)}"
    about += f", at commit {folder.name}" * bool(on_hub) + ", with vlmflow."
    if adapter:
        about += " It is for that model in 4 bits (NF4)." * source.is_quantised
    else:
        about += f" Its weights are in {dtype}."
        about += " They hold that model as it ran in 4 bits (NF4)." * source.is_quantised
    parts = [f"---\n{header}\n---", f"# {escape(name)}", about]
    parts += ["## Load it", _loading(source, name, adapter)]
    if record:
        scores = [_NOT_SCORED.format(" and ".join(changes))] if changes else _scores(record)
        parts += ["## Held-out scores", *scores, "## Data", _data(record)]
        own = {key: value for key, value in record.config.items() if key not in _NOT_OF_THE_MODEL}
        shown = {key: x for key, x in flatten(own).items() if key not in _WHERE_IMAGES_LIE}
        settings = [(key, _shown(x)) for key, x in shown.items() if x not in (None, [], {})]
        parts += ["## Settings", table(("Setting", "Value"), settings)]
    return "\n\n".join(parts) + "\n"


def _loading(source: Source, name: str, adapter: bool) -> str:
    family = family_of(source)
    reader = "AutoProcessor" if family.auto_class.__name__.endswith("ToText") else "AutoTokenizer"
    is_foreign = family.read_config(source).model_type != source.model_type
    model = (
        "AutoPeftModel" if adapter else "AutoModel" if is_foreign else family.auto_class.__name__
    )
    given = json.dumps(name, ensure_ascii=False)
    given += ", trust_remote_code=True" * ("auto_map" in source.raw_config)
    imports, steps, options = [reader] if adapter else [model, reader], [], ""
    if adapter:  # PEFT loads the base as its publisher left it
        options = f', dtype="{trained_dtype(source)}"'
        if source.is_quantised:
            imports.append("BitsAndBytesConfig")
            steps.append(_four_bits(source))
            options += ", quantization_config=nf4"
    steps.append(f"model = {model}.from_pretrained({given}{options})")
    if adapter and issubclass(family, CausalModel):
        imports.append("GenerationConfig")
        own = json.dumps(name, ensure_ascii=False)
        steps.append(
            f"model.get_base_model().generation_config = GenerationConfig.from_pretrained({own})"
        )
    lines = ["from peft import AutoPeftModel"] * adapter
    lines += [f"from transformers import {', '.join(sorted(imports))}", "", *steps]
    return block("\n".join([*lines, f"processor = {reader}.from_pretrained({given})"]))


def _four_bits(source: Source) -> str:
    """Code that quantises the layers which vlmflow does, and no others."""
    family = family_of(source)
    network = family.skeleton(source).network
    small, whole = set(family.quantisable(network).values()), list[str]()
    for name, module in network.named_modules():
        linear = {own for own in module.modules() if isinstance(own, nn.Linear)}
        if linear and not linear & small and not name.startswith(tuple(f"{x}." for x in whole)):
            whole.append(name)
    return (
        "nf4 = BitsAndBytesConfig(\n"
        '    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,\n'
        f'    bnb_4bit_compute_dtype="{trained_dtype(source)}",\n'
        f"    llm_int8_skip_modules={json.dumps(whole)},\n)"
    )


def _scores(record: RunRecord) -> list[str]:
    changes = before_and_after(record.scoring.metrics or {})
    summary = scores_summary(scores_of(record)) or ["Its run did not get as far as scoring it."]
    return summary + [table(BEFORE_AND_AFTER, changes)] * bool(changes)


def _data(record: RunRecord) -> str:
    data, rows = record.config["data"], record.data_report.get("rows", {})
    sources = {"train": data["train"], "eval": data["eval"] or data["train"]}
    found = [
        (split, _shown(sources[split]), f"{rows[split]:,}") for split in sources if split in rows
    ]
    return table(("Split", "From", "Rows"), found)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    if isinstance(value, str) and (
        Path(value).is_absolute() or (value.split("://")[0].isalnum() and "://" in value)
    ):
        return PurePosixPath(redact(value)).name
    return value if isinstance(value, str) else json.dumps(value)
