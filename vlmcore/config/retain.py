"""The `retain` section: what the starting model could do, and the trained one is to keep."""

from pydantic import Field, PositiveFloat, PositiveInt

from vlmcore.config.data import Pattern
from vlmcore.config.fields import Section, Sources


class Retain(Section):
    """Prompts on which the model is to stay as it was."""

    data: Sources = Field(min_length=1)
    """Files, folders or hub data sets. The starting model answers them, so they need no answers."""
    weight: PositiveFloat = 1.0
    """Of the divergence from the starting model on those answers, beside the recipe's loss."""
    share: float = Field(0.25, gt=0, le=16)
    """Each step takes this many of them for each of its own rows, and at least one."""
    prompt: Pattern | None = None
    """As `data.prompt`, for these rows."""
    limit: PositiveInt | None = None
    """Reads only the first N rows."""
    max_new_tokens: PositiveInt = 128
    """The longest answer."""
