"""How answers are generated and scored."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from vlmcore.config.fields import Section, TypedInShell, absolute, is_address
from vlmcore.config.keys import Indirect, Inert
from vlmcore.config.server import ModelOrServer, Server
from vlmcore.metrics import ANSWER_METRICS, FORM_METRICS

JUDGE = "judge"
_RUBRIC = (
    "5 if the answer is right and complete, 3 if it is partly right, and 1 if it is wrong or "
    "evades the question. Its wording and its length do not count."
)


def _metric(value: Any, info: ValidationInfo, names: tuple[str, ...] = ANSWER_METRICS) -> Any:
    if not isinstance(value, str):
        return value
    file, _, function = value.strip().rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        path = TypedInShell(file) if isinstance(value, TypedInShell) else file
        return f"{absolute(path, info)}:{function}"
    if (name := value.strip().lower().replace("-", "_")) not in names:
        raise ValueError(f"should be one of {', '.join(names)}, or file.py:function")
    return name


MetricName = Annotated[str, BeforeValidator(_metric)]
_MetricOrJudge = Annotated[
    str, BeforeValidator(lambda value, info: _metric(value, info, (*ANSWER_METRICS, JUDGE)))
]


def own_function(metric: str | None) -> tuple[str, str] | None:
    """The file and the function, if the metric is the user's."""
    file, _, function = (metric or "").rpartition(":")
    return (file, function) if file else None


def reads_a_reference(metric: str | None) -> bool:
    """Whether each row must have an answer for it. The user's own is given the whole row."""
    return metric in ANSWER_METRICS and metric not in FORM_METRICS


class Decoding(Section):
    """How an answer is generated."""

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


class Judge(Section):
    """A model that grades answers."""

    model: Indirect[ModelOrServer]
    """A model as `model.path` names one, or one behind a server, as `http://host:8000/v1#NAME`."""
    revision: Indirect[str | None] = Field(None, min_length=1)
    """On the hub. For a server, your name for its weights, with which other runs reuse grades."""
    rubric: Indirect[str] = Field(_RUBRIC, min_length=1, max_length=100_000)
    """What earns each grade from 1 to 5. By default, how right the answer is."""
    max_new_tokens: Indirect[PositiveInt] = 2048
    """The longest reply of the judge, its reasoning included."""
    concurrency: Inert[int] = Field(16, ge=1, le=1024)
    """Requests to a server that are under way at once."""

    @property
    def server(self) -> Server | None:
        if not is_address(self.model):
            return None
        return Server.named(self.model, revision=self.revision, concurrency=self.concurrency)


_NamedJudge = Annotated[
    Judge | None,
    BeforeValidator(
        lambda value: {"model": value} if isinstance(value, str) else value,
        json_schema_input_type=str | Judge | None,
    ),
]


class Scoring(Section):
    """How held-out answers are scored."""

    metric: Inert[_MetricOrJudge | None] = None
    """Such as `relaxed`, or your own as `file.py:function`. By default the references choose."""
    by: Inert[str | None] = None
    """A column, such as `category`, for each of whose values the score is given too."""
    judge: Inert[_NamedJudge] = None
    """The model that grades under the metric `judge`, which it implies: a name, or a section."""

    @model_validator(mode="before")
    @classmethod
    def _a_judge_is_the_metric(cls, value: Any) -> Any:
        is_implied = isinstance(value, dict) and value.get(JUDGE) and not value.get("metric")
        return value | {"metric": JUDGE} if is_implied else value

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if self.metric == JUDGE and not self.judge:
            raise ValueError("the metric judge needs evaluate.judge, the model that grades")
        if self.judge and self.metric != JUDGE:
            raise ValueError("with another metric, the judge would not be asked")
        return self

    @property
    def own_metric(self) -> tuple[str, str] | None:
        return own_function(self.metric)
