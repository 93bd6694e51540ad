"""`store gc` and `store rm`: finding what nothing needs, and removing it."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError, InputError
from vlmcore.store.champions import Champions, Change
from vlmcore.store.checkpoints import MOMENTS, Checkpoints
from vlmcore.store.files import (
    AWAITING_UPLOAD,
    TEMPORARY,
    entries,
    read_manifest,
    remove,
    size_of,
)
from vlmcore.store.journal import Journal
from vlmcore.store.moving import bases_of, entry_of, folders_below
from vlmcore.store.names import Names
from vlmcore.store.root import KINDS, Store, stamp
from vlmcore.store.runs import RunRecord, Runs

Found = dict[str, Any]

log = logging.getLogger(__name__)


def collect_garbage(
    store: Store,
    older_than_days: float | None = None,
    dry_run: bool = False,
    approve: Callable[[list[Found]], bool] = lambda _: True,
) -> dict[str, Any]:
    """Remove what no run needs. If that takes finished models, `approve` sees them first."""
    foreseen = _Collection(store, older_than_days, approved=None).report()
    if dry_run or (foreseen["models"] and not approve(foreseen["models"])):
        return foreseen
    with store.lease("names").acquire():
        report = _Collection(store, older_than_days, foreseen).report()
    _forget_hashes_and_leases(store)
    return report


def remove_run(
    store: Store,
    name: str,
    only_checkpoints: bool = False,
    dry_run: bool = False,
    approve: Callable[[list[Found]], bool] = lambda _: True,
) -> dict[str, Any]:
    """Remove a run and what only it needs, or just its checkpoints. `approve` sees it all first."""
    kind, run = _Checkpoints if only_checkpoints else _OneRun, Names(store).find(name).run
    foreseen = kind(store, run, approved=None).report()
    if dry_run or (foreseen["removed"] and not approve(foreseen["removed"])):
        return foreseen
    with store.lease("names").acquire():
        return kind(store, run, foreseen).report()


def keep_newest(store: Store, name: str, count: int) -> dict[str, Any]:
    """Remove the runs of a name from before its newest finished ones, as `gc` would."""
    with store.lease("names").acquire():
        foreseen = _Surplus(store, name, count, approved=None).report()
        return _Surplus(store, name, count, foreseen).report() if foreseen["removed"] else foreseen


def drop_optimizer_state(store: Store, record: RunRecord) -> None:
    """Of its finished models. A longer training has another key, so nothing could use it."""
    for name in models_of(record):
        with store.lease(name) as lease:
            folder = store.root / name
            if (folder / "model").exists() and not (folder / AWAITING_UPLOAD).exists():
                for checkpoint in Checkpoints(folder).all() if lease.try_acquire() else ():
                    checkpoint.drop_optimizer_state()


def models_of(record: RunRecord) -> list[str]:
    """The entries that it trains."""
    return sorted(
        {
            f"models/{step.keys['model']}"
            for step in record.steps
            if "model" in step.keys and step.curves
        }
    )


class _Collection:
    """One pass over the store. It only looks, unless it has the `approved` report of one before.

    Whatever is leased or awaits its upload stays.
    """

    def __init__(self, store: Store, days: float | None, approved: dict[str, Any] | None) -> None:
        self._store, self._runs, self._days = store, Runs(store), days
        self._approved = approved and {item["path"] for item in approved["removed"]}
        self._records = self._runs.all()
        self._expired: set[str] = set()
        self._removed: list[Found] = []
        self._models: list[Found] = []

    def report(self) -> dict[str, Any]:
        self._needed()  # a damaged record stops `gc` here, before anything is removed
        kept = self._kept_runs()
        for record in self._old_runs():
            if record.run not in kept:
                self._expire(record)
        needed = self._needed()
        for folder in self._entries():
            name = f"{folder.parent.name}/{folder.name}"
            with self._store.lease(name) as lease:
                if not lease.try_acquire() or self._awaits_upload(folder):
                    continue
                # A run may have begun and ended since the records were last read.
                if name in needed or name in (needed := self._needed()):
                    self._tidy(folder)
                else:
                    self._discard_entry(name, folder)
        return {
            "removed": self._removed,
            "bytes": sum(item["bytes"] for item in self._removed),
            "models": self._models,
            "kept": [{"run": r.run, "why": kept[r.run]} for r in self._old_runs() if r.run in kept],
            "dry_run": self._approved is None,
        }

    def _entries(self) -> list[Path]:
        return [found for kind in KINDS for found in entries(self._store.root / kind)]

    def _old_runs(self) -> list[RunRecord]:
        if self._days is None:
            return []
        cutoff = datetime.now(UTC) - timedelta(days=self._days)
        return [record for record in self._records if (record.finished or record.created) < cutoff]

    def _kept_runs(self) -> dict[str, str]:
        """Why each stays, however old. So a short trial does not cost the real run its model."""
        made = sorted((r for r in self._records if r.made), key=lambda r: (_steps(r), r.made))
        longest = {record.name: record.run for record in made}
        kept = {run: f"it is the longest training of {name}" for name, run in longest.items()}
        kept |= {own.run: f"it was {name}@champion" for name, own in self._champions()}
        return kept | {r.run: f"it is {name}" for name, r in Names(self._store).all().items()}

    def _champions(self) -> list[tuple[str, Change]]:
        """Each name's, with those that it can be rolled back to or is compared with."""
        champions = Champions(self._store)
        return [(name, own) for name in champions.names() for own in champions.read(name).kept]

    def _expire(self, record: RunRecord) -> None:
        with ExitStack() as held:
            leases = (self._runs.lease(record.run), self._runs.nodes_lease(record.run))
            why = "asked for" if self._days is None else f"older than {self._days:g} days"
            is_idle = all(held.enter_context(lease).try_acquire() for lease in leases)
            if is_idle and self._discard(self._runs.folder(record.run), why):
                self._expired.add(record.run)

    def _needed(self) -> set[str]:
        """The entries of the runs that stay, and those that their models are built on."""
        named = (r for r in Names(self._store).all().values() if r.run not in self._expired)
        found = {entry_of(record.model or "") for record in named}
        kept = (own for _, own in self._champions() if own.run not in self._expired)
        found |= {entry_of(self._store.root / own.model) for own in kept}
        for folder in entries(self._store.root / "runs"):
            if folder.name not in self._expired and (folder / "run.json").exists():
                found.update(read_manifest(folder / "run.json")["entries"])
        waiting = [name for name in found if name]
        while waiting:
            bases = set(bases_of(self._store.root / waiting.pop())) - found
            found |= bases
            waiting += bases
        return set(filter(None, found))

    def _awaits_upload(self, folder: Path) -> bool:
        if (waits := (folder / AWAITING_UPLOAD).exists()) and self._approved is None:
            log.warning(
                "%s stays, since its mirror may lack part of it. Finish its run, or delete %s.",
                folder.relative_to(self._store.root),
                folder / AWAITING_UPLOAD,
            )
        return waits

    def _discard_entry(self, name: str, folder: Path) -> None:
        is_model = (folder / "model").exists()
        if self._discard(folder, "no run refers to it") and is_model:
            makers = _makers(self._records, name)
            self._models.append(
                {"name": ", ".join(makers) or name, "path": str(folder)}
                | {"bytes": self._removed[-1]["bytes"]}
            )

    def _tidy(self, folder: Path) -> None:
        for leftover in list(folder.rglob(f"{TEMPORARY}*")):
            if leftover.exists():
                self._discard(leftover, "left by a killed process")
        for checkpoint in Checkpoints(folder).all() if (folder / "model").exists() else ():
            for path in sorted(checkpoint.folder.glob(f"{MOMENTS[0]}*")):
                self._note(path, "optimizer state of a finished model")
            if self._approved is not None:
                checkpoint.drop_optimizer_state()

    def _discard(self, path: Path, why: str) -> bool:
        if self._approved is not None and str(path) not in self._approved:
            return False
        self._note(path, why)
        if self._approved is not None:
            remove(path)
        return True

    def _note(self, path: Path, why: str) -> None:
        self._removed.append({"path": str(path), "bytes": size_of(path), "why": why})


