"""Settings of the `dpo` recipe."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from vlmcore.config.evaluation import MetricName, Scoring, own_function
from vlmcore.config.fields import Section
from vlmcore.config.keys import Indirect, Keyed
from vlmcore.config.methods import MAX_ANSWERS
from vlmcore.config.server import NamedServer
from vlmcore.config.train import Scale, TrainSettings, Usual
from vlmcore.config.vision import VisionConfig

REWARD = "dpo.reward"
DPOP_PENALTY = 5.0
_DPOP_SFT_WEIGHT = 0.2


class DpoTrain(TrainSettings):
    """The batch, the length of training and the optimizer."""

    figures = ("loss", "reward_accuracy")
    usual = Usual(batch=64, full_rate=1e-6, lora_rate=1e-4)


class Dpo(Section):
    """The loss, and the reward if one makes the pairs."""

    beta: Keyed[PositiveFloat] = 0.1
    """Scales the margin. A larger one keeps the model nearer to where it started."""
    loss: Keyed[Literal["dpop", "sigmoid", "ipo"]] = "dpop"
    """`sigmoid` is plain DPO, and `dpop` adds a penalty if the chosen answer gets less likely."""
    sft_weight: Keyed[NonNegativeFloat | None] = None
    """The weight of the chosen answer's mean cross-entropy: 0.2 under `dpop`, and else 0."""
    reward: Indirect[MetricName | None] = None
    """A metric, or `file.py:function`, that ranks sampled answers. Without it, rows are pairs."""
    answers: Indirect[int] = Field(4, ge=2, le=MAX_ANSWERS)
    """With `reward`: answers to sample for each row. A stored table with more serves fewer."""
    temperature: Indirect[PositiveFloat] = 1.0
    """With `reward`: the temperature of those samples. Evaluation is greedy."""
    server: Indirect[NamedServer] = None
    """With `reward`: draws those samples, as `http://host:8000/v1#NAME`, in the model's place."""
    max_new_tokens: Indirect[PositiveInt] = 256
    """The longest answer, in `sample` and in evaluation."""

    def resolved(self) -> Self:
        """A margin alone may be met while the model goes on to say neither answer."""
        usual = {"sft_weight": _DPOP_SFT_WEIGHT * (self.loss == "dpop")}
        return self.model_copy(update=usual) if self.sft_weight is None else self


class DpoConfig(VisionConfig):
    """Preference training, on your own pairs or on samples that a reward ranks."""

    recipe: Literal["dpo"] = "dpo"
    train: DpoTrain = Field(default_factory=DpoTrain)
    dpo: Dpo = Field(default_factory=Dpo)
    evaluate: Scoring = Field(default_factory=Scoring)

    @property
    def own_functions(self) -> dict[str, tuple[str, str]]:
        reward = own_function(self.dpo.reward)
        return super().own_functions | ({REWARD: reward} if reward else {})

    @property
    def own_servers(self) -> dict[str, str]:
        return {"dpo.server.url": self.dpo.server.url} if self.dpo.server else {}

    def resolved(self, scale: Scale) -> Self:
        return super().resolved(scale).model_copy(update={"dpo": self.dpo.resolved()})

    @model_validator(mode="after")
    def _check_by(self) -> Self:
        if self.dpo.server and not self.dpo.reward:
            raise ValueError(
                "dpo.server draws the samples that dpo.reward ranks, and that is not set"
            )
        if self.evaluate.by and not (self.evaluate.metric or self.dpo.reward):
            raise ValueError("evaluate.by divides the scores of answers. Set evaluate.metric")
        return self
