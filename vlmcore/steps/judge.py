"""The metric `judge`: the steps in which a model, local or behind a server, grades answers."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import nn

from vlmcore.config.evaluation import JUDGE, Decoding, Judge
from vlmcore.config.vision import VisionModelSettings
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.data.images import IMAGES_TYPE, identities
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Image, Row, Turn
from vlmcore.data.sources import DataFile
from vlmcore.errors import InputError, RowError
from vlmcore.evaluation.answers import references_of, right_replies
from vlmcore.evaluation.evaluator import Trial
from vlmcore.evaluation.grading import grade_in, grading_prompt
from vlmcore.hashing import digest
from vlmcore.models.source import Source
from vlmcore.precompute.computation import Computation
from vlmcore.precompute.job import TableJob
from vlmcore.steps.answerer import Answerer
from vlmcore.steps.evaluate import Candidate, EvalStep
from vlmcore.steps.finding import pinned_to_answer, recipe_to_answer
from vlmcore.steps.pins import resolving
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.recipe import Recipe, Step
from vlmcore.steps.server import ANSWER_SCHEMA, ServerAnswers, as_png
from vlmcore.store.tables import Value

_SETTING = "evaluate.judge"
_ASKED = pa.schema(
    [
        *(("key", pa.string()), ("tokens", pa.int32()), ("file", pa.string()), ("row", pa.int64())),
        *(("messages", pa.large_string()), ("images", IMAGES_TYPE)),
    ]
)
_IMAGE_TOKENS = 1000  # roughly, for progress and the size of a pass


def pin_judge(recipe: Recipe[Any]) -> None:
    """Look a local judge up, and check it."""
    if not (judge := recipe.config.scoring and recipe.config.scoring.judge):
        return
    if judge.server:
        return
    trusts = recipe.config.model.trust_remote_code
    settings = VisionModelSettings(
        path=judge.model, revision=judge.revision, trust_remote_code=trusts
    )
    with resolving(_SETTING):
        recipe.pins.judge, recipe.pins.files[_SETTING] = pinned_to_answer(recipe.store, settings)
        _local(recipe, judge)


def with_judge(step: Any, trials: Callable[[], Mapping[str, Trial]] | None = None) -> list[Step]:
    """A step with an `evaluator` and, if there is a judge, before it those that answer and grade.

    `trials` gives the answers as they are scored, if the step's own does not.
    """
    recipe = step.recipe
    if not (judge := recipe.config.scoring and recipe.config.scoring.judge):
        return [step]
    own = "" if step.name == "evaluate" else f"{step.name}_"
    generate = _Generate(recipe, f"{own}generate", step, reads=step.reads, rows=step.rows)
    grades = _Grades(step, generate, trials or step.trials, judge, own + JUDGE)

    def evaluator() -> Any:
        return replace(step.evaluator(), grades=grades)

    return [generate, grades.step, replace(step, reads=[grades.step], evaluator=evaluator)]


@dataclass
class _Generate(EvalStep):
    """Fills a later step's tables of answers."""

    of: EvalStep

    @property
    def on_devices(self) -> bool:
        return self.of.on_devices

    def candidates(self) -> dict[str, Candidate]:
        return self.of.candidates()

    def tables(self) -> dict[str, TableJob]:
        return self.of.tables()

    def results(self) -> None:
        return None


