"""Training in rounds: sample groups from the current policy, score them, and take a few steps."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from vlmcore.data.examples import Example
from vlmcore.errors import RowError, RunError
from vlmcore.hashing import seed_from
from vlmcore.models.base import Model
from vlmcore.steps.reinforce.groups import Group, chunks_of, figures_of, shown
from vlmcore.steps.reinforce.rewards import Rewards
from vlmcore.steps.reinforce.rollouts import Rollouts, Sample
from vlmcore.steps.reinforce.stored import StoredRound
from vlmcore.store.tables import Table
from vlmcore.train.engine import Engine
from vlmcore.train.job import Batches, TrainJob
from vlmcore.train.objective import OptimizerStep
from vlmcore.train.policy import Policy
from vlmcore.train.ranks import from_each, own_rank, rank_count
from vlmcore.train.steps import StepBuilder

_ROUNDS_SHOWN = 20
_SECONDS_UNSTORED = 60

log = logging.getLogger(__name__)


class Rounds(Batches):
    """Each rank samples and scores its share of a round's prompts alone, and then all exchange.

    A stored round is never sampled again. So a resumed run takes its steps since the checkpoint
    on the very samples of before.
    """

    _policy: Policy
    _table: Table

    def __init__(self, rollouts: Rollouts, rewards: Rewards) -> None:
        super().__init__()
        self.rollouts, self.rewards, self.method = rollouts, rewards, rollouts.method
        self.state = {"idle_rounds": 0, "has_taught": False}

    @property
    def has_ended(self) -> bool:
        return self.state["idle_rounds"] == self.method.idle_rounds

    def can_resume(self, job: TrainJob, step: int) -> bool:
        """Within a round, the weights that drew its samples are gone."""
        number, steps = self._round_of(job, step + 1)
        if steps.start > step or step == job.schedule.steps:
            return True
        stored = StoredRound(Table(job.entry), number, self.method.group)
        return all(from_each(all(map(stored.has_samples, _own_share(self._rows(job, steps))))))

    def begin(self, job: TrainJob, model: Model) -> None:
        self._policy, self._table = Policy(job, model), Table(job.entry)

    def steps(
        self, job: TrainJob, engine: Engine, builder: StepBuilder, numbers: range
    ) -> Iterator[OptimizerStep]:
        for (number, steps), wanted in groupby(numbers, lambda step: self._round_of(job, step)):
            started = time.perf_counter()
            groups = self._groups(job, engine, number, self._rows(job, steps))
            seconds = (time.perf_counter() - started) / len(steps)

            def build(step: int, groups: Any = groups, seconds: float = seconds) -> OptimizerStep:
                identities = job.examples.select(job.schedule.rows_of(step)).column("identity")
                own = [groups[identity] for identity in identities]
                built = builder.build(step, chunks_of(own, self.rollouts, builder.pack_tokens))
                figures = figures_of(own, self.rollouts, self.rewards)
                return replace(built, figures=figures, sampling_seconds=seconds)

            with ThreadPoolExecutor(1) as thread:
                for step in thread.map(build, wanted):
                    if step.number == steps[-1]:
                        self._note_the_end_of(list(groups.values()))
                    is_shown = step.number == steps[0] and self._is_shown(job, number)
                    best = max(groups.values(), key=lambda group: group.teaches)
                    yield replace(step, samples=shown(best, step.number, self.rewards) * is_shown)

    def evaluate(self, job: TrainJob, engine: Engine, builder: StepBuilder) -> dict[str, float]:
        """The rewards of greedy answers."""
        assert job.held_out is not None
        held_out = job.held_out.in_canonical_order()
        rows = list(
            map(self.rollouts.asked, held_out.select(slice(own_rank(), None, rank_count())))
        )
        groups = self._policy.now(engine, self.rollouts.draw, rows, (), engine.compute)
        own = [
            (Sample("", sample.ids, sample.is_cut), self.rewards.score(row, [sample.text])[0])
            for row, [sample] in zip(rows, groups, strict=True)
        ]
        samples, scores = zip(*(pair for theirs in from_each(own) for pair in theirs), strict=True)
        return self.rewards.figures(np.array(scores)) | self.rollouts.figures(samples)

    def _round_of(self, job: TrainJob, step: int) -> tuple[int, range]:
        """Its number and its steps, which both count from 1."""
        length = math.ceil(self.method.prompts / job.settings.batch)
        before = (step - 1) // length
        end = min((before + 1) * length, job.schedule.steps)
        return before + 1, range(before * length + 1, end + 1)

    def _rows(self, job: TrainJob, steps: range) -> list[Example]:
        """One that a round has twice gets one group."""
        rows = job.examples.select(np.concatenate([job.schedule.rows_of(step) for step in steps]))
        return [*{row["identity"]: self.rollouts.asked(row) for row in rows}.values()]

    def _groups(
        self, job: TrainJob, engine: Engine, number: int, rows: list[Example]
    ) -> dict[str, Group]:
        stored, own = StoredRound(self._table, number, self.method.group), _own_share(rows)
        missing = [row for row in own if not stored.has_samples(row)]
        for is_last_try in (False, True):  # as for a step, since a device's fault may pass
            if not any(from_each(bool(missing))):  # sharded ranks gather the weights together
                break
            try:
                groups = self._sample(job, engine, number, missing)
                if missing:
                    stored.add_samples(missing, groups)
                missing = []
            except RowError as error:
                if is_last_try:
                    raise RunError(f"{error}. Try a lower learning_rate.") from None
                log.warning("%s", error)
        found = self._scored(stored, own)
        found = {identity: x for theirs in from_each(found) for identity, x in theirs.items()}
        rules = self.rewards, self.method.max_accuracy
        return {row["identity"]: Group.of(row, *found[row["identity"]], *rules) for row in rows}

    def _scored(self, stored: StoredRound, rows: list[Example]) -> dict[str, tuple[Any, Any]]:
        """Each row's samples and rewards. A slow reward's are stored as they come."""
        found, new, stored_at = {}, [], time.monotonic()
        try:
            for row, samples in zip(rows, map(stored.samples, rows), strict=True):
                if (scores := stored.rewards(row, samples)) is None:
                    scores = self.rewards.score(row, [sample.text for sample in samples])
                    new.append((row, samples, scores))
                found[row["identity"]] = samples, scores
                if new and time.monotonic() - stored_at > _SECONDS_UNSTORED:
                    stored.add_rewards(new)
                    new, stored_at = [], time.monotonic()
        finally:
            if new:
                stored.add_rewards(new)
        return found

    def _sample(
        self, job: TrainJob, engine: Engine, number: int, rows: list[Example]
    ) -> list[list[Sample]]:
        answers, policy = range(self.method.group), self._policy
        seeds = [[seed_from(job.seed, number, row["key"], n) for n in answers] for row in rows]
        groups = policy.now(engine, self.rollouts.draw, rows, seeds, engine.compute)
        if self.method.kl_weight and rows:
            policy.at_the_start(engine, self.rollouts.add_reference, rows, groups, engine.compute)
        return groups

    def _is_shown(self, job: TrainJob, number: int) -> bool:
        rounds = self._round_of(job, job.schedule.steps)[0]
        return number == rounds or (number - 1) % math.ceil(rounds / _ROUNDS_SHOWN) == 0

    def _note_the_end_of(self, groups: Sequence[Group]) -> None:
        taught = any(group.teaches for group in groups)
        self.state = {
            "idle_rounds": 0 if taught else self.state["idle_rounds"] + 1,
            "has_taught": self.state["has_taught"] or taught,
        }
        if self.has_ended and not self.state["has_taught"]:
            figures = figures_of(groups, self.rollouts, self.rewards)
            raise RunError(
                f"no group taught anything in {self.method.idle_rounds} rounds. "
                f"{advice(figures, self.rewards.section, self.method.max_accuracy)}"
            )


def advice(figures: dict[str, float], section: str, max_accuracy: float | None) -> str:
    """For groups that teach nothing, from their figures."""
    first = next(value for name, value in figures.items() if name.startswith("reward/"))
    if figures["cut_share"] > 0.5:
        return f"Most answers are cut before they end. Raise {section}.max_new_tokens."
    if max_accuracy is not None and max_accuracy < first < 1:
        return f"The first reward is {first:.2f}. Raise {section}.max_accuracy, or add harder rows."
    if first >= 1:
        return f"The first reward is {first:.2f}: the model gets these rows right. Add harder ones."
    if first > 0:
        return f"A prompt's answers all score alike. Raise {section}.temperature or group."
    return (
        "No answer earns the first reward. Ask for its form in the prompt, add a reward for "
        f"partial answers, raise {section}.temperature, or teach the task with sft first."
    )


def _own_share(rows: list[Example]) -> list[Example]:
    return rows[own_rank() :: rank_count()]
