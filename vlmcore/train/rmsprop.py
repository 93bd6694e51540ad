"""AdamW with a first beta of 0, which then needs no first moment.

torch's RMSprop has no bias correction and no decoupled decay, so it would need other rates.
"""

from typing import Any

import torch


class RmsProp(torch.optim.Optimizer):
    """It keeps one number of state for each weight."""

    def __init__(self, groups: list[dict[str, Any]], beta: float) -> None:
        super().__init__(groups, {"beta": beta, "eps": 1e-8})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, beta = group["lr"], group["beta"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state.update(step=torch.zeros(()), exp_avg_sq=torch.zeros_like(weight))
                state["step"] += 1
                square = state["exp_avg_sq"].mul_(beta)
                square.addcmul_(weight.grad, weight.grad, value=1 - beta)
                spread = square.sqrt().div_((1 - beta ** state["step"].item()) ** 0.5)
                weight.mul_(1 - rate * group["weight_decay"])
                weight.addcdiv_(weight.grad, spread.add_(group["eps"]), value=-rate)
