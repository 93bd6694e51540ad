"""Decoding under a JSON Schema, with a model of SmolLM2-135M's shapes and random weights."""

import json
import time
from pathlib import Path
from statistics import median
from typing import Any

import jsonschema
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.runs import trained, write_rows
from vlmcore.models.decoding.constraints import Constraint
from vlmcore.models.decoding.sampling import Sampling

_MODEL, _TOKENS, _ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 100
_ITEM = {"name": {"type": "string"}, "price": {"type": "number"}}
_FIELDS = {"shop": {"type": "string"}, "paid": {"enum": ["cash", "card"]}}
_FIELDS |= {
    "items": {"type": "array", "minItems": 8, "items": {"properties": _ITEM, "required": [*_ITEM]}}
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}


def schema(folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(_MODEL)
    AutoModelForCausalLM.from_config(config).save_pretrained(model := folder / "model")
    AutoTokenizer.from_pretrained(_MODEL).save_pretrained(model)
    (folder / "schema.json").write_text(text := json.dumps(_SCHEMA))
    rows = write_rows(folder / "rows.jsonl", ({"question": f"Receipt {n}"} for n in range(_ROWS)))
    own = {"out": str(out := folder / "out.jsonl"), "schema": str(folder / "schema.json")}
    recipe = trained(
        {"recipe": "predict", "model": {"path": str(model)}, "data": {"eval": str(rows)}}
        | {"store": {"path": str(folder / "store")}, "predict": own | {"max_new_tokens": _TOKENS}}
    )
    answers = [json.loads(line)["prediction"] for line in out.read_text().splitlines()]
    is_valid = jsonschema.Draft202012Validator(_SCHEMA).is_valid
    found: dict[str, Any] = {"valid": sum(is_valid(json.loads(x)) for x in answers), "of": _ROWS}
    [job] = recipe.steps[-1].tables().values()
    network, processing = job.load(torch.device("cpu")), job.computation.encoder.processing

    @torch.no_grad()
    def seconds_a_token(count: int, is_constrained: bool) -> float:
        """Without the prompts' pass, which would hide the difference."""
        pack, seconds = processing.prompts([*job.examples.select(slice(count))]), []
        for length in (1, 1 + _TOKENS):
            started, ends = time.process_time(), processing.stop_ids
            constraint = Constraint(text, processing.tokenizer, ends) if is_constrained else None
            written = network.answers(pack, length, ends, Sampling(constraint=constraint))
            seconds.append(time.process_time() - started)
        assert {*map(len, written)} == {1 + _TOKENS}
        return (seconds[1] - seconds[0]) / (count * _TOKENS)

    for count in (1, 32):
        pairs = [[seconds_a_token(count, own) for own in (False, True)] for _ in range(3)]
        free, ratio = median(x for x, _ in pairs), median(y / x for x, y in pairs)
        found[f"{count} at once"] = {"ms a token": 1000 * free, "ratio": ratio}
    return found
