"""Settings of the `elbo_kto` recipe. The defaults are those of the published runs."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from vlmcore.config.fields import Section
from vlmcore.config.keys import Indirect, Keyed
from vlmcore.config.run import Config
from vlmcore.config.train import Beta, TrainSettings, Usual


class ElboKtoTrain(TrainSettings):
    """The batch, the length of training and the optimizer."""

    figures = ("loss", "auc")
    usual = Usual(batch=8, full_rate=1e-6, lora_rate=2e-5)

    betas: tuple[Beta, Beta] = (0.9, 0.95)


class ElboKto(Section):
    """The masks and the loss."""

    draws: Keyed[int] = Field(8, ge=1, le=1024)
    """Masks a row. A stored table with more draws serves fewer."""
    beta: Keyed[PositiveFloat] = 0.1
    """Scales the margin inside the sigmoid."""
    lambda_desirable: Keyed[NonNegativeFloat] = 1.0
    """The weight of a desirable row."""
    lambda_undesirable: Keyed[NonNegativeFloat] = 1.0
    """The weight of an undesirable row."""
    baseline: Keyed[Literal["global_mean", "zero"]] = "global_mean"
    """z0: the mean margin of the whole step, or 0."""
    keep_desirable: Indirect[float] = Field(1.0, ge=0, le=1)
    """The share of the desirable rows to train on."""
    keep_undesirable: Indirect[float] = Field(1.0, ge=0, le=1)
    """The share of the undesirable rows to train on."""
    mask_prng: Indirect[Literal["splitmix", "torch_cpu", "torch_cuda"]] = "splitmix"
    """How masks are drawn. The torch choices give the published code's, seeded by row number."""
    mask_seed: Indirect[NonNegativeInt] = 0
    """Seeds the `splitmix` masks, with each row's text. The run's `seed` does not."""
    mask_token_id: Indirect[NonNegativeInt | None] = None
    """By default, the id in the model's config, else the tokenizer's."""
    pad_to: Indirect[PositiveInt | None] = None
    """Fills each row to this length with end tokens that the model attends to."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keep_desirable == self.keep_undesirable == 0:
            raise ValueError("keep_desirable and keep_undesirable cannot both be 0")
        return self


class ElboKtoConfig(Config):
    """Unpaired preferences for masked diffusion language models."""

    recipe: Literal["elbo_kto"] = "elbo_kto"
    train: ElboKtoTrain = Field(default_factory=ElboKtoTrain)
    elbo_kto: ElboKto = Field(default_factory=ElboKto)

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.train.lora and self.train.lora.dropout:
            raise ValueError(
                "train.lora.dropout must be 0: elbo_kto compares the policy with a reference "
                "that ran without dropout"
            )
        if self.train.parts != ["language_model"]:
            raise ValueError("train.parts: a masked language model has only a language_model")
        return self

    def generation_settings(self) -> dict[str, Any]:
        mask = self.elbo_kto.mask_token_id
        return {} if mask is None else {"elbo_kto": {"mask_token_id": mask}}
