"""Settings of the `chair_dpo` recipe. The defaults are those of the published runs."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from vlmcore.config.data import Data
from vlmcore.config.fields import LocalPath, PathOrHubName, Section
from vlmcore.config.keys import Indirect, Keyed
from vlmcore.config.methods import MAX_ANSWERS
from vlmcore.config.train import Lora, TrainSettings, Usual
from vlmcore.config.vision import VisionConfig


def is_address(value: Any) -> bool:
    return isinstance(value, str) and value.lower().startswith(("http://", "https://"))


def _unless_address(value: Any, as_path: ValidatorFunctionWrapHandler) -> Any:
    return str(value) if is_address(value) else as_path(value)


PathOrAddress = Annotated[LocalPath, WrapValidator(_unless_address)]


class ChairDpoData(Data):
    """Where the rows are, and how they are read."""

    max_length: int = Field(2048, ge=4)
    """Tokens in a prompt and one answer. The model's own limit applies where it is lower."""


class ChairDpoLora(Lora):
    """A low-rank adapter, by default of the published size."""

    r: PositiveInt = 128
    alpha: PositiveFloat = 256


class ChairDpoTrain(TrainSettings):
    """The batch, the length of training and the optimizer."""

    figures = ("chair_i", "chair_s", "recall", "xe", "loss", "reward_accuracy")
    usual = Usual(batch=64, full_rate=1e-6, lora_rate=2e-6)  # its alpha is 8 times the others'

    weight_decay: NonNegativeFloat = 0.0
    lora: ChairDpoLora | None = Field(default_factory=ChairDpoLora)
    """Trains the language model through LoRA. Set it to `null` for full fine-tuning."""


class ChairDpo(Section):
    """How answers are sampled, ranked by their objects and learned from."""

    objects: Indirect[LocalPath | None] = None
    """JSON that replaces `detect`: a map from row ids to class names, or COCO's instances."""
    detector: Indirect[PathOrHubName] = "facebook/detr-resnet-50"
    """An object detector that transformers loads: a hub name or a folder."""
    detector_revision: Indirect[str | None] = None
    """The detector's hub branch, tag or commit."""
    detector_threshold: Indirect[float] = Field(0.5, ge=0, lt=1)
    """An object counts above this confidence. A new value detects nothing again."""
    answers: Indirect[int] = Field(2, ge=2, le=MAX_ANSWERS)
    """Answers to sample for a row that has none. A stored table with more serves fewer."""
    temperature: Indirect[PositiveFloat] = 0.7
    """The temperature of `sample` and of evaluation."""
    max_new_tokens: Indirect[PositiveInt] = 200
    """The longest answer, in `sample` and in evaluation."""
    vocabulary: Indirect[PathOrAddress | None] = None
    """A file or address with a class a line, then its synonyms. By default, the built-in one."""
    chair_weight: Indirect[NonNegativeFloat] = 1.0
    """The weight of an answer's share of hallucinated mentions. The lowest score is chosen."""
    recall_weight: Indirect[NonNegativeFloat] = 0.0
    """The weight of the share of the image's classes that an answer names, which is subtracted."""
    keep_ties: Indirect[bool] = False
    """Also trains on rows whose answers all score alike, with the first as the chosen one."""
    beta: Keyed[PositiveFloat] = 0.2
    """Scales the margin inside the sigmoid."""
    tau: Keyed[NonNegativeFloat] = 300
    """How sharply the best of several rejected answers outweighs the rest. 0 weighs them alike."""
    xe_weight: Keyed[NonNegativeFloat] = 0.0
    """The weight of the target's cross-entropy. Above 0, every row needs a target."""
    eval_rows: Indirect[PositiveInt] = 500
    """Evaluation uses at most this many held-out rows, chosen by their content."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.chair_weight == self.recall_weight == 0:
            raise ValueError("chair_weight and recall_weight cannot both be 0")
        return self


class ChairDpoConfig(VisionConfig):
    """Preference training that makes a vision-language model name fewer absent objects."""

    recipe: Literal["chair_dpo"] = "chair_dpo"
    data: ChairDpoData
    train: ChairDpoTrain = Field(default_factory=ChairDpoTrain)
    chair_dpo: ChairDpo = Field(default_factory=ChairDpo)
