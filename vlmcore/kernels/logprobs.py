"""Log-probabilities of target tokens, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK_LOGITS = 2**28  # 1 GiB in float32


@dataclass(frozen=True)
class Finish:
    """What a model does to its output layer's result z: cap * tanh(scale * z / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return (scaled / self.cap).tanh() * self.cap if self.cap else scaled

    def slope(self, logits: Tensor) -> Tensor | float:
        """d logits / d z, from the logits."""
        return self.scale * (1 - (logits.float() / self.cap).square()) if self.cap else self.scale


PLAIN = Finish()


def target_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk_logits: int = CHUNK_LOGITS,
    finish: Finish = PLAIN,
    evenly: bool = False,
) -> tuple[Tensor, Tensor]:
    """log_softmax(finish(hidden @ weight.T + bias))[targets] in float32, and if it is the largest.

    hidden [targets, width], weight [vocabulary, width], targets [targets] -> two of [targets].
    Logits exist for one chunk of targets at a time. The gradient is taken from them at once, and
    the backward pass only scales it. A trained head's is a sum over targets, so that needs a loss
    that weighs them `evenly`. Under any other, the backward pass makes the logits again.
    """
    chunk = max(1, chunk_logits // weight.shape[0])
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    at_once = torch.is_grad_enabled() and (hidden.requires_grad if is_frozen else evenly)
    return _TargetLogProbs.apply(hidden, weight, bias, targets, chunk, finish, at_once)


class HeadGradient:
    """The gradients of a head's input, weight and bias, which are gathered chunk by chunk."""

    def __init__(self, ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.of_hidden = torch.empty_like(hidden)
        self.of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        has_bias = bias is not None and ctx.needs_input_grad[2]
        self.of_bias = weight.new_zeros(len(weight)) if has_bias else None

    def add(self, rows: slice, slope: Tensor, hidden: Tensor, weight: Tensor) -> None:
        """`slope` [rows, vocabulary] is the gradient of the output layer's result."""
        self.of_hidden[rows] = slope @ weight
        if self.of_weight is not None:
            self.of_weight.addmm_(slope.T, hidden[rows])
        if self.of_bias is not None:
            self.of_bias += slope.sum(0)

    def scaled(self, factors: Tensor) -> tuple[Tensor | None, ...]:
        """By `factors` [targets], which are all equal if the head trains.

        The weight's is scaled in place, since a copy would be as large as the head.
        """
        of_head = (
            x if x is None else x.mul_(factors[:1].sum()) for x in (self.of_weight, self.of_bias)
        )
        return (self.of_hidden * factors[:, None]).to(self.of_hidden.dtype), *of_head


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunk: int,
        finish: Finish,
        at_once: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.chunks, ctx.finish, ctx.at_once = chunks_of(len(hidden), chunk), finish, at_once
        if at_once:
            ctx.gradient = HeadGradient(ctx, hidden, weight, bias)
        else:
            ctx.save_for_backward(hidden, weight, bias, targets)
        found, is_top = [], []
        for rows in ctx.chunks:
            logits = finish(functional.linear(hidden[rows], weight, bias))
            is_top.append(logits.argmax(-1) == targets[rows])
            log_probs = logits.log_softmax(-1, torch.float32)
            found.append(log_probs.gather(1, targets[rows, None])[:, 0])
            if at_once:
                slope = _slope(log_probs.exp_(), logits, targets[rows], finish).neg_()
                ctx.gradient.add(rows, slope.to(hidden.dtype), hidden, weight)
                del slope
            del logits, log_probs
        return torch.cat(found), torch.cat(is_top)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.at_once:
            return *taken(ctx).scaled(grad), None, None, None, None
        hidden, weight, bias, targets = ctx.saved_tensors
        gradient = HeadGradient(ctx, hidden, weight, bias)
        for rows in ctx.chunks:
            logits = ctx.finish(functional.linear(hidden[rows], weight, bias))
            slope = _slope(logits.softmax(-1, torch.float32), logits, targets[rows], ctx.finish)
            del logits
            gradient.add(rows, slope.mul_(-grad[rows, None]).to(hidden.dtype), hidden, weight)
        return gradient.of_hidden, gradient.of_weight, gradient.of_bias, None, None, None, None


def _slope(probabilities: Tensor, logits: Tensor, targets: Tensor, finish: Finish) -> Tensor:
    """-d log p(target) / d z, in place of `probabilities`: softmax - one_hot, through `finish`."""
    slope = probabilities.scatter_add_(
        1, targets[:, None], probabilities.new_full((len(targets), 1), -1)
    )
    return slope if finish == PLAIN else slope.mul_(finish.slope(logits))


def chunks_of(count: int, size: int) -> list[slice]:
    """At least one, since a pack without targets must call the same kernels."""
    return [slice(start, start + size) for start in range(0, max(1, count), size)]


def taken(ctx: Any) -> HeadGradient:
    """A trained head's serves one backward pass, which changes it."""
    gradient: HeadGradient = ctx.gradient
    if gradient.of_weight is not None or gradient.of_bias is not None:
        del ctx.gradient
    return gradient


def segment_sums(values: Tensor, counts: Tensor) -> Tensor:
    """Sums of consecutive runs: values [sum(counts)], counts [runs] -> [runs].

    Unlike `index_add` it has no atomics, so a GPU gives the same bits each time.
    """
    return torch.segment_reduce(values, "sum", lengths=counts, unsafe=True)
