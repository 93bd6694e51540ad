"""The training settings that every recipe shares. A recipe subclasses them for its defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from vlmcore.config.fields import Names, Section, as_list
from vlmcore.config.keys import Inert, Keyed, keyed

Part = Literal["vision_tower", "projector", "language_model"]
Parts = Annotated[list[Part], BeforeValidator(as_list)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Interval = PositiveInt | Literal["epoch"]
RESOLVED = ("global_batch", "learning_rate", "epochs", "part_learning_rates")  # by `resolved`
LEAST_BATCH = 4
STEPS_AN_EPOCH = 50  # that a batch is halved to reach
LARGE_WIDTH = 4096  # of a 7B model, for which the usual rates were found


@dataclass(frozen=True)
class Scale:
    """What the defaults follow, besides the settings."""

    rows: int
    width: int  # the language model's hidden size


@dataclass(frozen=True)
class Usual:
    """A recipe's defaults, for a large model and much data."""

    batch: int = 16
    epochs: float = 1.0
    full_rate: float = 1e-5
    lora_rate: float = 2e-4

    def batch_for(self, rows: int) -> int:
        batch = self.batch
        while batch > LEAST_BATCH and rows < STEPS_AN_EPOCH * batch:
            batch //= 2
        return batch

    def lora_rate_for(self, width: int) -> float:
        """An adapter's output grows with its input's width, so a narrow model needs more."""
        factor = min(5, max(1, (LARGE_WIDTH / width) ** 0.75))
        return float(f"{self.lora_rate * factor:.0e}")


class Lora(Section):
    """A low-rank adapter, which trains while the model's own weights stay frozen."""

    r: Keyed[PositiveInt] = 16
    """The rank."""
    alpha: Keyed[PositiveFloat] = 32
    """Updates are scaled by alpha / r."""
    dropout: Keyed[Beta] = 0.0
    """Dropout on the adapters' input."""
    bias: Keyed[Literal["none", "lora_only", "all"]] = "none"
    """Which of the language model's biases train too."""
    init: Keyed[Literal["kaiming", "gaussian"]] = "kaiming"
    """How A starts. B starts at zero."""
    target_modules: Keyed[Names] = Field(default_factory=list)
    """Names such as `q_proj`. Empty means every linear layer in the blocks of `parts`."""
    parts: Keyed[Parts] = Field(["language_model"], min_length=1)
    """The parts that get adapters. Any other of `train.parts` trains in full."""
    experts: Keyed[bool] = False
    """Also adapts each expert of a mixture, through PEFT's `target_parameters`."""
    rslora: Keyed[bool] = False
    """Scales updates by alpha / sqrt(r) instead (Kalajdzievski, 2023)."""
    dora: Keyed[bool] = False
    """Also trains each output's magnitude (DoRA: Liu et al., 2024)."""
    same_adapter: Keyed[bool] = False
    """Goes on training the adapter that `model.path` names, in place of adding a new one."""

    @field_validator("parts")
    @classmethod
    def _in_one_order(cls, parts: list[Part]) -> list[Part]:
        return sorted(set(parts))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.experts and (self.dropout or self.dora):
            raise ValueError("PEFT adapts experts only with a dropout of 0, and without dora")
        return self