@dataclass
class _Grades:
    """Each answer's, from the table of the judge's replies. An unreadable one is NaN."""

    of: Any
    generate: Step
    trials: Callable[[], Mapping[str, Trial]]
    judge: Judge
    name: str

    @property
    def step(self) -> Precompute:
        recipe, judge = self.of.recipe, self.judge

        def compute() -> Computation:
            if not (server := judge.server):
                return _LocalReplies(_local(recipe, judge)[1])
            own = judge.max_new_tokens, 0, 0, recipe.pins.session
            return ServerAnswers(server, "evaluate.judge", *own, needs_text=False)

        return Precompute(
            recipe,
            self.name,
            reads=[self.generate],
            rows=lambda: {"eval": self._rows},
            model=None if judge.server else lambda: _local(recipe, judge)[0],
            compute=compute,
            like_base=False,
        )

    def check(self, rows: Examples) -> None:
        sees = bool(self.judge.server) or _local(self.of.recipe, self.judge)[1].takes_images
        for row in rows:
            if any(image.get("clip") for image in row.get("images") or ()):
                raise InputError(f"{_SETTING}: {origin(row)} has a video, which no judge is shown")
            if row.get("images") and not sees:
                raise InputError(f"{_SETTING}: it takes no image, and {origin(row)} has one")

    def __call__(self, row: Example, reply: str) -> float:
        return self._by_answer.get(_place(row, reply), math.nan)

    @cached_property
    def _by_answer(self) -> dict[str, float]:
        job = self.step.job()
        replies = {key: job.table[key] for key in job.examples.column("key")}  # less failed rows
        grades = {key: None if x["cut"] else grade_in(x["answer"]) for key, x in replies.items()}
        found = {place: grades.get(asked["key"]) for place, asked in self._asked.items()}
        return {place: grade for place, grade in found.items() if grade is not None}

    @cached_property
    def _rows(self) -> Examples:
        return Examples.of(pa.Table.from_pylist([*self._asked.values()], _ASKED))

    @cached_property
    def _asked(self) -> dict[str, Example]:
        found = {}
        for row, reply in self._answers():
            images = row.get("images") or []
            own = row["question"], right_replies(row), reply, bool(images)
            prompt = grading_prompt(self.judge.rubric, *own)
            found[_place(row, reply)] = {
                "key": digest([prompt, identities(images)]),
                "tokens": len(prompt) // 3 + _IMAGE_TOKENS * len(images),
                "messages": json.dumps([["user", [*(None for _ in images), prompt]]]),
                "images": images,
                **{name: row[name] for name in ("file", "row")},
            }
        return found

    def _answers(self) -> Iterator[tuple[Example, str]]:
        if not (trials := self.trials()):
            return
        evaluator = self.of.evaluator()
        for rows, values in trials.values():
            for row, value in zip(rows, values, strict=True):
                yield from ((row, reply) for reply in evaluator.replies(value))


@dataclass(frozen=True)
class _LocalReplies(Computation):
    """Prompts are encoded here, since the answers in them are not known in `prepare`."""

    name = "grades"
    version = 1
    schema = ANSWER_SCHEMA

    answerer: Answerer

    @property
    def settings(self) -> dict[str, Any]:
        return self.answerer.settings | {"prompts": digest(self.answerer.description)}

    def load(self, source: Source, dtype: str, merge: bool) -> nn.Module:
        return self.answerer.load(source, dtype, merge)

    def weight_bytes(self, source: Source, dtype: str) -> int:
        return self.answerer.weight_bytes(source, dtype)

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        prompts = {n: prompt for n, row in enumerate(examples) if (prompt := self._prompt(row))}
        found = self.answerer.compute(model, [*prompts.values()], pack_tokens)
        replies = dict(zip(prompts, found, strict=True))
        return [replies.get(n, {"answer": "", "cut": True}) for n in range(len(examples))]

    def _prompt(self, row: Example) -> Example | None:
        """None for one that is too long for the judge, which then has no grade."""
        [[_, [*_, text]]] = json.loads(row["messages"])
        turn = Turn("user", (*(Image(as_png(image)) for image in row["images"]), text))
        try:
            return self.answerer.prompt(Row((turn,)), Place(DataFile(Path(), ""), 1))
        except RowError:
            return None


def _local(recipe: Recipe[Any], judge: Judge) -> tuple[Source, Answerer]:
    assert recipe.pins.judge
    own = recipe_to_answer(recipe.store, recipe.pins.judge, recipe.pins.files[_SETTING])
    data = own.config.data.model_copy(update={"max_length": sys.maxsize, "boxes": "as_written"})
    return own.base, own.answerer(data, Decoding(max_new_tokens=judge.max_new_tokens))


def _place(row: Example, reply: str) -> str:
    return digest([origin(row), row["question"], references_of(row), reply])
