"""Which rows make up each optimizer step, and at what learning rate. Steps count from 1."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from vlmcore.config.train import Interval, TrainSettings
from vlmcore.hashing import seed_from
from vlmcore.kernels.masks import splitmix_keys

_LEAST_RUN, _IMAGES_A_STEP = 4, 4


@lru_cache(maxsize=2)
def shuffled(count: int, *seed: int | str) -> np.ndarray:
    """A permutation of `range(count)`. Unlike a library's, it stays the same across versions."""
    return np.argsort(splitmix_keys(seed_from(*seed), count), kind="stable")


@dataclass(frozen=True)
class Schedule:
    """A training's steps, from its settings, its rows and the seed."""

    settings: TrainSettings  # resolved
    rows: int
    seed: int
    weights: np.ndarray | None = None  # [rows], how often each occurs in an epoch
    groups: np.ndarray | None = None  # [rows]. Those of one group come in runs.

    @property
    def rows_per_epoch(self) -> int:
        return self.rows if self.weights is None else sum(count for _, count in self._quotas)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows_per_epoch / self.settings.batch)

    @property
    def steps(self) -> int:
        epochs, limit = self.settings.epochs, self.settings.max_steps
        by_epochs = epochs and math.ceil(round(epochs * self.steps_per_epoch, 6))
        return max(1, int(min(count for count in (by_epochs, limit) if count is not None)))

    @property
    def passes(self) -> float:
        """How often a row is trained on, on average."""
        return self.steps / self.steps_per_epoch * self.rows_per_epoch / self.rows

    @property
    def saves(self) -> int:
        return math.ceil(self.steps / self._steps_in(self.settings.save_every))

    def rows_of(self, step: int) -> np.ndarray:
        """An epoch's last step takes the rows that are left, however few."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        size = self.settings.batch
        if epoch not in self._order:
            self._order.clear()
            self._order[epoch] = self._rows_in(epoch)
        return self._order[epoch][within * size : (within + 1) * size]

    def is_due(self, step: int, every: Interval | None) -> bool:
        return every is not None and step % self._steps_in(every) == 0

    @property
    def peak_factor(self) -> float:
        settings = self.settings
        power = {"none": 0, "sqrt": 0.5, "linear": 1}[settings.scale_learning_rate]
        return (settings.batch / settings.reference_batch) ** power

    def rate_factor(self, step: int) -> float:
        """What the configured rates are multiplied by. No step is wasted on a rate of 0."""
        settings, peak = self.settings, self.peak_factor
        warmup = settings.warmup_steps
        if warmup is None:
            warmup = math.ceil(round(settings.warmup_ratio * self.steps, 6))
        if step <= warmup:
            return peak * step / warmup
        progress = (step - 1 - warmup) / (self.steps - warmup)
        falls = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        floor = settings.min_lr_ratio
        return peak * (floor + (1 - floor) * falls.get(settings.schedule, 1.0))

    @cached_property
    def _order(self) -> dict[int, np.ndarray]:
        """The rows of the epoch that was last asked for."""
        return {}

    def _rows_in(self, epoch: int) -> np.ndarray:
        places = shuffled(self.rows_per_epoch, self.seed, epoch)
        rows = places if self.weights is None else self._rows_at(places, epoch)
        if self.groups is None:
            return rows
        # A longer run would save little more, and leave a step with few images to learn from.
        longest = max(_LEAST_RUN, self.settings.batch // _IMAGES_A_STEP)
        groups = self.groups[rows] + self.rows * _earlier_alike(rows)  # a row's repeats stay apart
        runs = np.stack([groups, _earlier_alike(groups) // longest], 1)
        _, firsts, own = np.unique(runs, axis=0, return_index=True, return_inverse=True)
        lots = splitmix_keys(seed_from(self.seed, epoch, "runs"), len(rows))
        return rows[np.argsort(lots[firsts[own]], kind="stable")]

    @cached_property
    def _quotas(self) -> list[tuple[np.ndarray, int]]:
        """The rows of each weight, shuffled, and how many of them an epoch takes."""
        assert self.weights is not None
        quotas = []
        for weight in np.unique(self.weights):
            rows = np.flatnonzero(self.weights == weight)
            count = max(1, round(weight * len(rows)))
            quotas.append((rows[shuffled(len(rows), self.seed, "weight")], count))
        return quotas

    def _rows_at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        """Each epoch goes on where the last one stopped, so that every row gets its turn."""
        found, start = np.empty_like(places), 0
        for rows, count in self._quotas:
            own = (start <= places) & (places < start + count)
            found[own] = rows[(epoch * count + places[own] - start) % len(rows)]
            start += count
        return found

    def _steps_in(self, interval: Interval) -> int:
        return self.steps_per_epoch if interval == "epoch" else interval


def _earlier_alike(values: np.ndarray) -> np.ndarray:
    """For each, how many equal ones precede it."""
    order, counts = np.argsort(values, kind="stable"), np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