class TrainSettings(Section):
    """The batch, the length of training and the optimizer."""

    figures: ClassVar[tuple[str, ...]] = ("loss",)  # that `keep_best` takes; `patience`'s is first
    usual: ClassVar[Usual] = Usual()

    global_batch: Keyed[PositiveInt | None] = None
    """Rows in one optimizer step, over all devices. By default the recipe's, cut for few rows."""
    learning_rate: Keyed[PositiveFloat | None] = None
    """The peak learning rate. By default the recipe's for LoRA, or for a full fine-tune."""
    scale_learning_rate: Keyed[Literal["none", "linear", "sqrt"]] = "none"
    """Multiplies the rates by `global_batch / reference_batch`, or by its square root."""
    reference_batch: Keyed[PositiveInt] = 1
    """The batch size that the rates were chosen for."""
    schedule: Keyed[Literal["constant", "linear", "cosine"]] = "cosine"
    """How the rate falls after the warm-up."""
    min_lr_ratio: Keyed[float] = Field(0.0, ge=0, le=1)
    """The floor to which the rate falls, as a share of its peak."""
    warmup_ratio: Keyed[float] = Field(0.03, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    warmup_steps: Keyed[NonNegativeInt | None] = None
    """The warm-up as a count. It replaces `warmup_ratio`."""
    optimizer: Keyed[Literal["adamw", "rmsprop"]] = "adamw"
    """`rmsprop` is AdamW without momentum. It keeps half the state, and takes the same rates."""
    betas: Keyed[tuple[Beta, Beta]] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: Keyed[NonNegativeFloat] = 0.01
    """AdamW's weight decay. Biases and norms get none."""
    max_grad_norm: Keyed[NonNegativeFloat] = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    epochs: Keyed[PositiveFloat | None] = None
    """Passes over the rows. By default the recipe's, or as many as `max_steps` needs."""
    max_steps: Keyed[PositiveInt | None] = None
    """A limit on the optimizer steps."""
    lora: Keyed[Lora | None] = None
    """Trains through LoRA. Leave it out for full fine-tuning."""
    parts: Keyed[Parts] = Field(["language_model"], min_length=1)
    """Which of `vision_tower`, `projector` and `language_model` train. By default `lora.parts`."""
    part_learning_rates: Keyed[dict[Part, PositiveFloat]] = Field(default_factory=dict)
    """A part's own peak rate, such as `{projector: 1e-4}`."""
    save_every: Inert[Interval] = 200
    """Steps between checkpoints, or `epoch`. The last step is always saved."""
    log_every: Inert[PositiveInt | None] = None
    """Steps between printed lines. By default a 50th of the run, and at most 100."""
    eval_every: Inert[Interval | None] = None
    """Steps between held-out losses during training, or `epoch`."""
    keep_best: Keyed[str | None] = None
    """The run's model is the one that is best on validation rows by this figure, such as `loss`."""
    patience: Keyed[PositiveInt | None] = None
    """Stops after this many evaluations without a gain, and keeps the best model."""
    keep_checkpoints: Inert[PositiveInt] = 2
    """How many checkpoints to keep. The newest two keep optimizer state."""
    max_skipped_steps: Inert[PositiveInt] = 3
    """This many steps in a row with a non-finite loss or gradient stop the run."""

    @model_validator(mode="before")
    @classmethod
    def _choosing_needs_evaluations(cls, value: Any) -> Any:
        if isinstance(value, dict) and (value.get("keep_best") or value.get("patience")):
            return value | {"eval_every": value.get("eval_every") or "epoch"}
        return value

    @property
    def chooses_by(self) -> str | None:
        """The held-out figure that decides which step's weights are the model."""
        return self.keep_best or (self.figures[0] if self.patience else None)

    @property
    def groups_rows(self) -> bool:
        """Whether an image's rows are to share a step."""
        return False

    @field_validator("keep_best")
    @classmethod
    def _check_figure(cls, name: str | None) -> str | None:
        if name is not None and (name := name.strip().removeprefix("eval/")) not in cls.figures:
            raise ValueError(f"should be one of {', '.join(cls.figures)}")
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lora and "parts" not in self.model_fields_set:
            self.parts = list(self.lora.parts)
        if frozen := sorted(set(self.part_learning_rates) - set(self.parts)):
            raise ValueError(f"{frozen[0]} has a learning rate but is not in train.parts")
        if self.lora and (frozen := sorted(set(self.lora.parts) - set(self.parts))):
            part = frozen[0].replace("_", " ")
            raise ValueError(f"lora adapts the {part}, which is not in train.parts")
        return self

    @property
    def batch(self) -> int:
        return self.global_batch or self.usual.batch

    @property
    def rate(self) -> float:
        is_adapted = self.lora is not None
        return self.learning_rate or (self.usual.lora_rate if is_adapted else self.usual.full_rate)

    def resolved(self, scale: Scale) -> Self:
        """With a value for each setting whose default depends on the others, or on the run."""
        usual = self.usual
        found: dict[str, Any] = {
            "global_batch": self.global_batch or usual.batch_for(scale.rows),
            "learning_rate": self.rate,
            "epochs": self.epochs or (None if self.max_steps else usual.epochs),
        }
        if self.lora and not self.learning_rate:
            in_full = sorted(set(self.parts) - set(self.lora.parts))  # LoRA's rate would wreck them
            rates = dict.fromkeys(in_full, usual.full_rate) | self.part_learning_rates
            found["learning_rate"] = usual.lora_rate_for(scale.width)
            found["part_learning_rates"] = rates
        return self.model_copy(update=found)

    def maths(self) -> dict[str, Any]:
        """The settings that affect the trained weights, by their dotted names."""
        found = keyed(self, "train.") | {"train.parts": sorted(self.parts)}
        return found | ({"train.eval_every": self.eval_every} if self.chooses_by else {})
