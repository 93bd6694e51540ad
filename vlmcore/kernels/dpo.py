"""The losses of DPO (arXiv 2305.18290), DPO-Positive (2402.13228) and IPO (2310.12036), for one
chosen answer among several (2508.20181)."""

import torch
from torch import Tensor


def preference_weights(score: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """score [rows, answers] -> the chosen answer as a one-hot, and gamma over the rejected.

    The first lowest score is chosen, and gamma = softmax(tau * (its score - score)).
    A row with fewer answers than the others has an infinite score in their place.
    """
    lowest, first = score.min(1, keepdim=True)
    chosen = torch.zeros_like(score).scatter_(1, first, 1)
    logits = (tau * (lowest - score)).masked_fill(chosen.bool() | score.isinf(), -torch.inf)
    return chosen, logits.softmax(1)


def dpo_terms(
    d: Tensor, score: Tensor, beta: float, tau: float, penalty: float = 0.0
) -> dict[str, Tensor]:
    """Each row's loss, and what is reported about it. All are [rows].

    d [rows, answers] is the policy's log-probability minus the reference's, and 0 for no answer.
    dpo_loss = -log sigmoid(beta * (d_chosen - sum(gamma * d_rejected) - penalty * fall)),
    where fall = max(0, -d_chosen) is how much less likely the chosen answer has become.
    """
    chosen, rejected = ((beta * d * weights).sum(1) for weights in preference_weights(score, tau))
    margin = chosen - rejected
    return {
        "dpo_loss": -torch.nn.functional.logsigmoid(margin - penalty * (-chosen).relu()),
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": margin,
        "reward_accuracy": (margin > 0).to(d.dtype),
        "margin_abs": d.abs().sum(1) / score.isfinite().sum(1),
    }


def ipo_loss(d: Tensor, score: Tensor, beta: float, tau: float) -> Tensor:
    """[rows]: (d_chosen - sum(gamma * d_rejected) - 1 / (2 beta))^2, with each d for one token."""
    chosen, rejected = ((d * weights).sum(1) for weights in preference_weights(score, tau))
    return (chosen - rejected - 1 / (2 * beta)).square()
