"""Settings of the `grpo` recipe. Its method's are in `config/methods.py`."""

from typing import Literal

from pydantic import (
    Field,
)

from vlmcore.config.evaluation import Scoring
from vlmcore.config.methods import Grpo, GrpoTrain
from vlmcore.config.vision import VisionConfig


class GrpoConfig(VisionConfig):
    """Reinforcement learning: the model's own samples, weighed by rewards."""

    recipe: Literal["grpo"] = "grpo"
    train: GrpoTrain = Field(default_factory=GrpoTrain)
    grpo: Grpo = Field(default_factory=Grpo)
    evaluate: Scoring = Field(default_factory=Scoring)

    @property
    def own_functions(self) -> dict[str, tuple[str, str]]:
        return super().own_functions | self.grpo.own_functions("grpo")
