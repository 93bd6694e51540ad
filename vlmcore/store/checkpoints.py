"""Checkpoints: float32 weights and Adam's moments, by the model's own parameter names.

Each rank writes the pieces that it holds. A piece is a range of a tensor's numbers under every
strategy, so any strategy and device count can resume what another wrote.
"""

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from vlmcore.errors import DamagedError
from vlmcore.store.files import (
    MANIFEST,
    TEMPORARY,
    check_file,
    entries,
    publish,
    read_manifest,
    refresh_listing,
    remove,
    size_of,
    sync,
    write_manifest,
)
from vlmcore.store.journal import Journal
from vlmcore.store.leases import Lease

if TYPE_CHECKING:  # `store gc` and `verify` come through here, and need no torch
    from torch import Tensor

    from vlmcore.store.deferred import Deferred
    from vlmcore.store.tensor_files import TensorPiece

WEIGHTS = "weights"
BEST = "best"  # under `train.keep_best`, an earlier step's weights
MOMENTS = ("exp_avg", "exp_avg_sq")
RESUMABLE = 2  # checkpoints with optimizer state, so that damage to the newest costs little
Name = TypeVar("Name", str, Path)

log = logging.getLogger(__name__)


class Share(NamedTuple):
    """Which of the ranks that divide a checkpoint's work this one is."""

    rank: int = 0
    ranks: int = 1

    def of(self, names: list[str]) -> list[str]:
        return names[self.rank :: self.ranks]


ALONE = Share()


class Checkpoint:
    """The folder of one saved step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.folder / MANIFEST)

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    @property
    def has_optimizer_state(self) -> bool:
        return any(name.startswith(MOMENTS[0]) for name in self.manifest["files"])

    def can_resume(self, last_step: int) -> bool:
        return self.has_optimizer_state or self.manifest.get("is_last", self.step == last_step)

    def check(self, share: Share) -> None:
        for name in share.of([*self.manifest["files"]]):
            check_file(self.folder / name, self.manifest["files"][name])

    def deferred(self, kind: str = WEIGHTS) -> dict[str, "Deferred"]:
        from vlmcore.store.tensor_files import read_pieces

        return read_pieces(self.folder / name for name in self._files(kind))

    def tensors(self, kind: str = WEIGHTS) -> Iterator[tuple[str, "Tensor"]]:
        return ((name, tensor.reader(None)) for name, tensor in self.deferred(kind).items())

    def copy_best(self, folder: Path, kind: str, share: Share) -> dict[str, Any]:
        """The best step's weights, as `kind`. Returns the copies' entries for a manifest."""
        refresh_listing(self.folder)
        own, files = WEIGHTS if self.manifest["best"]["step"] == self.step else BEST, {}
        for name in share.of(self._files(own)):
            copy = folder / f"{kind}{name.removeprefix(own)}"
            files[copy.name] = self.manifest["files"][name]
            check_file(self.folder / name, files[copy.name])
            shutil.copyfile(self.folder / name, copy)
        return files

    def _files(self, kind: str) -> list[str]:
        return [name for name in self.manifest["files"] if name.startswith(f"{kind}-")]

    def drop_optimizer_state(self) -> None:
        files = self.manifest["files"]
        kept = {name: facts for name, facts in files.items() if not name.startswith(MOMENTS)}
        if kept != files:
            self.manifest["files"] = kept
            write_manifest(self.folder / MANIFEST, self.manifest)
        for path in self.folder.glob(f"{MOMENTS[0]}*"):
            path.unlink()


class Checkpoints:
    """The checkpoints of one trained model."""

    def __init__(self, model_entry: Path) -> None:
        self.folder = model_entry / "checkpoints"

    def all(self) -> list[Checkpoint]:
        return [Checkpoint(folder) for folder in entries(self.folder)]

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step:08d}")

    def write(
        self,
        step: int,
        pieces: Mapping[str, Mapping[str, "TensorPiece"]],
        fields: Mapping[str, Any],
        share: Share = ALONE,
        best_of: Mapping[str, Checkpoint] | None = None,
    ) -> bool:
        """Add a rank's part, by kind. The last rank to finish publishes the whole, and gets True.

        So no rank waits for another, and one that fails after its write still loses nothing.
        """
        from vlmcore.store.tensor_files import write_pieces

        destination = self.at(step).folder
        draft = destination.with_name(f"{TEMPORARY}{destination.name}")
        draft.mkdir(parents=True, exist_ok=True)
        files: dict[str, Any] = {}
        try:
            for kind, own in pieces.items():
                name = f"{kind}-{share.rank:04d}.safetensors"
                files[name] = write_pieces(draft / name, own)
            for kind, earlier in (best_of or {}).items():
                files |= earlier.copy_best(draft, kind, share)
            for name in files:
                sync(draft / name)
            parts = Journal(draft / "parts")
            with Lease(parts.path).acquire():
                parts.append({"files": files})
                written = parts.read()
        except BaseException:
            for path in draft.glob(f"*-{share.rank:04d}.*"):  # a full disk gets its room back
                path.unlink(missing_ok=True)
            raise
        if len(written) < share.ranks:
            return False
        parts.path.unlink()
        files = dict(sorted(item for part in written for item in part["files"].items()))
        manifest = {"kind": "checkpoint", "step": step, **fields, "files": files}
        write_manifest(draft / MANIFEST, manifest)
        remove(destination)
        publish(draft, destination)
        return True

    def prune(self, newest_step: int, keep: int) -> None:
        newest = self.at(newest_step).folder
        weights_only, unwanted = outdated([f for f in entries(self.folder) if f <= newest], keep)
        for folder in weights_only:
            with suppress(DamagedError):  # `verify` names it, and it is soon unwanted
                Checkpoint(folder).drop_optimizer_state()
        for folder in unwanted:
            remove(folder)

    def make_room(self, newest_step: int) -> None:
        """Prune only where the next checkpoint would not fit, since that would end the training."""
        newest = self.at(newest_step).folder
        for older in (folder for folder in entries(self.folder) if folder < newest):
            if shutil.disk_usage(newest).free >= 2 * size_of(newest):
                return
            log.warning("the disk is full, so %s is removed without waiting for the mirror", older)
            remove(older)


def outdated(checkpoints: Iterable[Name], keep: int) -> tuple[list[Name], list[Name]]:
    """Those that keep only their weights, and those that go."""
    newest_first = sorted(checkpoints, reverse=True)
    return newest_first[RESUMABLE:keep], newest_first[keep:]