class _Surplus(_Collection):
    def __init__(
        self, store: Store, name: str, count: int, approved: dict[str, Any] | None
    ) -> None:
        super().__init__(store, None, approved)
        self._records = [record for record in self._records if record.name == name]
        made = sorted(record.recency for record in self._records if record.made)
        self._old = [r for r in self._records if len(made) > count and r.recency < made[-count]]

    def _old_runs(self) -> list[RunRecord]:
        return self._old

    def _entries(self) -> list[Path]:
        names = {name for r in self._old if r.run in self._expired for name in r.entries}
        return [folder for folder in super()._entries() if entry_of(str(folder)) in names]

    def _tidy(self, folder: Path) -> None:
        """What stays is another run's."""


class _OneRun(_Collection):
    def __init__(self, store: Store, run: str, approved: dict[str, Any] | None) -> None:
        super().__init__(store, None, approved)
        self._record = self._runs.load(run)
        if self._runs.lease(run).is_taken() or self._runs.nodes_lease(run).is_taken():
            raise InputError(f"{run} is still running")

    def _old_runs(self) -> list[RunRecord]:
        return [self._record]

    def _kept_runs(self) -> dict[str, str]:
        names = Names(self._store)
        for pin in (pin for pin in names.pins() if names.find(pin).run == self._record.run):
            raise InputError(f"{self._record.run} is pinned. First run `vlmflow unpin {pin}`.")
        champions = Champions(self._store)
        for title in map(champions.read, champions.names()):
            if title.champion and title.champion.run == self._record.run:
                raise InputError(
                    f"{self._record.run} is {title.name}@champion. First roll that back, or give "
                    f"it up with `vlmflow unpin {title.name}@champion`."
                )
        return {}

    def _entries(self) -> list[Path]:
        return [
            folder for folder in super()._entries() if entry_of(str(folder)) in self._record.entries
        ]

    def _tidy(self, folder: Path) -> None:
        """What stays is another run's."""


