"""GRPO's advantages and loss (Shao et al., arXiv 2402.03300), and VLPO's latent log-probability."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LARGEST_LOG_RATIO = 10.0
_LARGEST_KL = 10.0


def advantages(rewards: Tensor) -> Tensor:
    """[..., group]: (reward - the group's mean) / (its standard deviation + 1e-6)."""
    # From the first reward, so that equal ones give exactly 0.
    spread = rewards - rewards[..., :1]
    return (spread - spread.mean(-1, keepdim=True)) / (spread.std(-1, keepdim=True) + 1e-6)


@dataclass(frozen=True)
class TokenLoss:
    """The clipped policy loss of each token, with its KL penalty."""

    clip_low: float
    clip_high: float
    clip_dual: float
    kl_weight: float

    def terms(
        self, policy: Tensor, sampled: Tensor, reference: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        """All are [tokens], and the first three are log-probabilities.

        With r = exp(policy - sampled) and u = reference - policy, a token costs
        max(-A r, -A clip(r)), at most -A clip_dual where A < 0, plus kl_weight (e^u - u - 1).
        """
        ratio = _bounded(policy - sampled).exp()
        plain = -advantage * ratio
        loss = torch.maximum(plain, -advantage * ratio.clamp(1 - self.clip_low, 1 + self.clip_high))
        loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * self.clip_dual), loss)
        gap = _bounded(reference - policy)
        kl = (gap.expm1() - gap).clamp(max=_LARGEST_KL)
        return {
            "loss": loss + self.kl_weight * kl,
            "policy_loss": loss,
            "kl": kl,
            "clipped_share": (loss != plain).to(loss.dtype),
            "ratio_gap": (ratio - 1).abs(),
        }


def latent_log_probs(latents: Tensor, means: Tensor, sigma: float) -> Tensor:
    """[latents, width] twice -> [latents]: -|z - mu|^2 / (2 sigma^2), in float32."""
    return -(latents.float() - means.float()).square().sum(-1) / (2 * sigma**2)


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
