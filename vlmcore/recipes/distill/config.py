"""Settings of the `distill` recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from vlmcore.config.evaluation import Scoring
from vlmcore.config.fields import Section, is_address
from vlmcore.config.keys import Indirect, Inert, Keyed
from vlmcore.config.methods import SftTrain
from vlmcore.config.server import NamedServer, as_server_section
from vlmcore.config.vision import VisionConfig, VisionModelSettings

Teacher = Annotated[
    VisionModelSettings | None,
    BeforeValidator(
        lambda value: {"path": value} if isinstance(value, str) else value,
        json_schema_input_type=str | VisionModelSettings | None,
    ),
]


class DistillTrain(SftTrain):
    """The batch, the length of training and the optimizer."""

    figures = ("loss", "kl", "top_token_agreement")


class Distill(Section):
    """The teacher, and what is learned from it."""

    teacher: Indirect[Teacher] = None
    """The frozen model to learn from: its path, or a section with the keys of `model`."""
    answers: Indirect[Literal["data", "teacher", "student"]] = "data"
    """Who writes each row's last answer, so that rows need none. `student` is on-policy."""
    rounds: Indirect[int] = Field(1, ge=1, le=32)
    """With `answers: student`: how often it answers, is corrected and trains."""
    top_k: Keyed[NonNegativeInt | Literal["all"]] = 32
    """The teacher's likeliest tokens to learn at each target. `all` is exact, and 0 is its text."""
    temperature: Keyed[PositiveFloat] = 1.0
    """Softens both distributions. The divergence is multiplied by its square."""
    ce_weight: Keyed[NonNegativeFloat] = 0.0
    """The weight of the answer's own cross-entropy."""
    online: Inert[bool] = False
    """Holds the teacher in each training rank, and stores nothing for the training rows."""
    server: Indirect[NamedServer] = None
    """Where the teacher's answers come from, in place of its weights. It implies those answers."""
    answer_temperature: Indirect[NonNegativeFloat] = 0.0
    """Of the answers that the teacher writes. 0 is greedy."""
    max_new_tokens: Indirect[PositiveInt] = 256
    """The longest answer, of the teacher and in evaluation."""
    generate: Indirect[bool] = True
    """Whether evaluation also has each model answer the held-out rows that can be scored."""
    allow_weak_teacher: Inert[bool] = False
    """Goes on without first making sure that the teacher beats the student on those rows."""

    @model_validator(mode="before")
    @classmethod
    def _a_server_gives_text(cls, value: Any) -> Any:
        if isinstance(value, dict) and is_address(address := value.get("teacher", "")):
            if not (asking := value.get("server")):
                value = value | {"server": address, "teacher": None}
            elif isinstance(asking, dict) and "url" not in asking:
                value = value | {"server": as_server_section(address) | asking, "teacher": None}
        if not isinstance(value, dict) or not value.get("server"):
            return value
        return {"answers": "teacher"} | ({} if value.get("teacher") else {"top_k": 0}) | value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.teacher or self.server):
            raise ValueError("set teacher, or a server that writes the answers")
        if self.server and self.answers != "teacher":
            raise ValueError("a server only writes answers, so it needs answers: teacher")
        if self.top_k and not self.teacher:
            raise ValueError("top_k needs the teacher's weights. Set teacher, or top_k: 0")
        if not self.top_k and self.answers != "teacher":
            raise ValueError("top_k: 0 learns text alone, so it needs answers: teacher")
        if self.rounds > 1 and self.answers != "student":
            raise ValueError("rounds are of the student's own answers, so set answers: student")
        if not self.top_k and (self.online or self.ce_weight or self.temperature != 1):
            raise ValueError("online, ce_weight and temperature need a top_k above 0")
        if not self.top_k and self.teacher and self.server:
            raise ValueError("with a server and top_k: 0, teacher would not be used")
        return self


class DistillConfig(VisionConfig):
    """Distillation: a small model learns a large one's distributions, which are stored once."""

    recipe: Literal["distill"] = "distill"
    train: DistillTrain = Field(default_factory=DistillTrain)
    distill: Distill
    evaluate: Scoring = Field(default_factory=Scoring)

    @property
    def own_servers(self) -> dict[str, str]:
        return {"distill.server.url": self.distill.server.url} if self.distill.server else {}

    @model_validator(mode="after")
    def _check_figures(self) -> Self:
        if self.evaluate.metric and not self.distill.generate:
            raise ValueError("evaluate.metric scores answers, so it needs distill.generate")
        if not self.distill.top_k and self.train.chooses_by not in (None, "loss"):
            raise ValueError("train.keep_best: with distill.top_k: 0, there is only the loss")
        return self