class _Checkpoints(_OneRun):
    def _old_runs(self) -> list[RunRecord]:
        return []

    def _kept_runs(self) -> dict[str, str]:
        return {}

    def _entries(self) -> list[Path]:
        own = models_of(self._record)
        if any(self._store.lease(entry).is_taken() for entry in own):
            raise InputError(f"the model of {self._record.run} is in use. Try again later.")
        return [folder for folder in super()._entries() if entry_of(str(folder)) in own]

    def _tidy(self, folder: Path) -> None:
        """One that a later model or another run is built on stays."""
        below = [p for model in entries(folder.parent) for p in folders_below(model)]
        for record in self._records:
            named = (record.source, *(record.pins or {}).get("models", {}).values())
            below += [path for model in named for path in model.get("overlays", ())]
        why = "a checkpoint" if (folder / "model").exists() else "all of an unfinished training"
        for checkpoint in Checkpoints(folder).all():
            if not any(
                path.endswith(str(checkpoint.folder.relative_to(folder.parent))) for path in below
            ):
                self._discard(checkpoint.folder, why)
        for samples in folder.glob("shards"):
            self._discard(samples, "the samples that it trained on")


def _steps(record: RunRecord) -> int:
    """The optimizer steps that its model had."""
    entry = Path(record.model or "").parent
    saved, curves = Checkpoints(entry).all(), Journal(entry / "metrics.jsonl")
    return max([0, *(own.step for own in saved), *(point["step"] for point in curves.read())])


def _makers(records: Collection[RunRecord], entry: str) -> Iterator[str]:
    for record in records:
        for step in record.steps:
            if entry_of(step.output or "") == entry:
                yield record.run + ("" if step.output == record.model else f"/{step.name}")


def _forget_hashes_and_leases(store: Store) -> None:
    for note in entries(store.root / "hashes"):
        with suppress(DamagedError):
            remembered = read_manifest(note)
            if stamp(Path(remembered["path"])) == remembered["stamp"]:
                continue
        note.unlink(missing_ok=True)
    for path in entries(store.root / "leases"):
        with store.lease(path.name) as lease:
            if lease.try_acquire():
                path.unlink()
