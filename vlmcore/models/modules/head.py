"""The output layer, as one module that gives log-probabilities without all the logits."""

from typing import Any

from torch import Tensor, nn

from vlmcore.kernels.logprobs import PLAIN, Finish, target_log_probs
from vlmcore.kernels.reduction import Reduction, reduce_logits

_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_SCALES = ("logit_scale", "lm_head_multiplier", "output_multiplier")


class ChunkedHead(nn.Linear):
    """Shares the stock head's parameters. It chunks inside one call, as sharded ranks need."""

    def __init__(self, stock: nn.Linear, finish: Finish = PLAIN) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.weight, self.bias = stock.weight, stock.bias
        self.finish = finish

    def forward(
        self, hidden: Tensor, targets: Tensor | Reduction | None = None, evenly: bool = False
    ) -> Any:
        """As the stock head, or the log-probabilities of `targets` and if each is the likeliest.

        For a reduction it gives that alone, also in a tuple.
        """
        if targets is None:
            return nn.functional.linear(hidden, self.table(), self.bias)
        if isinstance(targets, Reduction):
            if targets.of_states:
                return (targets(hidden),)
            return (reduce_logits(hidden, self.table(), self.bias, targets, finish=self.finish),)
        return target_log_probs(
            hidden, self.table(), self.bias, targets, finish=self.finish, evenly=evenly
        )

    def table(self) -> Tensor:
        return self.weight


def finish_of(config: Any) -> Finish:
    """What the config says follows the output layer. The probe finds out whether that is all."""
    own = vars(config.get_text_config())
    scale = next(filter(None, map(own.get, _SCALES)), 1.0) / (own.get("logits_scaling") or 1.0)
    return Finish(scale, next(filter(None, map(own.get, _CAPS)), None))
