"""`chair_dpo` at LLaVA-1.5-7B's shape, with LoRA of rank 128 and two answers a row.

Plain is in the published style: padded batches in which each answer has its own copy of the image
and prompt, all the logits, activation checkpointing, and a live reference pass with the adapters
off. Tuned reads a stored reference, and is timed with the pass that stores it, as in a first
epoch. Neither side is timed while it prepares pixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, LlavaConfig

from benchmarks.harness import GradientsOnly, Work, random_network
from vlmcore.config.chair_dpo import ChairDpo
from vlmcore.data.packing import pack_for_ranks
from vlmcore.models.llava import Llava
from vlmcore.models.overlays import inject_lora
from vlmcore.models.processing import VisionPack
from vlmcore.recipes.chair_dpo.objective import Labels, loss_terms
from vlmcore.recipes.chair_dpo.replies import ReplyPack, log_probs

IMAGE_ID, IMAGE_TOKENS, IMAGE_SIDE, PLAIN_BATCH = 1, 576, 336, 4
METHOD = ChairDpo()
_ADAPTED = r".*language_model.*_proj"


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    answers: list[list[int]]  # the chosen one first
    pixels: Tensor

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.answers))


def dpo(device: torch.device) -> Iterator[Work]:
    on_gpu = device.type == "cuda"
    network = random_network(AutoModelForImageTextToText, _config(on_gpu), device)
    rank = 128 if on_gpu else 8
    with device:
        inject_lora(network, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=_ADAPTED))
    rows = _rows(16 if on_gpu else 4)
    batches = [_padded(rows[i : i + PLAIN_BATCH]) for i in range(0, len(rows), PLAIN_BATCH)]

    def plain() -> None:
        network.zero_grad()
        for batch in batches:
            inputs = {name: tensor.to(device) for name, tensor in batch.items()}
            (_plain_losses(network, inputs).sum() / len(rows)).backward()

    network.train().activation_checkpointing_enable()
    network.disable_input_require_grads()  # it would send gradients through the frozen tower
    yield Work(len(rows), plain)
    network.activation_checkpointing_disable()

    lengths = [row.tokens for row in rows]
    engine = GradientsOnly(Llava(network), device, max(lengths), dropout=True)
    [groups] = pack_for_ranks(lengths, int(engine.compute.pack_tokens), ranks=1)
    packs = [_packed([rows[index] for index in group]) for group in groups]

    def tuned() -> None:
        _use_adapters(network, False)
        with torch.no_grad():
            stored = [engine.run(log_probs, pack)[:, 1:].double().cpu() for pack in packs]
        _use_adapters(network, True)
        engine.begin_step(len(packs))
        for pack, reference in zip(packs, stored, strict=True):
            score = torch.tensor([[0.0, 1.0]] * len(reference), dtype=torch.float64)
            labels = Labels(reference, score, pack.counts[:, 0])
            terms = loss_terms(METHOD, engine.run(log_probs, pack), labels)
            engine.backward(terms["loss"].sum().float() / len(rows))

    yield Work(len(rows), tuned)


def _config(real: bool) -> Any:
    """On a CPU it is narrower and shallower, and each part keeps about its share of the work."""
    width, layers, vocabulary = (4096, 32, 32064) if real else (256, 4, 256)
    tower_width, depth = (1024, 24) if real else (64, 3)
    text = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    text |= {"intermediate_size": width * 43 // 16, "num_attention_heads": width // 128}
    tower = {"hidden_size": tower_width, "num_hidden_layers": depth, "image_size": IMAGE_SIDE}
    tower |= {"intermediate_size": 4 * tower_width, "num_attention_heads": tower_width // 64}
    return LlavaConfig(
        text_config={"model_type": "llama", **text},
        vision_config={"model_type": "clip_vision_model", "patch_size": 14, **tower},
        image_token_id=IMAGE_ID,
    )


def _rows(count: int) -> list[Row]:
    """One image, questions of 20 to 120 tokens, and answers of 40 to 200."""
    generator = np.random.default_rng(0)

    def text(least: int, most: int) -> list[int]:
        return generator.integers(3, 256, generator.integers(least, most + 1)).tolist()

    return [
        Row(
            [*text(5, 5), *[IMAGE_ID] * IMAGE_TOKENS, *text(20, 120)],
            [text(40, 200), text(40, 200)],
            torch.randn(3, IMAGE_SIDE, IMAGE_SIDE),
        )
        for _ in range(count)
    ]


def _use_adapters(network: Any, enabled: bool) -> None:
    for module in network.modules():
        if isinstance(module, LoraLayer):
            module.enable_adapters(enabled)


def _padded(rows: list[Row]) -> dict[str, Tensor]:
    pairs = [(row, answer) for row in rows for answer in row.answers]
    ids = pad_sequence([torch.tensor(row.prompt + answer) for row, answer in pairs], True)
    starts = torch.tensor([len(row.prompt) for row, _ in pairs])
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "pixel_values": torch.stack([row.pixels for row, _ in pairs]),
        "is_answer": (ids != 0) & (torch.arange(ids.shape[1]) >= starts[:, None]),
    }


def _plain_losses(network: Any, batch: dict[str, Tensor]) -> Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name != "is_answer"}

    def summed() -> Tensor:
        logits = network(**inputs, use_cache=False).logits[:, :-1]
        by_token = logits.float().log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
        return (by_token * batch["is_answer"][:, 1:]).sum(1).view(-1, 2)

    _use_adapters(network, False)
    with torch.no_grad():
        reference = summed()
    _use_adapters(network, True)
    chosen, rejected = (summed() - reference).T
    return -logsigmoid(METHOD.beta * (chosen - rejected))


def _packed(rows: list[Row]) -> ReplyPack:
    ids = torch.tensor([token for row in rows for token in row.prompt])
    lengths = [len(row.prompt) for row in rows]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    pixels = {"pixel_values": torch.stack([row.pixels for row in rows])}
    prompts = VisionPack(ids, positions, lengths, (ids == IMAGE_ID).nonzero()[:, 0], pixels)
    return ReplyPack.behind(prompts, [[[], *row.answers] for row in rows])
