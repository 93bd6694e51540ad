"""`store ls`, `store verify` and `store gc`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError
from vlmcore.store.checkpoints import MOMENTS, Checkpoints
from vlmcore.store.files import (
    AWAITING_UPLOAD,
    MANIFEST,
    TEMPORARY,
    check,
    entries,
    read_manifest,
    remove,
    size_of,
)
from vlmcore.store.root import KINDS, Store, stamp
from vlmcore.store.runs import RunRecord, Runs

_SEALED = {
    "data": ["[!.]*/"],
    "tables": ["shards/[!.]*/"],
    "models": ["checkpoints/[!.]*/", "model/"],
    "downloads": [],
}

log = logging.getLogger(__name__)


def list_entries(store: Store) -> list[dict[str, Any]]:
    records = Runs(store).all()
    listed = []
    for kind in KINDS:
        for folder, description in store.descriptions(kind).items():
            rows = 0
            for part in _sealed_folders(folder):
                with suppress(DamagedError):
                    rows += read_manifest(part / MANIFEST).get("rows", 0)
            listed.append(
                {
                    "kind": kind,
                    "key": folder.name,
                    "name": description["name"],
                    "rows": rows if kind in ("data", "tables") else None,
                    "bytes": size_of(folder),
                    "runs": [r.run for r in records if f"{kind}/{folder.name}" in r.entries],
                    "folder": str(folder),
                }
            )
    return listed


def verify(store: Store, repair: bool = False) -> dict[str, Any]:
    """Read every stored byte against its checksum. `repair` removes what is damaged."""
    checks: list[tuple[Path, Callable[[], Any]]] = []
    for folder in entries(store.root / "runs"):
        checks.append((folder, partial(read_manifest, folder / "run.json")))
    for kind in KINDS:
        for folder in entries(store.root / kind):
            checks.append((folder / MANIFEST, partial(read_manifest, folder / MANIFEST)))
            checks.extend((part, partial(check, part)) for part in _sealed_folders(folder))
    damaged = []
    for path, read in checks:
        try:
            read()
        except DamagedError as error:
            if path.exists():  # else a running job pruned it
                damaged.append({"path": str(path), "problem": str(error), "removed": repair})
                if repair:
                    remove(path)
    return {"checked": len(checks), "damaged": damaged}


def collect_garbage(
    store: Store, older_than_days: float | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Remove what no run needs. Whatever is leased or awaits its upload stays."""
    removed = []

    def discard(path: Path, why: str, how: Callable[[], None] | None = None) -> None:
        removed.append({"path": str(path), "bytes": size_of(path), "why": why})
        if not dry_run:
            how() if how else remove(path)

    runs = Runs(store)
    expired = set()
    for record in _expired(runs, older_than_days):
        with runs.lease(record.run) as lease:
            if lease.try_acquire():
                expired.add(record.run)
                discard(runs.folder(record.run), f"older than {older_than_days:g} days")

    def needed() -> set[str]:
        kept = [folder for folder in entries(store.root / "runs") if folder.name not in expired]
        found = set()
        for folder in kept:
            if (folder / "run.json").exists():
                # A damaged record stops `gc`, since nobody can tell what that run needs.
                found.update(read_manifest(folder / "run.json")["entries"])
        return found

    used = needed()
    for kind in KINDS:
        for folder in entries(store.root / kind):
            name = f"{kind}/{folder.name}"
            with store.lease(name) as lease:
                if not lease.try_acquire():
                    continue
                if (mark := folder / AWAITING_UPLOAD).exists():
                    log.warning(
                        "%s stays, since its mirror may lack part of it. Finish its run, or "
                        "delete %s.",
                        name,
                        mark,
                    )
                    continue
                # A run may have begun and ended since the records were first read.
                if name not in used and name not in (used := needed()):
                    discard(folder, "no run refers to it")
                    continue
                for leftover in list(folder.rglob(f"{TEMPORARY}*")):
                    if leftover.exists():
                        discard(leftover, "left by a killed process")
                if (folder / "model").exists():
                    for checkpoint in Checkpoints(folder).all():
                        for path in sorted(checkpoint.folder.glob(f"{MOMENTS[0]}*")):
                            discard(path, "optimizer state of a finished model", lambda: None)
                        if not dry_run:
                            checkpoint.drop_optimizer_state()
    if not dry_run:
        _forget_hashes_and_leases(store)
    return {"removed": removed, "bytes": sum(item["bytes"] for item in removed), "dry_run": dry_run}


def _sealed_folders(entry: Path) -> Iterator[Path]:
    for pattern in _SEALED[entry.parent.name]:
        yield from sorted(entry.glob(pattern))


def _expired(runs: Runs, days: float | None) -> list[RunRecord]:
    if days is None:
        return []
    records = runs.all()
    names = {record.config["name"] for record in records} - {None}
    latest = {record.run for name in names if (record := runs.latest(name))}
    cutoff = datetime.now(UTC) - timedelta(days=days)
    return [r for r in records if (r.finished or r.created) < cutoff and r.run not in latest]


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
