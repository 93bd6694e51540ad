"""`sft` at Qwen2.5-VL-3B's shape, with everything trained.

Plain is transformers' own loss on padded batches of 4, with all the logits and activation
checkpointing. Neither side is timed while it prepares pixels.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from benchmarks import shapes
from benchmarks.harness import Case, GradientsOnly, Side, checkpointed, random_network, twin
from benchmarks.shapes import IMAGE_ID
from vlmcore.data.packing import pack_for_ranks
from vlmcore.models.families.qwen import QwenVl, rotary_positions
from vlmcore.models.processing.packs import PackedRows, Pixels
from vlmcore.steps.imitation.objective import SftPack, score

PLAIN_BATCH = 4
_PATCH_NUMBERS = 3 * 2 * 14 * 14


@dataclass(frozen=True)
class SftRow:
    ids: Tensor
    image: int
    grid: tuple[int, int]  # in tokens
    patches: Tensor
    answer_tokens: int


def sft_questions(device: torch.device) -> Case:
    """Four rows to an image, which plain reads for each of them."""
    return sft(device, questions=4)


def sft(device: torch.device, questions: int = 1) -> Case:
    config = shapes.qwen2_5_vl(shapes.QWEN2_5_VL_3B.on(device, layers=4))
    network = random_network(AutoModelForImageTextToText, config, device)
    rows, stock = _rows(16 if device.type == "cuda" else 4, questions), checkpointed(network)
    targets, lengths = sum(row.answer_tokens for row in rows), [len(row.ids) for row in rows]
    batches = [_padded(rows[i : i + PLAIN_BATCH]) for i in range(0, len(rows), PLAIN_BATCH)]

    def plain(all_logits: bool) -> None:
        for batch in batches:
            inputs = {name: tensor.to(device) for name, tensor in batch.items()}
            if all_logits:
                stock(**inputs, num_items_in_batch=targets, use_cache=False).loss.backward()
            else:
                (_entropy_at_targets(stock, **inputs) / targets).backward()

    def tuned(**compute: Any) -> Side:
        engine = GradientsOnly(QwenVl(twin(network)), device, max(lengths), True, **compute)
        images = [str(row.image) for row in rows]
        [groups] = pack_for_ranks(lengths, int(engine.compute.pack_tokens), 1, groups=images)
        packs = [_packed([rows[index] for index in group]) for group in groups]

        def run() -> None:
            engine.begin_step(len(packs))
            for pack in packs:
                engine.backward(engine.run(partial(score, evenly=True), pack)[0].sum() / targets)

        return Side(len(rows), run)

    gains = {
        "head": lambda: Side(len(rows), partial(plain, all_logits=False)),
        "no padding": lambda: tuned(activation_checkpointing=True),
        "checkpointing": tuned,
    }
    side = Side(len(rows), partial(plain, all_logits=True))
    return Case(network, side, PLAIN_BATCH * max(lengths), tuned, gains)


def _entropy_at_targets(network: Any, labels: Tensor, **inputs: Tensor) -> Tensor:
    states = network.model(**inputs, use_cache=False).last_hidden_state[:, :-1]
    is_target = labels[:, 1:] >= 0
    logits = network.lm_head(states[is_target]).float()
    return cross_entropy(logits, labels[:, 1:][is_target], reduction="sum")


def _rows(count: int, questions: int) -> list[SftRow]:
    """Images of 150 to 1,200 tokens, questions of 50, and answers of 20 to 300, in mixed order."""
    generator, rows = np.random.default_rng(0), []
    sizes = generator.permutation(np.linspace(150, 1200, count))[: count // questions]
    for image, image_tokens in enumerate(sizes):
        height = round((image_tokens * 3 / 4) ** 0.5)
        grid = height, round(image_tokens / height)
        patches = torch.randn(4 * grid[0] * grid[1], _PATCH_NUMBERS)
        for _ in range(questions):
            answer = int(generator.integers(20, 301))
            text = generator.integers(3, shapes.WORDS, 50 + answer)
            ids = np.concatenate([range(3, 18), [IMAGE_ID] * (grid[0] * grid[1]), text[15:]])
            rows.append(SftRow(torch.from_numpy(ids), image, grid, patches, answer))
    return rows


def _pixels(rows: list[SftRow]) -> Pixels:
    grids = torch.tensor([[1, 2 * row.grid[0], 2 * row.grid[1]] for row in rows])
    return {"pixel_values": torch.cat([row.patches for row in rows]), "image_grid_thw": grids}


def _is_target(row: SftRow) -> Tensor:
    return torch.arange(len(row.ids)) >= len(row.ids) - row.answer_tokens


def _padded(rows: list[SftRow]) -> dict[str, Tensor]:
    ids = pad_sequence([row.ids for row in rows], batch_first=True)
    is_target = pad_sequence([_is_target(row) for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == IMAGE_ID).long(),
        "labels": ids.masked_fill(~is_target, -100),
        **_pixels(rows),
    }


def _packed(rows: list[SftRow]) -> SftPack:
    ids, lengths = torch.cat([row.ids for row in rows]), [len(row.ids) for row in rows]
    is_image = [(row.ids == IMAGE_ID).numpy() for row in rows]
    positions = torch.from_numpy(rotary_positions(is_image, [row.grid for row in rows]))
    distinct = {row.image: row for row in rows}
    tokens = [row.grid[0] * row.grid[1] for row in distinct.values()]
    features = dict(zip(distinct, torch.arange(sum(tokens)).split(tokens), strict=True))
    pack = PackedRows(
        *(
            ids,
            positions,
            lengths,
            (ids == IMAGE_ID).nonzero()[:, 0],
            _pixels([*distinct.values()]),
        ),
        repeats=torch.cat([features[row.image] for row in rows]),
        identities=np.concatenate([np.where(x.ids == IMAGE_ID, -1 - x.image, x.ids) for x in rows]),
    )
    return SftPack(
        pack,
        torch.cat([_is_target(row) for row in rows]).nonzero()[:, 0],
        torch.tensor([row.answer_tokens for row in rows]),
    )
