"""One rank's part in saving a checkpoint, and in choosing the one to resume from."""

import logging
import os
from functools import partial
from typing import Any

import psutil

from vlmcore.errors import DamagedError
from vlmcore.hardware import GIB, host_memory
from vlmcore.store.background import Background
from vlmcore.store.checkpoints import BEST, WEIGHTS, Checkpoint, Share
from vlmcore.store.files import TEMPORARY, refresh_listing, remove
from vlmcore.store.tensor_files import TensorPiece
from vlmcore.train.engine import Engine
from vlmcore.train.job import TrainJob
from vlmcore.train.ranks import from_each, own_rank, rank_count

# Of a rank's part of a checkpoint. On a CPU the copy would take the memory that training uses.
_LARGEST_SNAPSHOT, _LARGEST_ON_CPU = 8 * GIB, GIB // 8

log = logging.getLogger(__name__)


def find_checkpoint(job: TrainJob) -> Checkpoint | None:
    """The newest whole one. Each rank checks some of its files, and rank 0 clears away the rest."""
    share, steps = Share(own_rank(), rank_count()), []
    if share.rank == 0:
        job.entry.create()
        for leftover in list(job.entry.folder.rglob(f"{TEMPORARY}*")):
            remove(leftover)
        steps = [checkpoint.step for checkpoint in job.checkpoints.all()]
    newest_first = map(job.checkpoints.at, reversed(from_each(steps)[0]))
    whole = (checkpoint for checkpoint in newest_first if _is_whole(checkpoint, share))
    usable = (own for own in whole if own.can_resume(job.schedule.steps))
    found = next((own for own in usable if job.batches.can_resume(job, own.step)), None)
    if share.rank == 0:
        job.curves.keep(lambda entry: entry["step"] <= (found.step if found else 0))
    return found


def _is_whole(checkpoint: Checkpoint, share: Share) -> bool:
    refresh_listing(checkpoint.folder)
    damage = None
    try:
        checkpoint.check(share)
    except DamagedError as error:
        damage = str(error)
    if (damage := next(filter(None, from_each(damage)), None)) and share.rank == 0:
        log.warning("%s. Training goes back to before this checkpoint.", damage)
        remove(checkpoint.folder)
    return not damage


class Saver(Background):
    """Without `prune`, old checkpoints are left to a mirror, which first uploads them."""

    def __init__(self, job: TrainJob, engine: Engine, prune: bool, saved_step: int) -> None:
        super().__init__()
        self._job, self._engine, self._prunes, self.saved_step = job, engine, prune, saved_step

    def save(self, step: int, best_step: int, is_last: bool, fields: dict[str, Any]) -> None:
        """A part that the host has room to copy is written while training goes on."""
        engine, copied = self._engine, {}
        pieces = {kind: engine.pieces(kind) for kind in (WEIGHTS, *engine.moments)}
        self.wait()
        if 0 < best_step < step:
            from_each(None)  # so the checkpoint before this one is in its place
            # The model is written from the last checkpoint's weights.
            copied[WEIGHTS if is_last else BEST] = self._job.checkpoints.at(self.saved_step)
        self.saved_step = step
        pieces = {kind: own for kind, own in pieces.items() if kind not in copied}
        size = sum(own.values.nbytes for named in pieces.values() for own in named.values())
        largest = _LARGEST_ON_CPU if engine.device.type == "cpu" else _LARGEST_SNAPSHOT
        if is_last or size > min(_spare_bytes() // 4, largest):
            self._write(step, pieces, copied, fields)
        else:
            pieces = {kind: _snapshot(own) for kind, own in pieces.items()}
            self.start(partial(self._write, step, pieces, copied, fields))

    def _write(self, step: int, pieces: Any, copied: Any, fields: dict[str, Any]) -> None:
        checkpoints, share = self._job.checkpoints, Share(self._engine.rank, self._engine.ranks)
        if not checkpoints.write(step, pieces, fields, share, copied):
            return
        if self._prunes:
            checkpoints.prune(step, self._job.settings.keep_checkpoints)
        else:
            checkpoints.make_room(step)


def _spare_bytes() -> int:
    """For this rank, beside the node's others, and within a scheduler's limit."""
    ranks, own = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), psutil.Process().memory_info()
    within_limit = host_memory() // ranks - (own.rss - own.shared)
    return min(psutil.virtual_memory().available // ranks, within_limit)


def _snapshot(pieces: dict[str, TensorPiece]) -> dict[str, TensorPiece]:
    return {name: x._replace(values=x.values.to("cpu", copy=True)) for name, x in pieces.items()}
