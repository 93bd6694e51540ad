"""An export answers its run's held-out rows, as whoever loads it will ask them."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

from vlmcore.config.promotion import GgufType
from vlmcore.data.examples import Example
from vlmcore.data.images import load
from vlmcore.data.latent_tags import LATENT_START
from vlmcore.errors import InputError
from vlmcore.evaluation.promotion import Figures
from vlmcore.hardware import local_device
from vlmcore.models.export.folder import LONGEST_ANSWER, answer_limit, trained_dtype
from vlmcore.models.export.gguf import require_tools
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import ADAPTER_CONFIG, Source
from vlmcore.precompute.computation import RowByRow
from vlmcore.precompute.shards import ShardComputer
from vlmcore.steps.comparing import Entrant, compared, on_held_out_rows, scores_answers
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.finding import settings_to_generate
from vlmcore.steps.opening import recipe_of
from vlmcore.steps.precompute import TableStep
from vlmcore.steps.server import ANSWER_SCHEMA, require_client
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord
from vlmcore.store.tables import Value
from vlmcore.train.memory import precompute_pack_tokens

_NO_SERVER = "http://export/v1#export"  # never asked: the stock model answers in its place


@dataclass
class ExportCheck:
    """Of the model `scored`, which `record` trained. It raises `InputError` where there is none."""

    store: Store
    scored: Source
    record: RunRecord
    rows: int

    def __post_init__(self) -> None:
        if "eval" not in self.record.prepared:
            raise InputError("its run held no rows out")
        if needs_vlmflow(self.scored):
            raise InputError("only vlmflow can generate with such a model")
        self._recipe = recipe_of(self.record, self.store)
        if self._recipe.prepared["eval"].is_damaged():
            raise InputError("its run's held-out rows are damaged or gone")
        steps = self._recipe.steps_of(Evaluate)
        if not (steps and scores_answers(evaluator := steps[-1].evaluator())):
            raise InputError("its run scored no answers against references")
        self._evaluator = evaluator

    def of_folder(self, folder: Path, on_rows: Callable[[int], None]) -> Figures:
        part: Any = self._beside(_NO_SERVER)
        stock = _StockAnswers(folder, self.scored, part.pins.session)
        part.candidates["model2"] = replace(part.candidates["model2"], computation=stock)
        return _scored(part, on_rows)

    def of_server(self, address: str, on_rows: Callable[[int], None]) -> Figures:
        return _scored(self._beside(address), on_rows)

    def _beside(self, address: str) -> Any:
        entrants = [Entrant(self.record.run, self.scored, self.record), Entrant(address, None)]
        limit = answer_limit(self.record)
        own = {"max_new_tokens": limit} if limit < LONGEST_ANSWER else {}
        part = on_held_out_rows(self._recipe, self._evaluator, entrants, **own)
        part.prepared = {"eval": replace(part.prepared["eval"], most=self.rows)}
        return part


def require_gguf(source: Source, kind: GgufType, checks: bool) -> None:
    if needs_vlmflow(source):
        raise InputError("llama.cpp cannot generate as a masked model or Monet does")
    require_tools(kind, serves=checks)
    if checks:
        require_client("a GGUF's check")


def needs_vlmflow(source: Source) -> bool:
    has_latents = any(token.text == LATENT_START for token in source.added_tokens)
    return has_latents or settings_to_generate(source, None)["recipe"] != "sft"


def _scored(part: Any, on_rows: Callable[[int], None]) -> Figures:
    """In this process, on one device."""
    device = local_device()
    pack_tokens = precompute_pack_tokens(part.config.compute, device.type != "cpu")
    for step in part.steps_of(TableStep):
        for job in step.tables().values():
            if missing := job.missing():
                ShardComputer(job, job.load(device), pack_tokens).compute(missing, 0, on_rows)
    return Figures.of(compared(part, 0).scores or {})


@dataclass
class _StockAnswers(RowByRow):
    """transformers alone loads the folder, applies its template, and calls a bare `generate`."""

    name = "export_answers"
    version = 1
    schema = ANSWER_SCHEMA

    folder: Path
    source: Source
    session: str

    @property
    def settings(self) -> dict[str, Any]:
        return {"session": self.session}

    def each(self, examples: Iterable[Example]) -> Iterator[Value]:
        model, processor = self._loaded
        ends = {*model.generation_config.eos_token_id}
        for row in examples:
            inputs = processor.apply_chat_template(
                self._messages(row),
                **{"add_generation_prompt": True, "tokenize": True, "return_dict": True},
                return_tensors="pt",
            ).to(model.device)
            ids = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
            text = processor.decode(
                ids[: -1 if ids[-1] in ends else None], skip_special_tokens=True
            )
            yield {"answer": text.strip(), "cut": ids[-1] not in ends}

    @property
    def _sees(self) -> bool:
        return any(self.folder.glob("*processor_config.json"))

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        options: dict[str, Any] = {"trust_remote_code": self.source.trust_remote_code}
        processor = (AutoProcessor if self._sees else AutoTokenizer).from_pretrained(
            self.folder, **options
        )
        options |= {"device_map": "auto"} if torch.cuda.device_count() > 1 else {}
        if (self.folder / ADAPTER_CONFIG).exists():
            from peft import AutoPeftModel

            options["dtype"] = trained_dtype(self.source)
            model = AutoPeftModel.from_pretrained(str(self.folder), **options).get_base_model()
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        else:
            model = family_of(self.source).auto_class.from_pretrained(self.folder, **options)
        return model if "device_map" in options else model.to(local_device()), processor

    def _messages(self, row: Example) -> list[dict[str, Any]]:
        images = ({"type": "image", "image": load(image)} for image in row["images"])

        def content(parts: list[str | None]) -> Any:
            if not self._sees:
                return "".join(map(str, parts))
            return [next(images) if x is None else {"type": "text", "text": x} for x in parts]

        return [
            {"role": role, "content": content(own)} for role, own in json.loads(row["messages"])
        ]
