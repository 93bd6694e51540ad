"""The KTO loss on ELBO margins (arXiv 2510.23658), and what is reported about it."""

import torch
from torch import Tensor


def kto_loss(
    margin: Tensor,
    desirable: Tensor,
    beta: float,
    lambda_desirable: float = 1.0,
    lambda_undesirable: float = 1.0,
    baseline: str = "global_mean",
) -> tuple[Tensor, dict[str, float]]:
    """margin [rows], desirable [rows] of bool -> the mean loss and its metrics.

    s = beta * (margin - z0). A desirable row costs lambda * (1 - sigmoid(s)), and an
    undesirable one lambda * (1 - sigmoid(-s)). z0 carries no gradient.
    """
    z0 = margin.detach().mean() if baseline == "global_mean" else margin.new_zeros(())
    s = beta * (margin - z0)
    costs = torch.where(
        desirable, lambda_desirable * (-s).sigmoid(), lambda_undesirable * s.sigmoid()
    )
    loss = costs.mean()
    means = {
        "loss": loss,
        "margin_abs": margin.abs(),
        "margin_desirable": margin[desirable],
        "margin_undesirable": margin[~desirable],
        "z0": z0,
        "beta_margin_abs": (beta * margin).abs(),
        "s_abs": s.abs(),
        "s_above_6": (s.abs() > 6).double(),
        "s_above_8": (s.abs() > 8).double(),
    }
    return loss, {name: x.mean().item() for name, x in means.items() if x.numel()}


def auc(score: Tensor, positive: Tensor) -> float | None:
    """The chance that a positive row outscores a negative one. Ties count half."""
    negatives, positives = score[~positive].sort().values, score[positive]
    if not len(negatives) or not len(positives):
        return None
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return (below + not_above).sum().item() / (2 * len(negatives) * len(positives))
