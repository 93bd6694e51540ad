"""`sft`'s loss, gradient and answers for a few rows in one pack, against the stock model's."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers import AutoProcessor

from vlmcore.config.loading import build_config
from vlmcore.data.examples import Example
from vlmcore.data.prepare import prepare
from vlmcore.data.sources import find_files
from vlmcore.models.loading.deferred import materialise
from vlmcore.models.probe.reference import in_float32
from vlmcore.models.route import Route
from vlmcore.steps.imitation.objective import SftPack, score
from vlmcore.steps.opening import open_recipe
from vlmcore.store.deferred import Deferred
from vlmcore.store.root import Store

TOLERANCE = 2e-3
_ANSWER_TOKENS = 4
_SIZES = ((120, 84), (70, 150), (100, 100))
# None of these is among the probe's own rows. A number stands for that image.
_CONVERSATIONS: list[list[list[str | int]]] = [
    [["Name a colour."], ["Red, I think."]],
    [[0, "What is it?"], ["41 small cats"]],
    [[1, "And this one?"], ["A dog"], ["Is it tall?"], ["It is taller than the tree."]],
    [[2, "Look."], ["Yes"], [0, "Compare the two."], ["The first is a square."]],
]


@dataclass(frozen=True)
class Gaps:
    """Each is relative to the stock model's figure."""

    route: Route
    rows: int
    loss: float
    gradient: float
    answers: float  # how much less likely than the likeliest its greedy tokens are, at most

    @property
    def agree(self) -> bool:
        return all(gap <= TOLERANCE for gap in (self.loss, self.gradient, self.answers))


def compare(folder: Path, scratch: Path) -> Gaps:
    """Every weight trains, with activation checkpointing."""
    conversations = _write_rows(scratch)
    settings = {"recipe": "sft", "model": {"path": str(folder), "dtype": "float32"}}
    settings["data"] = {
        "train": str(scratch / "rows.jsonl"),
        "max_rejected": 1,
        "max_length": 10**5,
    }
    config = build_config(settings | {"store": {"path": str(scratch / "store")}})
    with Store(config.store.folder) as store:
        recipe: Any = open_recipe(config, store)
        rows = list(
            prepare(store, config.data, find_files(config.data), recipe.encoder)["train"].examples
        )
    family, processing = recipe.family, recipe.processing
    model = family.load(recipe.source, "float32", deferred=True).requires_grad_(True)
    if not all(isinstance(weight, Deferred) for weight in model.parameters()):
        raise AssertionError("its weights could not be deferred")
    materialise(model, torch.device("cpu"))
    model.checkpoint_activations(1)
    model.start_training(dropout=False)
    losses = score(model, SftPack.of(processing, rows))[0]
    losses.sum().backward()
    prompts = [row["input_ids"][: row["prompt_length"]] for row in rows]
    pack = processing.collate(prompts, [row["images"] for row in rows], prompts=True)
    answers = model.eval().answers(
        pack, _ANSWER_TOKENS, [*processing.stop_ids, *processing.media_ids]
    )

    stock = _Stock(folder, family.auto_class, processing.format.chat.template)
    inputs = [stock.inputs(conversations[row["row"] - 1], row) for row in rows]
    expected = torch.stack(list(map(stock.loss, inputs, rows)))
    expected.sum().backward()
    found, wanted = _gradient(model.network), _gradient(stock.network)
    return Gaps(
        family.route,
        len(rows),
        loss=float(((losses - expected) / expected).abs().max().detach()),
        gradient=float((found - wanted).norm() / wanted.norm()),
        answers=max(map(stock.shortfall, inputs, rows, answers)),
    )


class _Stock:
    def __init__(self, folder: Path, auto_class: Any, template: str) -> None:
        self.processor, self.template = AutoProcessor.from_pretrained(folder), template
        self.network = auto_class.from_pretrained(folder, dtype=torch.float32).eval()
        if getattr(self.network.config.get_text_config(), "attn_logit_softcapping", None):
            self.network.set_attn_implementation("eager")  # the default leaves the cap out

    def inputs(self, messages: list[dict[str, Any]], row: Example) -> dict[str, Any]:
        options = {"chat_template": self.template, "return_dict": True, "return_tensors": "pt"}
        found = in_float32(self.processor.apply_chat_template(messages, tokenize=True, **options))
        if found["input_ids"][0, : row["tokens"]].tolist() != row["input_ids"]:
            raise AssertionError(f"the tokens of row {row['row']} are not the stock processor's")
        return found

    def loss(self, inputs: dict[str, Any], row: Example) -> Tensor:
        [ids], places = inputs["input_ids"], torch.tensor(row["target"]).nonzero()[:, 0]
        [logits] = self.network(**inputs, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[places - 1], ids[places], reduction="sum")

    @torch.no_grad()
    def shortfall(self, inputs: dict[str, Any], row: Example, answer: list[int]) -> float:
        if not answer:
            return 0
        ids, start, tokens = inputs["input_ids"].clone(), row["prompt_length"], torch.tensor(answer)
        ids[0, start : start + len(answer)] = tokens
        [logits] = self.network(**inputs | {"input_ids": ids}, use_cache=False).logits
        logits = logits[start - 1 :][: len(answer)]
        return float(
            (logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]).max() / logits.std()
        )


def _write_rows(folder: Path) -> list[list[dict[str, Any]]]:
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(_SIZES):
        squares = np.random.default_rng(number).integers(0, 256, (6, 6, 3), dtype=np.uint8)
        PIL.Image.fromarray(squares).resize(size).save(folder / f"{number}.png")

    def part(own: str | int) -> dict[str, str]:
        is_text = isinstance(own, str)
        return (
            {"type": "text", "text": str(own)}
            if is_text
            else {"type": "image", "image": f"{folder}/{own}.png"}
        )

    conversations = [
        [
            {"role": ("user", "assistant")[n % 2], "content": list(map(part, parts))}
            for n, parts in enumerate(turns)
        ]
        for turns in _CONVERSATIONS
    ]
    lines = (json.dumps({"messages": messages}) + "\n" for messages in conversations)
    (folder / "rows.jsonl").write_text("".join(lines))
    return conversations


def _gradient(network: Any) -> Tensor:
    weights = (weight for _, weight in sorted(network.named_parameters(), key=lambda x: x[0]))
    return torch.cat(
        [(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in weights]
    )
