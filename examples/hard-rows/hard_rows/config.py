from typing import Literal

from pydantic import Field

from vlmflow import SftConfig
from vlmflow.steps import Indirect, Section


class HardRows(Section):
    share: Indirect[float] = Field(0.5, gt=0, le=1)
    """The share of the rows to train on."""


class HardRowsConfig(SftConfig):
    """Fine-tuning on the rows that the base model finds hardest."""

    recipe_class = "hard_rows.recipe:HardRowsRecipe"

    recipe: Literal["hard_rows"] = "hard_rows"
    hard_rows: HardRows = Field(default_factory=HardRows)
