"""`chair_dpo` at LLaVA-1.5-7B's shape, with LoRA of rank 128 and two answers a row.

Plain is in the published style: batches in which each answer has its own copy of the image
and prompt, all the logits, activation checkpointing, and a live reference pass with the adapters
off. Tuned trains on the reference and the image features that its reference pass has stored.
`with_reference` times that pass too, and the tower in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText

from benchmarks import shapes
from benchmarks.features import with_stored_features
from benchmarks.harness import Case, GradientsOnly, Side, checkpointed, random_network, twin
from benchmarks.shapes import IMAGE_ID, LLAVA_IMAGE_SIDE
from vlmcore.data.packing import pack_for_ranks
from vlmcore.models.causal import CausalModel
from vlmcore.models.families.llava import Llava
from vlmcore.models.loading.overlays import inject_lora
from vlmcore.models.processing.packs import PackedRows, ReplyPack
from vlmcore.recipes.chair_dpo.config import ChairDpo
from vlmcore.recipes.chair_dpo.objective import loss_of
from vlmcore.steps.preference.objective import Labels

IMAGE_TOKENS, PROMPT_TOKENS, ANSWER_TOKENS, PLAIN_BATCH = 576, 636, 150, 4
METHOD = ChairDpo()
_ADAPTED = r".*language_model.*_proj"


@dataclass(frozen=True)
class PairRow:
    prompt: list[int]
    answers: list[list[int]]  # the chosen one first
    pixels: Tensor

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.answers))


def dpo(device: torch.device) -> Case:
    shape = shapes.LLAVA_7B.on(device, layers=4)
    network = random_network(AutoModelForImageTextToText, shapes.llava(shape), device)
    rank = 128 * shape.text.width // shapes.LLAVA_7B.text.width
    with device:
        inject_lora(network, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=_ADAPTED))
    rows, stock = _rows(16 if device.type == "cuda" else 4), checkpointed(network)
    batches = [_batch(rows[i : i + PLAIN_BATCH]) for i in range(0, len(rows), PLAIN_BATCH)]

    def plain(all_logits: bool = True, live_reference: bool = True) -> Side:
        summed = partial(_plain_log_probs, stock, all_logits=all_logits)
        stored = [
            _without_adapters(stock, summed, batch) for batch in batches if not live_reference
        ]

        def run() -> None:
            for index, batch in enumerate(batches):
                reference = stored[index] if stored else _without_adapters(stock, summed, batch)
                chosen, rejected = (summed(batch) - reference).T
                (-logsigmoid(METHOD.beta * (chosen - rejected)).sum() / len(rows)).backward()

        return Side(len(rows), run)

    def tuned(stored_features: bool = True, with_reference: bool = False, **compute: Any) -> Side:
        model, lengths = Llava(twin(network)), [row.tokens for row in rows]
        engine = GradientsOnly(model, device, max(lengths), True, **compute)
        [groups] = pack_for_ranks(lengths, int(engine.compute.pack_tokens), ranks=1)
        with_pixels = packs = [_packed([rows[index] for index in group]) for group in groups]
        if stored_features:
            own: list[Any] = [replies.pack for replies in packs]
            stored_packs = (with_stored_features(model, pack) for pack in own)
            packs = [replace(p, pack=x) for p, x in zip(packs, stored_packs, strict=True)]

        def reference_pass() -> list[Tensor]:
            found = [
                _without_adapters(model, partial(CausalModel.reply_log_probs, model), p)
                for p in with_pixels
            ]
            return [each[:, 1:].double().cpu() for each in found]

        def run(stored: list[Tensor]) -> None:
            engine.begin_step(len(packs))
            for pack, reference in zip(packs, stored, strict=True):
                score = torch.tensor([[0.0, 1.0]] * len(reference), dtype=torch.float64)
                labels = Labels(reference, score, pack.counts)
                terms = loss_of(METHOD).terms(engine.run(CausalModel.reply_log_probs, pack), labels)
                engine.backward(terms["loss"].sum().float() / len(rows))

        if with_reference:
            return Side(len(rows), lambda: run(reference_pass()))
        return Side(len(rows), partial(run, reference_pass()))

    gains = {
        "stored reference": lambda: plain(live_reference=False),
        "head": lambda: plain(all_logits=False, live_reference=False),
        "shared prompt": lambda: tuned(stored_features=False, activation_checkpointing=True),
        "stored features": lambda: tuned(activation_checkpointing=True),
        "checkpointing": tuned,
    }
    others = {"with_reference": lambda: tuned(with_reference=True)}
    return Case(network, plain(), batches[0]["input_ids"].numel(), tuned, gains, others)


def _rows(count: int) -> list[PairRow]:
    generator = np.random.default_rng(0)

    def text(length: int) -> list[int]:
        return generator.integers(3, shapes.WORDS, length).tolist()

    return [
        PairRow(
            [*text(5), *[IMAGE_ID] * IMAGE_TOKENS, *text(PROMPT_TOKENS - IMAGE_TOKENS - 5)],
            [text(ANSWER_TOKENS), text(ANSWER_TOKENS)],
            torch.randn(3, LLAVA_IMAGE_SIDE, LLAVA_IMAGE_SIDE),
        )
        for _ in range(count)
    ]


@torch.no_grad()
def _without_adapters(network: Any, function: Callable[[Any], Tensor], batch: Any) -> Tensor:
    adapters = [module for module in network.modules() if isinstance(module, LoraLayer)]
    for adapter in adapters:
        adapter.enable_adapters(False)
    found = function(batch)
    for adapter in adapters:
        adapter.enable_adapters(True)
    return found


def _batch(rows: list[PairRow]) -> dict[str, Tensor]:
    """The sequences are of one length, so it needs no padding."""
    pairs = [(row, answer) for row in rows for answer in row.answers]
    return {
        "input_ids": torch.tensor([row.prompt + answer for row, answer in pairs]),
        "pixel_values": torch.stack([row.pixels for row, _ in pairs]),
    }


def _plain_log_probs(network: Any, batch: dict[str, Tensor], all_logits: bool) -> Tensor:
    """[rows, answers]"""
    inputs = {name: tensor.to(network.device) for name, tensor in batch.items()}
    kept = 0 if all_logits else ANSWER_TOKENS + 1
    logits = network(**inputs, use_cache=False, logits_to_keep=kept).logits[:, :-1]
    following = inputs["input_ids"][:, -logits.shape[1] :, None]
    by_token = logits.float().log_softmax(-1).gather(2, following)[:, -ANSWER_TOKENS:, 0]
    return by_token.sum(1).view(-1, 2)


def _packed(rows: list[PairRow]) -> ReplyPack:
    ids = torch.tensor([token for row in rows for token in row.prompt])
    lengths = [len(row.prompt) for row in rows]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    pixels = {"pixel_values": torch.stack([row.pixels for row in rows])}
    prompts = PackedRows(ids, positions, lengths, (ids == IMAGE_ID).nonzero()[:, 0], pixels)
    return ReplyPack.behind(prompts, [[[], *row.answers] for row in rows])
