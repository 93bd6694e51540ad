"""Drawing tokens from given random numbers, so that a row's sample does not depend on its batch."""

import torch
from torch import Tensor

_SPARE_BITS = 2**26  # a number's first bits choose the token, and its last make a second number


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_p: float = 1.0) -> Tensor:
    """logits [rows, vocabulary], uniform [rows] in float64 -> tokens [rows].

    The nucleus of `top_p` holds each token whose likelier ones have less than that together. A
    token outside it is drawn again from within, which spares a CPU from sorting most rows.
    """
    chances = (logits.double() / temperature).softmax(-1)
    tokens = _inverted(chances, uniform)
    if top_p == 1:
        return tokens
    likelier = chances.where(chances > chances.gather(1, tokens[:, None]), 0).sum(-1)
    is_outside, again = likelier >= top_p, (uniform * _SPARE_BITS).frac()
    if not picks_rows(logits.device):
        return _inverted(_nucleus(chances, top_p), again).where(is_outside, tokens)
    tokens[is_outside] = _inverted(_nucleus(chances[is_outside], top_p), again[is_outside])
    return tokens


def picks_rows(device: torch.device) -> bool:
    """Whether the host can read a result without making the device wait."""
    return device.type == "cpu"


def tempered_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """[tokens, 1], in float32."""
    return (logits.float() / temperature).log_softmax(-1).gather(1, tokens[:, None])


def log_probs_and_entropy(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """[tokens, 2]: what `tempered_log_probs` gives, and the entropy of that distribution."""
    log_probs = (logits.float() / temperature).log_softmax(-1)
    entropy = torch.special.entr(log_probs.exp()).sum(-1, keepdim=True)
    return torch.cat([log_probs.gather(1, tokens[:, None]), entropy], 1)


def _inverted(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    found = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=weights.shape[1] - 1)  # logits that are not finite find none


def _nucleus(chances: Tensor, top_p: float) -> Tensor:
    ranked = chances.sort(descending=True).values
    last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return chances.where(chances >= ranked.gather(1, last), 0)
