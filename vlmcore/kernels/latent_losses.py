"""Monet's two losses, each taken a row at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vlmcore.kernels.logprobs import segment_sums

_AXES = {"positions": 1, "hidden": 2}


def weighted_cross_entropy(log_probs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """-sum(weight * log p) / sum(weight): [targets], [targets], [rows] -> [rows]. 0 for none."""
    totals = segment_sums(weights, counts)
    return -segment_sums(weights * log_probs, counts) / totals.where(totals > 0, 1)


def alignment(student: Tensor, teacher: Tensor, counts: Sequence[int], axis: str) -> Tensor:
    """The mean of 1 - cos(student, teacher), with the cosine over `hidden` or `positions`.

    Two of [layers, positions, hidden] -> [rows, layers], in float32. A row with no positions is 0.
    """
    rows = []
    for own, wanted in zip(
        student.split(list(counts), 1), teacher.split(list(counts), 1), strict=True
    ):
        if own.shape[1]:
            cosines = functional.cosine_similarity(own.float(), wanted.float(), _AXES[axis])
            rows.append(1 - cosines.mean(1))
        else:
            rows.append(own.float().sum((1, 2)))
    return torch.stack(rows)


def pooled(states: Tensor, bins: int) -> Tensor:
    """Means of even runs of positions: [layers, positions, hidden] -> [layers, bins, hidden].

    Runs overlap where `bins` does not divide the positions, so no bin is ever empty.
    """
    return functional.adaptive_avg_pool1d(states.float().mT, bins).mT.to(states.dtype)
