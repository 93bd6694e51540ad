"""The load-balancing loss of a mixture of experts (Switch Transformers, arXiv 2101.03961)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlmcore.kernels.logprobs import segment_sums


def balance_loss(router_logits: Sequence[Tensor], lengths: Tensor, top_k: int) -> Tensor:
    """experts * sum over experts of (share of tokens sent there * mean probability): [rows].

    router_logits is [tokens, experts] for each layer. The loss is taken a row at a time: over a
    batch it would depend on how the rows are packed.
    """
    probability = torch.stack(list(router_logits)).softmax(-1, torch.float32)
    chosen = torch.zeros_like(probability).scatter_(-1, probability.topk(top_k).indices, 1)
    share, mean = (
        segment_sums(x.mean(0), lengths) / lengths[:, None] for x in (chosen, probability)
    )
    return probability.shape[-1] * (share * mean).sum(-1)
