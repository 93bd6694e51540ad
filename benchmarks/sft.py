"""`sft` at Qwen2.5-VL-3B's shape, with everything trained.

Plain is transformers' own loss on padded batches of 4, with all the logits and activation
checkpointing. Neither side is timed while it prepares pixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig

from benchmarks.harness import GradientsOnly, Work, random_network
from vlmcore.data.packing import pack_for_ranks
from vlmcore.models.processing import Pixels, VisionPack
from vlmcore.models.qwen import QwenVl, rotary_positions
from vlmcore.recipes.sft.scoring import SftPack, score

IMAGE_ID, PLAIN_BATCH = 1, 4
_PATCH_NUMBERS = 3 * 2 * 14 * 14


@dataclass(frozen=True)
class Row:
    ids: Tensor
    grid: tuple[int, int]  # in tokens
    answer_tokens: int


def sft(device: torch.device) -> Iterator[Work]:
    on_gpu = device.type == "cuda"
    network = random_network(AutoModelForImageTextToText, qwen_config(on_gpu), device)
    rows = _rows(16 if on_gpu else 4)
    targets = sum(row.answer_tokens for row in rows)
    batches = [_padded(rows[i : i + PLAIN_BATCH]) for i in range(0, len(rows), PLAIN_BATCH)]

    def plain() -> None:
        network.zero_grad()
        for batch in batches:
            inputs = {name: tensor.to(device) for name, tensor in batch.items()}
            network(**inputs, num_items_in_batch=targets, use_cache=False).loss.backward()

    network.train().activation_checkpointing_enable()
    yield Work(len(rows), plain)
    network.activation_checkpointing_disable()

    lengths = [len(row.ids) for row in rows]
    engine = GradientsOnly(QwenVl(network), device, max(lengths), dropout=True)
    [groups] = pack_for_ranks(lengths, int(engine.compute.pack_tokens), ranks=1)
    packs = [_packed([rows[index] for index in group]) for group in groups]

    def tuned() -> None:
        engine.begin_step(len(packs))
        for pack in packs:
            engine.backward(engine.run(score, pack)[0].sum() / targets)

    yield Work(len(rows), tuned)


def qwen_config(real: bool) -> Any:
    """On a CPU it is narrower and shallower, and the head keeps its share of the weights."""
    width, layers, vocabulary = (2048, 36, 151936) if real else (256, 2, 1056)
    tower_width, depth = (1280, 32) if real else (160, 2)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    text |= {"intermediate_size": width * 43 // 8, "num_attention_heads": width // 128}
    tower = {"hidden_size": tower_width, "depth": depth, "num_heads": tower_width // 80}
    tower |= {"intermediate_size": tower_width * 171 // 64, "out_hidden_size": width}
    return Qwen2_5_VLConfig(
        text_config={
            **text,
            "num_key_value_heads": 2,
            "rope_parameters": rope,
            "bos_token_id": 2,
            "eos_token_id": 2,
        },
        vision_config={**tower, "fullatt_block_indexes": [7, 15, 23, 31] if real else [1]},
        image_token_id=IMAGE_ID,
        tie_word_embeddings=True,
    )


def _rows(count: int) -> list[Row]:
    """Images of 150 to 1,200 tokens, questions of 50, and answers of 20 to 300, in mixed order."""
    generator, rows = np.random.default_rng(0), []
    for image_tokens in generator.permutation(np.linspace(150, 1200, count)):
        height = round((image_tokens * 3 / 4) ** 0.5)
        grid, answer = (height, round(image_tokens / height)), int(generator.integers(20, 301))
        text = generator.integers(3, 1000, 50 + answer)
        ids = np.concatenate([text[:15], [IMAGE_ID] * (grid[0] * grid[1]), text[15:]])
        rows.append(Row(torch.from_numpy(ids), grid, answer))
    return rows


def _pixels(rows: list[Row]) -> Pixels:
    grids = torch.tensor([[1, 2 * row.grid[0], 2 * row.grid[1]] for row in rows])
    patches = torch.randn(int(grids.prod(1).sum()), _PATCH_NUMBERS)
    return {"pixel_values": patches, "image_grid_thw": grids}


def _is_target(row: Row) -> Tensor:
    return torch.arange(len(row.ids)) >= len(row.ids) - row.answer_tokens


def _padded(rows: list[Row]) -> dict[str, Tensor]:
    ids = pad_sequence([row.ids for row in rows], batch_first=True)
    is_target = pad_sequence([_is_target(row) for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == IMAGE_ID).long(),
        "labels": ids.masked_fill(~is_target, -100),
        **_pixels(rows),
    }


def _packed(rows: list[Row]) -> SftPack:
    ids, lengths = torch.cat([row.ids for row in rows]), [len(row.ids) for row in rows]
    is_image = [(row.ids == IMAGE_ID).numpy() for row in rows]
    positions = torch.from_numpy(rotary_positions(is_image, [row.grid for row in rows]))
    return SftPack(
        VisionPack(ids, positions, lengths, (ids == IMAGE_ID).nonzero()[:, 0], _pixels(rows)),
        torch.cat([_is_target(row) for row in rows]).nonzero()[:, 0],
        torch.tensor([row.answer_tokens for row in rows]),
    )
