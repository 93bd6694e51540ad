"""How answers are generated and scored."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt, ValidationInfo

from vlmcore.config.fields import Section, TypedInShell, absolute
from vlmcore.config.keys import Indirect, Inert
from vlmcore.metrics import ANSWER_METRICS, FORM_METRICS


def _metric(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    file, _, function = value.strip().rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        path = TypedInShell(file) if isinstance(value, TypedInShell) else file
        return f"{absolute(path, info)}:{function}"
    if (name := value.strip().lower().replace("-", "_")) not in ANSWER_METRICS:
        raise ValueError(f"should be one of {', '.join(ANSWER_METRICS)}, or file.py:function")
    return name


MetricName = Annotated[str, BeforeValidator(_metric)]


def own_function(metric: str | None) -> tuple[str, str] | None:
    """The file and the function, if the metric is the user's."""
    file, _, function = (metric or "").rpartition(":")
    return (file, function) if file else None


def reads_a_reference(metric: str | None) -> bool:
    """Whether each row must have an answer for it. The user's own is given the whole row."""
    return metric in ANSWER_METRICS and metric not in FORM_METRICS


class Decoding(Section):
    max_new_tokens: Indirect[PositiveInt | None] = None
    """The longest answer. By default 4,096 (1,024 for a masked model), within its context."""
    block: Indirect[PositiveInt] = 32
    """Masked models: tokens in a block."""
    steps: Indirect[PositiveInt | None] = None
    """Masked models: passes. By default one a token."""

    @property
    def length(self) -> int:
        """The room that an answer starts with."""
        return self.max_new_tokens or 128


class Evaluation(Section):
    metric: Inert[MetricName | None] = None
    """Such as `relaxed`, or your own as `file.py:function`. By default the references choose."""
    by: Inert[str | None] = None
    """A column, such as `category`, for each of whose values the score is given too."""

    @property
    def own_metric(self) -> tuple[str, str] | None:
        return own_function(self.metric)
