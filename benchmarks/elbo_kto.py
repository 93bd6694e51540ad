"""`bref` and `kto` at LLaDA-8B's shape, with 8 draws.

Plain is the published method: each row padded to 4,096 tokens, a pass for each draw, all the
logits, and in training activation checkpointing.
"""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from benchmarks import shapes
from benchmarks.harness import Case, GradientsOnly, Side, checkpointed, random_network, twin
from vlmcore.config.compute import Compute
from vlmcore.data.examples import Example, Examples
from vlmcore.kernels.kto import kto_loss
from vlmcore.kernels.masks import mask_count, mask_positions
from vlmcore.models.families.llada import Llada
from vlmcore.recipes.elbo_kto.config import ElboKto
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


def bref(device: torch.device) -> Case:
    network, rows = _network(device), _rows()

    def plain(all_logits: bool) -> Side:
        # Padding makes every row cost the same, so one of them gives the plain rate.
        return Side(1, torch.no_grad()(lambda: _plain_bound(network, rows[3], all_logits).item()))

    def tuned(**settings: Any) -> Side:
        model, compute = Llada(twin(network)).to(device), Compute(**settings)
        if compute.compile:
            model.compile_blocks()
        tokens = precompute_pack_tokens(compute, device.type == "cuda")
        run = partial(Estimates(DRAWS, MASK_ID).compute, model, rows, tokens)
        return Side(len(rows), torch.no_grad()(run), _flops(network, rows))

    gains = {"head": lambda: plain(all_logits=False), "no padding": tuned}
    return Case(network, plain(all_logits=True), PAD_TO, tuned, gains)


def kto(device: torch.device) -> Case:
    network, rows = _network(device), _rows()
    stock, row = checkpointed(network), rows[3]

    def plain(all_logits: bool) -> None:
        margin = _plain_bound(stock, row, all_logits)[None] - row["given_b_ref"]
        kto_loss(margin, torch.tensor([True], device=device), 0.1)[0].backward()

    def tuned(**compute: Any) -> Side:
        longest = max(row["tokens"] for row in rows)
        engine = GradientsOnly(Llada(twin(network)), device, longest, False, **compute)
        objective = KtoObjective(ElboKto(), MASK_ID, reference={})
        builder = StepBuilder(objective, int(engine.compute.pack_tokens), False, 0, 1, 0)
        step = builder.build(1, Examples.of(pa.Table.from_pylist(rows)))

        def run() -> None:
            engine.begin_step(len(step.packs))
            objective.train(engine, step)

        return Side(len(rows), run)

    gains = {
        "head": lambda: Side(1, partial(plain, all_logits=False)),
        "no padding": lambda: tuned(activation_checkpointing=True),
        "checkpointing": tuned,
    }
    return Case(network, Side(1, partial(plain, all_logits=True)), PAD_TO, tuned, gains)


def _network(device: torch.device) -> Any:
    config = shapes.llada(shapes.LLADA_8B.on(device, layers=1))
    return random_network(AutoModelForCausalLM, config, device).eval()


def _flops(network: Any, rows: list[Example]) -> float:
    """Of the layers' weights, attention, and the head at the masked positions."""
    config, total = network.config, 0
    weights = sum(weight.numel() for weight in network.model.layers.parameters())
    for row in rows:
        attention = 2 * row["tokens"] * config.hidden_size * config.num_hidden_layers
        draws = range(1, DRAWS + 1)
        masked = sum(mask_count(row["base"], draw, row["completion_length"]) for draw in draws)
        total += DRAWS * row["tokens"] * (weights + attention)
        total += masked * network.lm_head.weight.numel()
    return 2 * total


def _rows() -> list[Example]:
    generator, rows = np.random.default_rng(0), []
    for base, (start, length) in enumerate(LENGTHS):
        masks = [start + mask_positions(base, draw + 1, length) for draw in range(DRAWS)]
        rows.append(
            {
                "input_ids": generator.integers(1, shapes.WORDS, start + length + 1).tolist(),
                **{"tokens": start + length + 1, "start": start, "completion_length": length},
                **{"base": base, "prng": "splitmix", "desirable": base % 2 == 0},
                **{"given_b_ref": -6.0 * length, "given_sums": [int(mask.sum()) for mask in masks]},
            }
        )
    return rows


def _plain_bound(network: Any, row: Example, all_logits: bool) -> Tensor:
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
        inputs, kept = ids.index_fill(0, masked, MASK_ID)[None], 0 if all_logits else masked
        logits = network(inputs, is_causal=False, logits_to_keep=kept).logits[0]
        at_masks = logits[masked] if all_logits else logits
        bounds.append(-length * cross_entropy(at_masks.float(), ids[masked]))
    return torch.stack(bounds).mean()
