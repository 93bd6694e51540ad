"""Turns a step's rows into one rank's packs, ahead of the step."""

import os
import pickle
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from vlmcore.data.examples import Example, Examples
from vlmcore.data.packing import image_of, pack_for_ranks
from vlmcore.errors import VlmflowError
from vlmcore.lifeline import exit_with_owner
from vlmcore.train.objective import Objective, OptimizerStep, Piece

_ROOMY_SHARED_MEMORY = 32 * 2**30


@dataclass(frozen=True)
class StepBuilder:
    """One rank's share of each step."""

    objective: Objective
    pack_tokens: int
    padded: bool
    rank: int
    ranks: int
    workers: int

    def build(self, number: int, examples: Iterable[Example]) -> OptimizerStep:
        rows = list(examples)
        parts = range(self.objective.pieces)
        pieces = [Piece(row, slot, part) for slot, row in enumerate(rows) for part in parts]
        lengths = [piece.example["tokens"] for piece in pieces]
        images = [image_of(piece.example) for piece in pieces]
        mine = pack_for_ranks(lengths, self.pack_tokens, self.ranks, self.padded, images)[self.rank]
        packs = [self.objective.collate([pieces[i] for i in indexes], number) for indexes in mine]
        return OptimizerStep(number, rows, packs)

    def ahead(
        self, examples: Examples, plan: Sequence[tuple[int, np.ndarray]]
    ) -> Iterator[OptimizerStep]:
        """The steps of `plan`, which holds each one's number and rows."""
        # Tensors leave a worker through /dev/shm, which in a container can be smaller than one
        # step's pixels. As bytes they take the pipe, which is slower.
        by_pipe = self.workers > 0 and shutil.disk_usage("/dev/shm").free < _ROOMY_SHARED_MEMORY
        owner = os.getpid()
        loader = DataLoader(
            _Steps(self, examples, plan),
            batch_size=None,
            collate_fn=pickle.dumps if by_pipe else _as_it_is,
            num_workers=self.workers,
            prefetch_factor=1 if self.workers else None,
            multiprocessing_context="fork" if self.workers else None,
            # A killed rank's loader would wait for ever to hand over its last step.
            worker_init_fn=lambda _: exit_with_owner(owner),
            generator=torch.Generator(),  # it would otherwise draw from dropout's generator
        )
        for step in map(pickle.loads, loader) if by_pipe else loader:
            if isinstance(step, VlmflowError):
                raise step
            yield step


@dataclass
class _Steps(Dataset[OptimizerStep | VlmflowError]):
    builder: StepBuilder
    examples: Examples
    plan: Sequence[tuple[int, np.ndarray]]

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> OptimizerStep | VlmflowError:
        number, rows = self.plan[index]
        try:
            return self.builder.build(number, self.examples.select(rows))
        except VlmflowError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


def _as_it_is(step: object) -> object:
    return step
