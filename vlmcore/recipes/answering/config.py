"""Settings of `predict` and `evaluate`."""

import warnings
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from vlmcore.config.benchmarks import BENCHMARKS, benchmark_at
from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding, Scoring
from vlmcore.config.fields import LocalPath, Sources, absolute, as_list, is_address
from vlmcore.config.keys import Indirect, Inert
from vlmcore.config.promotion import Promote
from vlmcore.config.run import Config
from vlmcore.config.server import ModelOrServer, Requests, Server
from vlmcore.config.train import TrainSettings
from vlmcore.config.vision import VisionModelSettings

OUT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


class AnswerData(Data):
    """The rows to answer, and how they are read."""

    train: ClassVar[list[str]] = []  # type: ignore[misc]
    weights: ClassVar[list[float]] = []  # type: ignore[misc]
    eval_share: ClassVar[None] = None  # type: ignore[misc]

    eval: Sources = Field(min_length=1)
    """The rows: files, folders, globs (also `s3://`), hub data sets, or a benchmark's hub name."""


with warnings.catch_warnings(action="ignore"):  # `schema` was also a method in pydantic 1

    class Asking(Decoding):
        """How answers are generated, by a local model or a server."""

        schema: Indirect[LocalPath | None] = None  # type: ignore[assignment]
        """A file with a JSON Schema, under which every answer is then valid."""
        server: Indirect[Requests] = Field(default_factory=Requests)


class AnswerConfig(Config):
    """The config of a recipe that only answers."""

    train: ClassVar[TrainSettings] = TrainSettings()  # type: ignore[misc]
    retain: ClassVar[None] = None  # type: ignore[misc]
    promote: ClassVar[Promote] = Promote(when="never")  # type: ignore[misc]

    model: VisionModelSettings
    data: AnswerData

    @property
    def decoding(self) -> Asking:
        return getattr(self, self.recipe)

    @property
    def models(self) -> dict[str, str]:
        """Each model's path, by the setting that names it."""
        return {"model.path": self.model.path}

    @property
    def servers(self) -> dict[str, Server]:
        """Those of `models` that are behind one."""
        own = self.decoding.server.model_dump()
        revisions = {"model.path": self.model.revision}
        return {
            setting: Server.named(name, revision=revisions.get(setting), **own)
            for setting, name in self.models.items()
            if is_address(name)
        }

    @property
    def own_servers(self) -> dict[str, str]:
        return {setting: server.url for setting, server in self.servers.items()}

    @model_validator(mode="before")
    @classmethod
    def _as_its_benchmark_is_run(cls, value: Any, info: ValidationInfo) -> Any:
        """What the config leaves out is as is usual for the benchmark that it names."""
        recipe = cls.model_fields["recipe"].default
        if not isinstance(value, dict) or not isinstance(data := value.get("data"), dict):
            return value
        if not isinstance(own := value.get(recipe) or {}, dict):
            return value
        named, sources = None, as_list(data.get("eval"))
        if isinstance(sources, list) and len(sources) == 1 and isinstance(sources[0], str):
            named = benchmark_at(sources[0])
            named = None if named and Path(absolute(sources[0], info)).exists() else named
        if named and ":" not in sources[0]:
            data = data | {"eval": f"{sources[0].strip()}:{named.split}"}
        data = {"benchmark": named.name} | data if named else data
        if not (benchmark := BENCHMARKS.get(str(data.get("benchmark")))):
            return value | {"data": data}
        usual: dict[str, Any] = {}
        if recipe == "evaluate":
            usual = {} if own.get("judge") else {"metric": benchmark.metric}
            usual |= {"by": benchmark.by} if named else {}
        boxes = {"boxes": "pixels"} if benchmark.metric == "iou" else {}
        return value | {"data": boxes | data, recipe: usual | own}


class Predict(Asking):
    """Where the answers go, and how they are generated."""

    out: Inert[LocalPath]
    """The file to write: `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet`."""

    @field_validator("out")
    @classmethod
    def _check_suffix(cls, path: str) -> str:
        if Path(path).suffix.lower() not in OUT_SUFFIXES:
            raise ValueError(f"should end in one of {', '.join(OUT_SUFFIXES)}")
        return path


class PredictConfig(AnswerConfig):
    """Writes each row again, with a model's answer as `prediction`."""

    recipe: Literal["predict"] = "predict"
    predict: Predict


class EvaluatedModel(VisionModelSettings):
    """The first model to score. With none, the rows' own predictions are scored."""

    path: ModelOrServer | None = None  # type: ignore[assignment]
    """The model that others are set against. With none, the rows' `prediction` is scored."""


class EvaluateSettings(Asking, Scoring):
    """Further models, and how answers are generated and scored."""

    models: Indirect[Annotated[list[ModelOrServer], BeforeValidator(as_list)]] = Field(
        default_factory=list
    )
    """More models to score on the same rows. The rest of `model` applies to them too."""


class EvaluateConfig(AnswerConfig):
    """Scores models' answers to the same rows, with intervals."""

    recipe: Literal["evaluate"] = "evaluate"
    model: EvaluatedModel = Field(default_factory=EvaluatedModel)
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)

    @property
    def models(self) -> dict[str, str]:
        others = {f"evaluate.models[{n}]": path for n, path in enumerate(self.evaluate.models)}
        return ({"model.path": self.model.path} if self.model.path else {}) | others

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        if self.model.revision and not self.model.path:
            raise ValueError("model.revision is that of model.path, which is not set")
        return self
