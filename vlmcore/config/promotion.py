"""The `promote` section: when a run's model becomes `NAME@champion`, and where that is exported."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from vlmcore.config.data import Pattern
from vlmcore.config.evaluation import Scoring
from vlmcore.config.fields import LocalPath, Section, Sources
from vlmcore.config.server import ModelOrServer

Rule = Literal["better", "not_worse"]
GgufType = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]
CHECKED_ROWS = 500


class Guard(Scoring):
    """Other rows, which stand for a skill that the model must not lose."""

    data: Sources = Field(min_length=1)
    """Files, folders, hub data sets or a benchmark, as `vlmflow evaluate` takes them."""
    tolerance: NonNegativeFloat | None = None
    """In the units of this guard's metric. By default, `promote.tolerance`."""
    baseline: ModelOrServer | None = None
    """One more model that it must be no worse than here. It may be `http://host:8000/v1#NAME`."""
    prompt: Pattern | None = None
    """As `data.prompt`, for these rows."""
    limit: PositiveInt | None = None
    """Reads only the first N rows."""
    max_new_tokens: PositiveInt | None = None
    """The longest answer."""


def as_guards(value: Any) -> Any:
    given = value if isinstance(value, list) else [] if value is None else [value]
    return [{"data": guard} if isinstance(guard, str) else guard for guard in given]


class Promote(Section):
    """When a named run's model becomes `NAME@champion`."""

    when: Rule | Literal["never"] = "better"
    """It must beat the champion, or be `not_worse`. With `never`, only `vlmflow promote` asks."""
    tolerance: NonNegativeFloat = 0.02
    """The loss that `not_worse` and each guard must rule out, in the metric's units."""
    guards: Annotated[list[Guard], BeforeValidator(as_guards)] = Field(default_factory=list)
    """Other rows on which it may not get worse, each as in `{data: FILE, metric: exact}`."""
    export: LocalPath | None = None
    """A folder that always holds a whole export of the champion."""
    gguf: GgufType | None = None
    """That folder then also has `gguf/`, with the model for llama.cpp and Ollama in this type."""
