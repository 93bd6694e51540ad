"""Any function of each target's logits, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from vlmcore.kernels.logprobs import CHUNK_LOGITS, PLAIN, Finish, HeadGradient, chunks_of, taken


@dataclass(frozen=True)
class Reduction:
    """`function(logits [n, vocabulary], *columns) -> [n, figures]`, in float32.

    Each column has an entry for each target. It is indexed and moved as a tensor of them would be.
    """

    function: Callable[..., Tensor]
    columns: tuple[Tensor, ...] = ()
    of_states: bool = False  # it gets the head's input in their place, which only a chunked one has
    mix: tuple[float, ...] = ()  # if the loss is a multiple of all figures' sums, weighted so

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
    """reduction(finish(hidden @ weight.T + bias)).

    With a `mix`, the gradient is taken from each chunk at once. Else the backward pass makes each
    again.
    """
    chunks = chunks_of(len(hidden), max(1, chunk_logits // weight.shape[0]))
    at_once = torch.is_grad_enabled() and any(reduction.mix)
    return _InChunks.apply(hidden, weight, bias, reduction, chunks, finish, at_once)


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
        at_once: bool,
    ) -> Tensor:
        ctx.others, ctx.at_once = (reduction, chunks, finish), at_once
        if at_once:
            mix = torch.tensor(reduction.mix).to(hidden.device, non_blocking=True)
            figures, ctx.gradient = _through(ctx, hidden, weight, bias, mix.expand(len(hidden), -1))
            return figures
        ctx.save_for_backward(hidden, weight, bias)
        raw = (functional.linear(hidden[rows], weight, bias) for rows in chunks)
        return torch.cat([reduction[rows](finish(x)) for rows, x in zip(chunks, raw, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.at_once:
            share, figure = max((share, n) for n, share in enumerate(ctx.others[0].mix) if share)
            return *taken(ctx).scaled(grad[:, figure] / share), None, None, None, None
        hidden, weight, bias = ctx.saved_tensors
        _, gradient = _through(ctx, hidden, weight, bias, grad)
        return gradient.of_hidden, gradient.of_weight, gradient.of_bias, None, None, None, None


def _through(
    ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor
) -> tuple[Tensor, HeadGradient]:
    """The figures, and the head's gradient where theirs is `grad`."""
    (reduction, chunks, finish), gradient = ctx.others, HeadGradient(ctx, hidden, weight, bias)
    figures = []
    for rows in chunks:
        raw = functional.linear(hidden[rows], weight, bias).requires_grad_()
        with torch.enable_grad():
            own = reduction[rows](finish(raw))
            [slope] = torch.autograd.grad(own, raw, grad[rows])
        gradient.add(rows, slope, hidden, weight)
        figures.append(own.detach())
    return torch.cat(figures), gradient
