"""`bref` and `kto` at LLaDA-8B's shape, with 8 draws.

Plain is the published method: each row padded to 4,096 tokens, a pass for each draw, all the
logits, and in training activation checkpointing.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import GradientsOnly, Work, random_network
from vlmcore.config.compute import Compute
from vlmcore.config.elbo_kto import ElboKto
from vlmcore.data.examples import Example, Examples
from vlmcore.kernels.kto import kto_loss
from vlmcore.kernels.masks import mask_positions
from vlmcore.models.llada import Llada
from vlmcore.recipes.elbo_kto.estimates import Estimates
from vlmcore.recipes.elbo_kto.objective import KtoObjective
from vlmcore.train.memory import precompute_pack_tokens
from vlmcore.train.steps import StepBuilder

DRAWS, PAD_TO, MASK_ID = 8, 4096, 0
# Mean prompt and completion tokens in each eighth of kto-mix-14k's test split, by length.
LENGTHS = [
    (50, 47),
    (85, 103),
    (109, 175),
    (159, 283),
    (196, 418),
    (374, 475),
    (679, 469),
    (1474, 537),
]


def bref(device: torch.device) -> Iterator[Work]:
    network, rows = _network(device), _rows()
    # Padding makes every row cost the same, so a few of them give the plain rate.
    few = rows[:2] if device.type == "cuda" else rows[:1]
    yield Work(len(few), torch.no_grad()(lambda: [_plain_bound(network, r).item() for r in few]))

    model, kernel = Llada(network).to(device), Estimates(DRAWS, MASK_ID)
    pack_tokens = precompute_pack_tokens(Compute(), device.type == "cuda")
    yield Work(len(rows), torch.no_grad()(lambda: kernel.compute(model, rows, pack_tokens)))


def kto(device: torch.device) -> Iterator[Work]:
    network, rows = _network(device), _rows()

    def plain() -> None:
        network.zero_grad()
        margin = _plain_bound(network, rows[0])[None] - rows[0]["given_b_ref"]
        kto_loss(margin, torch.tensor([True], device=device), 0.1)[0].backward()

    network.train().activation_checkpointing_enable()
    yield Work(1, plain)
    network.activation_checkpointing_disable()

    engine = GradientsOnly(Llada(network), device, max(map(sum, LENGTHS)), dropout=False)
    objective = KtoObjective(ElboKto(), MASK_ID, reference={})
    builder = StepBuilder(objective, int(engine.compute.pack_tokens), False, 0, 1, 0)
    step = builder.build(1, Examples.of(pa.Table.from_pylist(rows)))

    def tuned() -> None:
        engine.begin_step(len(step.packs))
        objective.train(engine, step)

    yield Work(len(rows), tuned)


def _network(device: torch.device) -> Any:
    """On a CPU it is narrower and shallower, and the head keeps its share of the weights."""
    width, layers, vocabulary = (4096, 32, 126464) if device.type == "cuda" else (384, 1, 370)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        max_position_embeddings=PAD_TO,
        use_cache=False,
    )
    return random_network(AutoModelForCausalLM, config, device).eval()


def _rows() -> list[Example]:
    generator, rows = np.random.default_rng(0), []
    for base, (start, length) in enumerate(LENGTHS):
        masks = [start + mask_positions(base, draw + 1, length) for draw in range(DRAWS)]
        rows.append(
            {
                "input_ids": generator.integers(1, 300, start + length + 1).tolist(),
                **{"tokens": start + length + 1, "start": start, "completion_length": length},
                **{"base": base, "prng": "splitmix", "desirable": base % 2 == 0},
                **{"given_b_ref": -6.0 * length, "given_sums": [int(mask.sum()) for mask in masks]},
            }
        )
    return rows


def _plain_bound(network: Any, row: Example) -> Tensor:
    padding = row["input_ids"][-1:] * (PAD_TO - row["tokens"])
    ids, length = (
        torch.tensor(row["input_ids"] + padding, device=network.device),
        row["completion_length"],
    )
    bounds = []
    for draw in range(DRAWS):
        masked = torch.from_numpy(row["start"] + mask_positions(row["base"], draw + 1, length)).to(
            ids
        )
        logits = network(ids.index_fill(0, masked, MASK_ID)[None], is_causal=False).logits[0]
        bounds.append(length * logits.float().log_softmax(-1)[masked, ids[masked]].mean())
    return torch.stack(bounds).mean()
