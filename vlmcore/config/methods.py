"""Settings that several recipes share, since they train by the same method."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from vlmcore.config.evaluation import MetricName, own_function
from vlmcore.config.fields import Section, as_list
from vlmcore.config.keys import Indirect, Keyed
from vlmcore.config.train import TrainSettings, Usual

MAX_ANSWERS = 64
_PUBLISHED_REWARD = {"boxed": 0.9, "has_boxed": 0.1}


class SftTrain(TrainSettings):
    """The batch, the length of training and the optimizer."""

    figures: ClassVar[tuple[str, ...]] = ("loss", "token_accuracy")
    usual = Usual(batch=64, epochs=3.0)

    group_by_image: Keyed[bool] = True
    """Puts an image's rows in the same step, where the model then reads the image once."""

    @property
    def groups_rows(self) -> bool:
        return self.group_by_image


class CrossEntropy(Section):
    """How the loss on an answer's tokens is taken."""

    loss_average: Keyed[Literal["token", "row"]] = "token"
    """`token` divides by the step's target tokens. `row` averages each row first."""
    router_loss_weight: Keyed[NonNegativeFloat] = 0.0
    """Mixture of experts: the weight of the router's balance loss. Qwen's own is 0.001."""


class GrpoTrain(TrainSettings):
    """The batch of prompts, the length of training and the optimizer."""

    figures = ("reward",)
    usual = Usual(full_rate=1e-6, lora_rate=2e-5)

    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_ratio: float = Field(0.0, ge=0, le=1)


class Grpo(Section):
    """How answers are sampled, rewarded and learned from."""

    reward: Indirect[Annotated[list[MetricName], BeforeValidator(as_list)]] = Field(
        [*_PUBLISHED_REWARD], min_length=1, max_length=16
    )
    """Metrics, or `file.py:function`, to add up. The first says whether an answer is right."""
    reward_weights: Indirect[list[FiniteFloat]] = Field(default_factory=list)
    """One for each. By default 1, or 0.9 and 0.1 for the default rewards."""
    group: Keyed[int] = Field(8, ge=2, le=256)
    """Answers to sample for each prompt."""
    prompts: Keyed[PositiveInt] = 64
    """Prompts in a round, rounded up to whole steps of `train.global_batch`."""
    temperature: Keyed[PositiveFloat] = 0.5
    """Of the samples, and of every log-probability. Evaluation is greedy."""
    top_p: Keyed[float] = Field(0.99, gt=0, le=1)
    """Samples come from the likeliest tokens that together have this probability."""
    max_new_tokens: Keyed[PositiveInt] = 512
    """The longest answer."""
    clip_low: Keyed[float] = Field(0.2, ge=0, le=1)
    """A token stops learning once its probability has fallen by this share since it was sampled."""
    clip_high: Keyed[NonNegativeFloat] = 0.3
    """The same for a rise."""
    clip_dual: Keyed[float] = Field(3.0, gt=1)
    """The largest ratio that counts for a token of a bad answer."""
    kl_weight: Keyed[NonNegativeFloat] = 0.01
    """Holds the model near where it started. 0 spares the reference's pass."""
    max_accuracy: Keyed[float | None] = Field(None, gt=0, le=1)
    """Keeps only groups whose mean first reward is above 0, and at most this."""
    idle_rounds: Keyed[PositiveInt | None] = 5
    """Training stops after this many rounds in a row in which no group teaches anything."""

    @model_validator(mode="before")
    @classmethod
    def _take_weights_from_the_list(cls, value: Any) -> Any:
        listed = value.get("reward") if isinstance(value, dict) else None
        if not (isinstance(listed, list) and any(isinstance(own, dict) for own in listed)):
            return value
        listed = [own if isinstance(own, dict) else {"metric": own} for own in listed]
        if any(set(own) - {"weight"} != {"metric"} for own in listed):
            raise ValueError("reward: give each as a name, or as {metric: NAME, weight: 0.5}")
        if value.get("reward_weights"):
            raise ValueError("give the weights in reward or in reward_weights, not in both")
        weights = [own.get("weight", 1) for own in listed]
        return value | {"reward": [own["metric"] for own in listed], "reward_weights": weights}

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if len(self.reward_weights) not in (0, len(self.reward)):
            raise ValueError(f"reward_weights needs one number for each of {len(self.reward)}")
        if not any(self.weights):
            raise ValueError("reward_weights are all 0")
        if len(set(self.reward_names)) < len(self.reward):
            raise ValueError("two rewards have the same name, under which each is logged")
        return self

    @property
    def weights(self) -> list[float]:
        is_published = self.reward == [*_PUBLISHED_REWARD]
        usual = [*_PUBLISHED_REWARD.values()] if is_published else [1.0] * len(self.reward)
        return self.reward_weights or usual

    @property
    def reward_names(self) -> list[str]:
        return [metric.rpartition(":")[2] for metric in self.reward]

    def own_functions(self, section: str) -> dict[str, tuple[str, str]]:
        named = filter(None, map(own_function, self.reward))
        return {f"{section}.reward.{function}": (file, function) for file, function in named}
