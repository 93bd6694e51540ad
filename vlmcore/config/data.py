"""The `data` section: where the rows are, and how they are read."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field, PositiveInt, model_validator

from vlmcore.config.benchmarks import BenchmarkName
from vlmcore.config.fields import Names, PathOrBucket, Section, Sources
from vlmcore.config.patterns import parse_pattern

MAX_WEIGHT = 1000


def _checked_pattern(pattern: str) -> str:
    parse_pattern(pattern)
    return pattern


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_checked_pattern)]


class Columns(Section):
    """The names of your columns, where they are not the usual ones."""

    question: str | None = Field(None, validation_alias=AliasChoices("question", "prompt"))
    """The column with the user's turn. `prompt` is another name for this key."""
    answer: str | None = Field(None, validation_alias=AliasChoices("answer", "completion"))
    """The column with the assistant's turn. `completion` is another name for this key."""
    image: str | None = None
    """The column with the image, or a list of images."""
    video: str | None = None
    """The column with the video, or a list of videos."""
    label: str | None = None
    """The column that says whether the answer is desirable."""
    system: str | None = None
    """The column with the system prompt."""
    choices: str | None = None
    """The column with a question's list of options."""
    messages: str | None = None
    """The column with a list of turns."""


class Data(Section):
    """Where the rows are, and how they are read."""

    train: Sources = Field(min_length=1)
    """Files, folders, globs, `s3://` addresses or `owner/name[@revision][:subset][:split]`."""
    eval: Sources = Field(default_factory=list)
    """Held-out rows, given in the same way."""
    eval_share: float | None = Field(None, gt=0, lt=1)
    """Holds out this share of `train`, with all rows of one image or prompt on one side."""
    weights: list[Annotated[float, Field(gt=0, le=MAX_WEIGHT)]] = Field(default_factory=list)
    """How often each source's rows occur in an epoch. Or list one as `{path: a.csv, weight: 2}`."""
    benchmark: BenchmarkName | None = None
    """Reads the rows as this benchmark's, under its usual prompt."""
    columns: Columns = Field(default_factory=Columns)
    """The columns of a plain table."""
    prompt: Pattern | None = None
    """A table's question: a fixed text, or built from columns, as in `{context}\\n{question}`."""
    answer: Pattern | None = Field(None, validation_alias=AliasChoices("answer", "completion"))
    """A table's answer, built in the same way. `completion` is another name for this key."""
    choice_answer: Literal["index_from_0", "index_from_1", "letter", "text"] | None = None
    """How an answer names one of the options. By default in any way, with an index from 0."""
    learn: Literal["all_answers", "last_answer"] = "all_answers"
    """With `last_answer`, a conversation's earlier answers are only context."""
    ignore_keys: Names = Field(default_factory=list)
    """Keys to go without, such as `context`, or `messages.reasoning_content` in a turn."""
    keep_tokens: Names = Field(default_factory=list)
    """Special tokens that stay tokens where a row has them. All others are spelled out as text."""
    boxes: Literal["pixels", "thousandths", "fractions", "as_written"] | None = None
    """What boxes in a row's text count in. By default the files must show it, or the run stops."""
    quoted: bool | None = None
    """Whether a tab-separated file puts quotes around cells. By default, its content tells."""
    image_path: Pattern | None = None
    """An image's path built from columns, as in `train2017/{image_id:012}.jpg`."""
    image_prefix: Names = Field(default_factory=list)
    """The start of image paths that `data.image_root` replaces, such as `/data/upload/`."""
    image_root: PathOrBucket | None = None
    """Where relative image paths start. By default, each data file's folder."""
    allow_urls: bool = False
    """Lets `prepare` download images that rows name by web address."""
    max_length: int = Field(4096, ge=4)
    """Tokens in a row. The model's own limit applies where it is lower."""
    limit: PositiveInt | None = None
    """Reads only the first N rows of train, and of eval."""
    max_rejected: float = Field(0.05, ge=0, le=1)
    """The share of bad rows, in train or in eval, above which the run fails."""

    @property
    def holds_out(self) -> bool:
        return bool(self.eval or self.eval_share)

    @model_validator(mode="before")
    @classmethod
    def _take_out_weights(cls, value: Any) -> Any:
        given = value.get("train") if isinstance(value, dict) else None
        sources: list[Any] = given if isinstance(given, list) else [given]
        if not any(isinstance(source, dict) for source in sources):
            return value
        sources = [s if isinstance(s, dict) else {"path": s} for s in sources]
        if value.get("weights"):
            raise ValueError("give weights in train or in weights, not in both")
        if any("path" not in source or set(source) - {"path", "weight"} for source in sources):
            raise ValueError("a source in train is a path, or as in {path: a.jsonl, weight: 2}")
        paths, weights = [s["path"] for s in sources], [s.get("weight", 1) for s in sources]
        return cls._refuse_credentials(value | {"train": paths, "weights": weights})  # type: ignore[operator]

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.eval and self.eval_share:
            raise ValueError("set eval or eval_share, not both")
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(f"{len(self.train)} sources in train have {len(self.weights)} weights")
        return self

    @model_validator(mode="after")
    def _check_sources_of_a_side(self) -> Self:
        for pattern, column in (("prompt", "question"), ("answer",) * 2, ("image_path", "image")):
            if getattr(self, pattern) and (name := getattr(self.columns, column)):
                raise ValueError(
                    f"set {pattern} or columns.{column}, not both. In {pattern}, write {{{name}}}"
                )
        return self
