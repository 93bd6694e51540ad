"""The sections that every recipe's config has."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from vlmcore.config.compute import Compute, PrecomputeSettings
from vlmcore.config.data import Data
from vlmcore.config.evaluation import Scoring
from vlmcore.config.fields import LocalPath, Section
from vlmcore.config.keys import Indirect, Inert, Keyed
from vlmcore.config.operation import CronSchedule, Tracking
from vlmcore.config.promotion import Promote
from vlmcore.config.retain import Retain
from vlmcore.config.server import ModelOrServer
from vlmcore.config.store import StoreSettings
from vlmcore.config.train import Scale, TrainSettings

NAME_LENGTH = 60
OWN_METRIC = "evaluate.metric"
NEEDS_HELD_OUT = (
    "eval_every needs held-out rows, as do keep_best and patience. Set data.eval or data.eval_share"
)


class ModelSettings(Section):
    """The model that the run starts from."""

    path: Indirect[ModelOrServer]
    """A hub name, `NAME@champion`, or a model's, adapter's or checkpoint's folder, also `s3://`."""
    revision: Indirect[str | None] = None
    """The hub branch, tag or commit."""
    dtype: Indirect[Literal["auto", "float32", "bfloat16"]] = "auto"
    """The precision of the forward pass. `auto` is bfloat16 from Ampere on, and else float32."""
    quantize: Keyed[Literal["nf4", "none"] | None] = None
    """`nf4` holds the frozen language model in 4 bits (QLoRA). By default, as it was trained."""
    system_prompt: Indirect[str | None] = Field(None, max_length=100_000)
    """For every row that has none. The trained model's template carries it. `""` takes it out."""
    chat_template: Indirect[LocalPath | None] = None
    """A Jinja file, in place of the model's own template. The trained model carries it."""
    trust_remote_code: Inert[bool] = False
    """Lets Python code that comes with the model run."""


class Config(Section):
    """One run. Each recipe has a subclass, with its own defaults and section."""

    recipe_class: ClassVar[str] = ""  # of an installed recipe, as `package.module:Class`

    recipe: Indirect[str]
    """The recipe to run."""
    name: Inert[str | None] = None
    """Names the run. `NAME@latest` is then its newest model, and `NAME@champion` its best."""
    seed: Indirect[NonNegativeInt] = 42
    """Chooses the row order, the subsample and the adapters' start."""
    model: ModelSettings
    data: Indirect[Data]
    train: TrainSettings = Field(default_factory=TrainSettings)
    retain: Indirect[Retain | None] = None
    """Prompts on which a causal model is to stay as it was."""
    promote: Inert[Promote] = Field(default_factory=Promote)
    precompute: Inert[PrecomputeSettings] = Field(default_factory=PrecomputeSettings)
    compute: Inert[Compute] = Field(default_factory=Compute)
    store: Inert[StoreSettings] = Field(default_factory=StoreSettings)
    tracking: Inert[Tracking] = Field(default_factory=Tracking)
    schedule: Inert[CronSchedule | None] = None
    """When `vlmflow serve` starts this config by itself."""
    notify: Inert[str | None] = None
    """A Prefect block to tell of a failed run or a worse model, such as `slack-webhook/alerts`."""
    earlier_stages: Indirect[dict[str, dict[str, Any]]] = Field(default_factory=dict)
    """What `stages` is read into: the whole settings of each stage but the last, by its name."""

    @property
    def scoring(self) -> Scoring | None:
        """The `evaluate` section, in a recipe that scores answers against references."""
        return getattr(self, "evaluate", None)

    @property
    def own_functions(self) -> dict[str, tuple[str, str]]:
        """The file and the name of each function of the user's, by the setting that names it."""
        named = self.scoring and self.scoring.own_metric
        return {OWN_METRIC: named} if named else {}

    @property
    def own_servers(self) -> dict[str, str]:
        """The addresses that rows and a key are sent to, by setting."""
        return {}

    def resolved(self, scale: Scale) -> Self:
        """As a run's record holds it, so that a retry never meets another release's defaults."""
        return self.model_copy(update={"train": self.train.resolved(scale)})

    def generation_settings(self) -> dict[str, Any]:
        """The settings that the trained model must be run with, by section. It records them."""
        return {}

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
        if self.train.eval_every and not self.data.holds_out:
            raise ValueError(f"train.{NEEDS_HELD_OUT}")
        return self

    @model_validator(mode="after")
    def _check_promotion(self) -> Self:
        asked = self.promote
        is_gated = asked.when != "never" and (asked.guards or asked.export)
        if asked.gguf and not asked.export:
            raise ValueError("promote.gguf is kept in promote.export, which is not set")
        if is_gated and not (self.name and self.data.holds_out):
            raise ValueError(
                "promote needs a name, and held-out rows in data.eval or data.eval_share"
            )
        return self
