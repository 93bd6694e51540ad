"""A run's greedy answers in the tables of `evaluate` and `predict`: cut ones are finished there,
and whole ones are stored there, so that those commands need not write them again."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from vlmcore.config.evaluation import Decoding
from vlmcore.data.examples import Example, Examples
from vlmcore.data.images import identities
from vlmcore.evaluation.evaluator import Trial
from vlmcore.hashing import digest
from vlmcore.precompute.computation import Computation
from vlmcore.precompute.job import TableJob
from vlmcore.steps.answerer import Answerer, VisionAnswerer
from vlmcore.steps.recipe import Recipe

_, _PLAIN, _THINKING = Answerer.rooms
_FEWEST_ROWS = 6  # that can show a change


@dataclass(frozen=True)
class Finishing:
    """Of one model's answers, in a filled table whose computation has an `answer_limit`."""

    recipe: Recipe[Any]
    job: TableJob
    failed: Collection[str]  # keys of rows that could not be answered again

    @cached_property
    def longer(self) -> TableJob | None:
        """The rows whose answers were cut, under a limit that suits them and the model."""
        rows, values = self._trial
        cut = [(rows[n], own["answer"]) for n, own in enumerate(values) if own.get("cut")]
        cut = [(row, text) for row, text in cut if self._key(row) not in self.failed]
        if not (cut and self._could_turn_the_verdict):
            return None
        answerer = self._answerer(None)
        # A template may open the thought itself, at the end of the prompt.
        said = (answerer.preview(self._prompt(row)[-8:]) + text for row, text in cut)
        limit = _THINKING if any("<think>" in text for text in said) else _PLAIN
        tokenizer = answerer.encoder.processing.tokenizer
        longest = max(len(tokenizer.encode(row["answer"])) for row, _ in cut)
        while limit < 2 * longest:
            limit *= 2
        if limit <= self._limit:
            return None
        return self._job(limit, [row for row, _ in cut])

    @property
    def final_limit(self) -> int | None:
        return (self.longer or self.job).computation.answer_limit

    def finished(self) -> Trial:
        rows, values = self._trial
        if not (longer := self.longer):
            return self._trial
        keys = (own.get("cut") and self._key(rows[n]) for n, own in enumerate(values))
        return Trial(
            rows,
            [
                own | longer.table[key] if key and key not in self.failed else own
                for own, key in zip(values, keys, strict=True)
            ],
        )

    def share(self) -> None:
        """Under the run's own limit, and those that ended under the default one."""
        longest = int(self._trial.rows.column("prompt_length").max())
        if self._answerer(self._limit).room(longest) < self._limit:
            return  # the model's last position may have ended an answer, which `cut` does not say
        keys = list(map(self._key, self._trial.rows))
        first = dict(zip(keys, self._trial.values, strict=True))
        whole = zip(keys, self.finished().values, strict=True)
        ended = {key: own for key, own in whole if own.get("cut") is False}
        for limit, values in ((self._limit, first), (None, ended)):
            job = self._job(limit, [])
            if new := {k: own for k, own in values.items() if "cut" in own and k not in job.table}:
                job.table.write(new, job.computation.schema)

    @cached_property
    def _trial(self) -> Trial:
        return Trial.of(self.job)

    @property
    def _could_turn_the_verdict(self) -> bool:
        """Not if too few rows will count. One that has a training row's key will not."""
        train, held_out = (self.recipe.prepared[split].examples for split in ("train", "eval"))
        return len(held_out.keys.distinct(but_not_in=train.keys)) >= _FEWEST_ROWS

    @property
    def _limit(self) -> int:
        assert self.job.computation.answer_limit
        return self.job.computation.answer_limit

    def _answerer(self, limit: int | None) -> VisionAnswerer:
        found = self.recipe.answerer(self.recipe.config.data, Decoding(max_new_tokens=limit))
        assert isinstance(found, VisionAnswerer)
        return found.reading(self.job.features) if self.job.features else found

    def _job(self, limit: int | None, rows: Iterable[Example]) -> TableJob:
        return self._job_of(self._answerer(limit), self._prompts(rows))

    def _job_of(self, computation: Computation, rows: Examples) -> TableJob:
        own, recipe = self.job, self.recipe
        found = TableJob.of(
            recipe.store, computation, own.source, own.dtype, rows, own.merge, recipe.code
        )
        return replace(own, computation=computation, examples=rows, table=found.table)

    def _prompts(self, rows: Iterable[Example]) -> Examples:
        known = self.job.examples.table.schema
        columns = [*map(known.field, ("key", "tokens", "file", "row", "images"))]
        schema = pa.schema([*columns, ("prompt_ids", pa.list_(pa.int32()))])
        prompts = [
            row
            | {"key": self._key(row), "tokens": len(ids := self._prompt(row)), "prompt_ids": ids}
            for row in rows
        ]
        return Examples.of(pa.Table.from_pylist(prompts, schema))

    def _prompt(self, row: Example) -> list[int]:
        return row.get("prompt_ids") or row["input_ids"][: row["prompt_length"]]

    def _key(self, row: Example) -> str:
        """As `asking` has it."""
        return digest([self._prompt(row), identities(row["images"])])
