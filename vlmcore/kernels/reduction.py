"""Any function of each target's logits, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from vlmcore.kernels.logprobs import CHUNK_LOGITS, PLAIN, Finish


@dataclass(frozen=True)
class Reduction:
    """`function(logits [n, vocabulary], *columns) -> [n, figures]`, in float32.

    Each column has an entry for each target. It is indexed and moved as a tensor of them would be.
    """

    function: Callable[..., Tensor]
    columns: tuple[Tensor, ...] = ()
    of_states: bool = False  # it gets the head's input in their place, which only a chunked one has

    def __call__(self, logits: Tensor) -> Tensor:
        return self.function(logits, *self.columns)

    def __getitem__(self, targets: Tensor | slice) -> Self:
        return replace(self, columns=tuple(column[targets] for column in self.columns))

    def to(self, device: torch.device) -> Self:
        return replace(self, columns=tuple(x.to(device, non_blocking=True) for x in self.columns))


def reduce_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reduction: Reduction,
    chunk_logits: int = CHUNK_LOGITS // 4,  # autograd keeps several copies of a chunk
    finish: Finish = PLAIN,
) -> Tensor:
    """reduction(finish(hidden @ weight.T + bias)). The backward pass makes each chunk again."""
    chunk = max(1, chunk_logits // weight.shape[0])
    chunks = [slice(start, start + chunk) for start in range(0, max(1, len(hidden)), chunk)]
    return _InChunks.apply(hidden, weight, bias, reduction, chunks, finish)


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reduction: Reduction,
        chunks: list[slice],
        finish: Finish,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.others = reduction, chunks, finish
        raw = (functional.linear(hidden[rows], weight, bias) for rows in chunks)
        return torch.cat([reduction[rows](finish(x)) for rows, x in zip(chunks, raw, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), (reduction, chunks, finish) = ctx.saved_tensors, ctx.others
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in chunks:
            raw = functional.linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                [slope] = torch.autograd.grad(reduction[rows](finish(raw)), raw, grad[rows])
            grad_hidden[rows] = slope @ weight
            if grad_weight is not None:
                grad_weight.addmm_(slope.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += slope.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None
