"""The general adapter against a staged one, on LLaVA-1.5 with its tower frozen."""

from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from benchmarks import shapes
from benchmarks.harness import random_network, twin
from benchmarks.shapes import IMAGE_ID, LLAVA_IMAGE_SIDE
from benchmarks.timing import Stopwatch
from vlmcore.hardware import local_device
from vlmcore.models.families.llava import Llava
from vlmcore.models.processing.packs import Batch, PackedRows, PaddedRows
from vlmcore.models.route import Route
from vlmcore.models.stock import StockVisionModel
from vlmcore.steps.imitation.objective import SftPack, score

_IMAGE_TOKENS = (LLAVA_IMAGE_SIDE // 14) ** 2
_ANSWERS = (40, 150, 300, 700)
_ROUNDS = 5


def general(_folder: Path) -> dict[str, Any]:
    device = local_device()
    config = shapes.llava(shapes.LLAVA_7B.on(device, layers=4))
    network = random_network(AutoModelForImageTextToText, config, device)
    staged, stock = _packs()
    sides: dict[str, tuple[Any, SftPack]] = {"staged": (Llava(twin(network)), staged)}
    for rows in ("packed", "padded"):
        sides[rows] = StockVisionModel.taking(Route(general=True, rows=rows))(twin(network)), stock
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(_ROUNDS + 1):
        for name, (model, pack) in sides.items():
            model.to(device).requires_grad_(False).language_model.requires_grad_()
            with Stopwatch() as watch:
                score(model, pack)[0].sum().backward()
                model.language_model.norm.weight.grad.sum().item()  # waits for a GPU
            seconds[name].append(watch.seconds["cpu" if device.type == "cpu" else "wall"])
    rates = {name: len(_ANSWERS) / median(own[1:]) for name, own in seconds.items()}
    return {"rows_per_second": rates, "over_staged": {x: rates[x] / rates["staged"] for x in rates}}


def _packs() -> tuple[SftPack, SftPack]:
    texts = (np.random.default_rng(0).integers(3, shapes.WORDS, 30 + n) for n in _ANSWERS)
    rows = [torch.tensor([*text[:5], *[IMAGE_ID] * _IMAGE_TOKENS, *text[5:]]) for text in texts]
    ids, lengths, padded = torch.cat(rows), [*map(len, rows)], pad_sequence(rows, batch_first=True)
    pixels = {"pixel_values": torch.randn(len(rows), 3, LLAVA_IMAGE_SIDE, LLAVA_IMAGE_SIDE)}
    positions = torch.cat([torch.arange(length) for length in lengths])
    targets = (positions >= 30 + _IMAGE_TOKENS).nonzero()[:, 0], torch.tensor(_ANSWERS)
    staged = PackedRows(ids, positions[None], lengths, (ids == IMAGE_ID).nonzero()[:, 0], pixels)
    inputs = {"input_ids": padded, "attention_mask": (padded != 0).long(), **pixels}
    stock = PaddedRows(ids, lengths, [Batch("image", list(range(len(rows))), inputs)])
    return SftPack(staged, *targets), SftPack(stock, *targets)
