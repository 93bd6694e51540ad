"""The output layer, as one module that gives log-probabilities without all the logits."""

from typing import Any

from torch import Tensor, nn

from vlmcore.kernels.logprobs import target_log_probs


class ChunkedHead(nn.Linear):
    """Shares the stock head's parameters. It chunks inside one call, as sharded ranks need."""

    def __init__(self, stock: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Any:
        """Logits, or for `targets` their log-probabilities and whether each is the likeliest."""
        if targets is None:
            return nn.functional.linear(hidden, self._table(), self.bias)
        return target_log_probs(hidden, self._table(), self.bias, targets)

    def _table(self) -> Tensor:
        return self.weight
