"""The sections that every recipe's config has."""

import re
from typing import Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from vlmcore.config.compute import Compute, Precompute
from vlmcore.config.fields import LocalPath, PathOrHubName, Section, Sources
from vlmcore.config.operation import Schedule, Tracking
from vlmcore.config.store import StoreSettings
from vlmcore.config.train import Train

NAME_LENGTH = 60


class ModelSettings(Section):
    path: PathOrHubName
    """A hub name, a folder (a model, a LoRA adapter or a checkpoint), or `NAME@latest`."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the forward pass. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    trust_remote_code: bool = False
    """Lets Python code that comes with the model run."""


class Columns(Section):
    question: str | None = Field(None, validation_alias=AliasChoices("question", "prompt"))
    """The column with the user's turn. `prompt` is another name for this key."""
    answer: str | None = Field(None, validation_alias=AliasChoices("answer", "completion"))
    """The column with the assistant's turn. `completion` is another name for this key."""
    image: str | None = None
    """The column with the image, or a list of images."""
    label: str | None = None
    """The column that says whether the answer is desirable."""
    system: str | None = None
    """The column with the system prompt."""


class Data(Section):
    train: Sources = Field(min_length=1)
    """Files, folders, globs or hub data sets (`owner/name[:subset][:split]`): one, or a list."""
    eval: Sources = Field(default_factory=list)
    """Held-out rows, given in the same way."""
    columns: Columns = Field(default_factory=Columns)
    """The columns of a plain table."""
    image_root: LocalPath | None = None
    """Where relative image paths start. By default, each data file's folder."""
    allow_urls: bool = False
    """Lets `prepare` download images that rows name by web address."""
    max_length: int = Field(4096, ge=4)
    """Tokens in a row. The model's own limit applies where it is lower."""
    limit: PositiveInt | None = None
    """Reads only the first N rows of train, and of eval."""
    max_rejected: float = Field(0.05, ge=0, le=1)
    """The share of bad rows, in train or in eval, above which the run fails."""


class Config(Section):
    """One run. Each recipe has a subclass, with its own defaults and section."""

    recipe: str
    """The recipe to run."""
    name: str | None = None
    """Names the run. `NAME@latest` is then its newest finished model."""
    seed: NonNegativeInt = 42
    """Chooses the row order, the subsample and the adapters' start."""
    model: ModelSettings
    data: Data
    train: Train = Field(default_factory=Train)
    precompute: Precompute = Field(default_factory=Precompute)
    compute: Compute = Field(default_factory=Compute)
    store: StoreSettings = Field(default_factory=StoreSettings)
    tracking: Tracking = Field(default_factory=Tracking)
    schedule: Schedule | None = None
    """When `vlmflow serve` starts this config by itself."""
    notify: str | None = None
    """A Prefect notification block to tell if the run fails, such as `slack-webhook/alerts`."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and not (len(name) <= NAME_LENGTH and re.fullmatch(r"\w[\w.-]*", name)):
            raise ValueError(
                f"use up to {NAME_LENGTH} letters, digits, dots, dashes and underscores"
            )
        return name

    @field_validator("notify")
    @classmethod
    def _check_block(cls, block: str | None) -> str | None:
        if block is not None and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", block):
            raise ValueError("give the block's type and name, as in slack-webhook/alerts")
        return block

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.train.eval_every and not self.data.eval:
            raise ValueError("train.eval_every needs held-out rows in data.eval")
        return self
