"""Settings of the `sft` recipe."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from vlmcore.config.evaluation import Scoring
from vlmcore.config.fields import Names
from vlmcore.config.keys import Indirect, Inert
from vlmcore.config.methods import CrossEntropy, SftTrain
from vlmcore.config.vision import Match, VisionConfig


class Sft(CrossEntropy):
    """The loss, new tokens, and the held-out answers."""

    generate: Indirect[bool] = True
    """Whether evaluation also answers each held-out row's last question."""
    match: Inert[Match | None] = None
    """As `evaluate.metric`, which overrides it, but the score is reported as `accuracy`."""
    max_new_tokens: Indirect[PositiveInt] = 128
    """The longest generated answer."""
    new_tokens: Indirect[Names] = Field(default_factory=list)
    """Texts that each become one token. Their embeddings train and are saved, under LoRA too."""
    mask_token_id: Indirect[NonNegativeInt | None] = None
    """Diffusion models: by default, the id in the model's config, else the tokenizer's."""


class SftConfig(VisionConfig):
    """Supervised fine-tuning of a vision-language, text or diffusion model."""

    recipe: Literal["sft"] = "sft"
    train: SftTrain = Field(default_factory=SftTrain)
    sft: Sft = Field(default_factory=Sft)
    evaluate: Scoring = Field(default_factory=Scoring)

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        if self.evaluate.metric and not self.sft.generate:
            raise ValueError("evaluate.metric scores answers, so it needs sft.generate")
        if self.sft.new_tokens and "language_model" not in self.train.parts:
            raise ValueError(
                "sft.new_tokens train with the language_model, which train.parts lacks"
            )
        if not all(text.strip() for text in self.sft.new_tokens):
            raise ValueError("sft.new_tokens: one of them is empty")
        return self

    def generation_settings(self) -> dict[str, Any]:
        """A masked model that no run stands behind generates as `elbo_kto`'s does."""
        mask = self.sft.mask_token_id
        return {name: {"mask_token_id": mask} for name in ("sft", "elbo_kto") if mask is not None}
