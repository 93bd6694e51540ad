"""An export's model card: its base, data, settings and held-out scores, and how to load it."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import ModelCardData
from torch import nn

from vlmcore.config.keys import flatten
from vlmcore.errors import redact
from vlmcore.evaluation.promotion import Figures
from vlmcore.models.causal import CausalModel
from vlmcore.models.export.folder import exact_dtype, trained_dtype
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import Source
from vlmcore.steps.checking import needs_vlmflow
from vlmcore.steps.finding import remembered_prompt
from vlmcore.store.moving import hub_name
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.reporting.markdown import block, escape, table
from vlmflow.tasks.reporting.results import base_name, scores_of
from vlmflow.tasks.reporting.score_tables import scores_summary
from vlmflow.tasks.reporting.step_details import BEFORE_AND_AFTER, before_and_after

_NOT_OF_THE_MODEL = (
    *("name", "compute", "precompute", "store", "tracking", "schedule", "notify", "promote"),
)
_PRIVATE = ("data.image_root", "data.image_prefix", "data.image_path")


@dataclass(frozen=True)
class Card:
    """It may be published, so of paths and addresses it has only the last part."""

    source: Source
    record: RunRecord | None
    name: str
    adapter: bool = False
    dtype: str = "auto"
    scored: Source | None = None  # the model as its run left it
    gguf: str | None = None
    llama_arguments: Sequence[str] = ()
    check: Figures | None = None
    not_checked: str | None = None

    def text(self) -> str:
        source, record = self.source, self.record
        on_hub = hub_name(folder := Path(record.source["folder"]) if record else source.folder)
        tags = ["vlmflow", *([record.config["recipe"]] if record else []), *["lora"] * self.adapter]
        library = "gguf" if self.gguf else "peft" if self.adapter else "transformers"
        header = ModelCardData(base_model=on_hub, library_name=library, tags=tags).to_yaml()
        base = base_name(record) if record else on_hub or folder.name
        about = f"{'A LoRA adapter for' if self.adapter else 'Made from'} {escape(base)}"
        about += f", at commit {folder.name}" * bool(on_hub) + ", with vlmflow."
        if self.adapter:
            about += " It is for that model in 4 bits (NF4)." * source.is_quantised
        else:
            about += f" Its weights are in {self.gguf or self._dtype}."
            about += " They hold that model as it ran in 4 bits (NF4)." * source.is_quantised
        parts = [f"---\n{header}\n---", f"# {escape(self.name)}", about]
        if prompt := remembered_prompt(source, record):
            parts += ["## Its prompt", "Every training row asked this of its image:", block(prompt)]
        if not self.gguf:
            parts += ["## Load it", _loading(source, self.name, self.adapter)]
        parts += self._serving()
        if record:
            parts += ["## Held-out scores", *self._scores(record), "## Data", _data(record)]
            own = {key: x for key, x in record.config.items() if key not in _NOT_OF_THE_MODEL}
            shown = {k: x for k, x in flatten(own).items() if not k.endswith(_PRIVATE)}
            settings = [(key, _shown(x)) for key, x in shown.items() if x not in (None, [], {})]
            parts += ["## Settings", table(("Setting", "Value"), settings)]
        return "\n\n".join(parts) + "\n"

    @property
    def _dtype(self) -> str:
        return exact_dtype(self.source) if self.dtype == "auto" else self.dtype

    def _serving(self) -> list[str]:
        name = PurePosixPath(self.name).name
        if self.gguf:
            commands = ["llama-server", *self.llama_arguments], ["ollama", "create", name.lower()]
            return ["## Serve it", "In this folder:", block("\n".join(map(shlex.join, commands)))]
        if self.adapter or needs_vlmflow(self.source):
            return []
        command = ["vllm", "serve", self.name, "--served-model-name", name, "--dtype", self._dtype]
        command += ["--override-generation-config", '{"temperature": 0}']
        command += ["--trust-remote-code"] * ("auto_map" in self.source.raw_config)
        other = "`vlmflow export --gguf` writes it for `llama-server` and Ollama."
        return ["## Serve it", block(shlex.join(command)), other]

    def _scores(self, record: RunRecord) -> list[str]:
        """The run's own are given only for the very weights that it scored."""
        changes = [f"rounded to {self._dtype}"] * (
            self._dtype not in ("float32", exact_dtype(self.source))
        )
        changes = [f"converted to {self.gguf}"] if self.gguf else changes
        if self.scored and self.scored.fingerprints != self.source.fingerprints:
            changes.append("exported with other model settings")
        if self.check:
            loader = "llama-server" if self.gguf else "PEFT" if self.adapter else "transformers"
            said = f"These files were loaded afresh by {loader}. {self.check.said('the run')}"
            parts = [f"**{escape(said)}**"]
        else:
            parts = ["These files have not been scored themselves."]
        if changes:
            said = f"This is not the model that its run scored: it was {' and '.join(changes)}."
            return [*parts, said]
        table_rows = before_and_after(record.scoring.metrics or {})
        summary = scores_summary(scores_of(record)) or ["Its run did not get as far as scoring it."]
        return [
            *parts,
            "Its run found:",
            *summary,
            *[table(BEFORE_AND_AFTER, table_rows)] * bool(table_rows),
        ]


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
