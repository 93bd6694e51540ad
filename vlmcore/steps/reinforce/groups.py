"""A prompt's answers with their rewards, and what a step makes of some such groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from vlmcore.data.examples import Example, origin
from vlmcore.kernels.grpo import advantages
from vlmcore.steps.reinforce.rewards import Rewards
from vlmcore.steps.reinforce.rollouts import Rollouts, Sample

_LONGEST_TEXT_SHOWN = 2000


@dataclass(frozen=True)
class Group:
    """One prompt's samples, and how much better than the others each is."""

    row: Example
    samples: list[Sample]
    scores: np.ndarray  # [answers, rewards]
    advantages: list[float]
    is_kept: bool  # by `max_accuracy`

    @classmethod
    def of(
        cls, row: Example, samples: list[Sample], found: Any, rewards: Rewards, most: float | None
    ) -> "Group":
        scores = np.array(found)
        own = advantages(torch.from_numpy(rewards.totals(scores))).tolist()
        return cls(row, samples, scores, own, most is None or 0 < fmean(scores[:, 0]) <= most)

    @property
    def teaches(self) -> bool:
        return self.is_kept and any(self.advantages)


def chunks_of(groups: Sequence[Group], rollouts: Rollouts, pack_tokens: int) -> list[Example]:
    """A step's rows for `GrpoObjective`. Equal answers pass once, with all their shares."""
    kept, chunks = [group for group in groups if group.is_kept], []
    # Without a reference to hold to, a group that ties has no gradient.
    for group in (own for own in kept if own.teaches or rollouts.method.kl_weight):
        share, credit = 1 / (len(kept) * len(group.samples)), dict[Any, tuple[float, float]]()
        counts = Counter(tuple(sample.ids) for sample in group.samples)
        for sample, advantage in zip(group.samples, group.advantages, strict=True):
            credit[tuple(sample.ids)] = advantage, share * counts[tuple(sample.ids)]
        chunks += rollouts.chunks(group.row | {"credit": credit}, group.samples, pack_tokens)
    return chunks


def figures_of(groups: Sequence[Group], rollouts: Rollouts, rewards: Rewards) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    return {
        "loss": 0.0,  # unless something is trained on
        **rewards.figures(np.concatenate([group.scores for group in groups])),
        **rollouts.figures(samples),
        "entropy": fmean(sample.entropy for sample in samples),
        "idle_share": fmean(not group.teaches for group in groups),
    }


def shown(group: Group, step: int, rewards: Rewards) -> list[dict[str, Any]]:
    """As rows of a table, with the best answer first."""
    row, totals = group.row, rewards.totals(group.scores).tolist()
    asked = {"step": step, "row": origin(row), "question": row["question"][:_LONGEST_TEXT_SHOWN]}
    return [
        asked
        | {"reference": row["answer"][:_LONGEST_TEXT_SHOWN]}
        | {"answer": group.samples[n].text[:_LONGEST_TEXT_SHOWN]}
        | {"reward": totals[n], "advantage": group.advantages[n]}
        | {
            f"reward/{name}": x
            for name, x in zip(rewards.parts, group.scores[n].tolist(), strict=True)
        }
        for n in sorted(range(len(totals)), key=lambda n: -totals[n])
    ]
