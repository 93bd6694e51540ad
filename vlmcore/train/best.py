"""`train.keep_best` and `train.patience`: which step's weights have done best on held-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from vlmcore.errors import RunError
from vlmcore.metrics import METRICS


@dataclass(frozen=True)
class Best:
    """Each checkpoint holds it, with that step's weights, so a resume chooses as if unbroken."""

    figure: str
    step: int = 0  # 0 until the first evaluation
    value: float | None = None
    misses: int = 0  # evaluations since then

    def after(self, step: int, metrics: Mapping[str, float]) -> "Best":
        if self.figure not in metrics:
            raise RunError(
                f"these held-out rows give no {self.figure}. Set train.keep_best to one of "
                f"{', '.join(name for name in metrics if name in METRICS and METRICS[name].best)}"
            )
        value, sign = metrics[self.figure], 1 if METRICS[self.figure].best == "highest" else -1
        if self.value is None or sign * value > sign * self.value:
            return Best(self.figure, step, value)
        return replace(self, misses=self.misses + 1)
