"""The sections that every recipe's config has."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from vlmcore.config.fields import LocalPath, PathOrHubName, Section, Sources
from vlmcore.config.train import Train

Strategy = Literal["single", "ddp", "zero2", "zero3", "fsdp"]


def home() -> Path:
    """Where the store and the embedded databases live when nothing else is configured."""
    return Path(os.environ.get("VLMFLOW_HOME") or "~/.vlmflow").expanduser().absolute()


def default_store() -> Path:
    return home() / "store"


class Tracking(Section):
    experiment: str | None = Field(None, min_length=1)
    """The MLflow experiment. By default, the recipe's name."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Tags for the MLflow run."""

    @field_validator("tags")
    @classmethod
    def _check_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for name, value in tags.items():
            if not re.fullmatch(r"\w[\w.\- ]*(/\w[\w.\- ]*)*", name) or len(name) > 250:
                raise ValueError(
                    f"MLflow takes letters, digits, spaces and _-./ only, not {name!r}"
                )
            if len(value) > 5000:
                raise ValueError(f"the value of {name!r} is over 5,000 characters")
        return tags


class StoreSettings(Section):
    path: LocalPath | None = None
    """The store's folder. By default, `store` under `VLMFLOW_HOME`."""

    @property
    def folder(self) -> Path:
        return Path(self.path) if self.path else default_store()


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


class Precompute(Section):
    shard_rows: PositiveInt = 256
    """Rows in one shard, which is one Prefect task."""
    shard_bytes: PositiveInt = 2**31
    """A shard also ends when its values reach this size."""
    retries: NonNegativeInt = 2
    """Further tries for a shard that fails."""
    max_failed_rows: NonNegativeInt = 0
    """The run goes on without up to this many rows that fail alone."""


class Compute(Section):
    devices: PositiveInt | list[NonNegativeInt] | None = None
    """A count or a list of GPUs. By default every GPU. Without one, a count of CPU processes."""
    strategy: Literal["auto"] | Strategy = "auto"
    """How training is spread over the devices. `auto` picks what fits in memory."""
    pack_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens in one forward pass. A longer row gets a pass of its own."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recomputes activations in the backward pass. `auto` does so when memory needs it."""
    offload: bool | Literal["auto"] = "auto"
    """Keeps master weights and optimizer state in host memory. `auto` does so as a last resort."""
    compile: bool = False
    """Compiles the model's MLPs and norms with `torch.compile`."""
    loader_workers: NonNegativeInt | Literal["auto"] = "auto"
    """Processes for each rank that build packs ahead of the step."""
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """Extra DeepSpeed settings, merged over vlmflow's own."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.devices, list) and not 0 < len(set(self.devices)) == len(self.devices):
            raise ValueError("devices must list each GPU once, and at least one")
        if owned := sorted(set(self.deepspeed) & _DEEPSPEED_MATHS):
            raise ValueError(f"deepspeed.{owned[0]} would change the maths; use the train section")
        if self.deepspeed and self.strategy not in ("zero2", "zero3"):
            raise ValueError("deepspeed settings need strategy: zero2 or zero3")
        if "stage" in self.deepspeed.get("zero_optimization", ()):
            raise ValueError("choose the ZeRO stage with compute.strategy")
        return self


_DEEPSPEED_MATHS = {
    *("optimizer", "scheduler", "gradient_clipping", "gradient_accumulation_steps"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "fp16", "bf16", "data_types"),
}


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

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise ValueError("use up to 60 letters, digits, dots, dashes and underscores")
        return name

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.train.eval_every and not self.data.eval:
            raise ValueError("train.eval_every needs held-out rows in data.eval")
        return self
