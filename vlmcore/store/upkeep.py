"""`store ls` and `store verify`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError, InputError
from vlmcore.store.champions import CHAMPION, COPIES, Champions
from vlmcore.store.files import MANIFEST, check, entries, read_manifest, remove, size_of
from vlmcore.store.journal import Journal
from vlmcore.store.moving import entry_of
from vlmcore.store.names import Names
from vlmcore.store.root import KINDS, Store
from vlmcore.store.runs import DONE, RunRecord, Runs

_SEALED = {
    "data": ["[!.]*/"],
    "tables": ["shards/[!.]*/"],
    "models": ["checkpoints/[!.]*/", "model/", "shards/[!.]*/"],
    "downloads": [],
}
_JOURNALS = ("models/*/*.jsonl", "runs/*/*.jsonl", "runs/*/plans/*.jsonl", "champions/*/*.jsonl")


def list_entries(store: Store) -> list[dict[str, Any]]:
    records, names = Runs(store).all(), Names(store).all()
    listed = []
    for kind in KINDS:
        for folder, description in store.descriptions(kind).items():
            rows, entry = 0, f"{kind}/{folder.name}"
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
                    "runs": [r.run for r in records if entry in r.entries],
                    "names": [n for n, r in names.items() if entry_of(r.model or "") == entry],
                    "folder": str(folder),
                }
            )
    return listed


def verify(
    store: Store, repair: bool = False, find_base: Callable[[Path], object] = bool
) -> dict[str, Any]:
    """Read every stored byte against its checksum, and follow every reference.

    `repair` removes what is damaged, and nothing for what it lacks. `find_base` raises
    `InputError` if an adapter or a checkpoint has lost the model that it lies over.
    """
    checks, damaged = [*_checksums(store)], []
    for path, read in checks:
        try:
            read()
        except DamagedError as error:
            if path.exists():  # else a running job pruned it
                removed = repair and _remove_damage(store, path)
                damaged.append({"path": str(path), "problem": str(error), "removed": removed})
    references = [*_references(store, find_base)]
    for path, follow in references:
        try:
            with suppress(DamagedError):  # which is listed above
                follow()
        except InputError as error:
            if path.exists():
                damaged.append({"path": str(path), "problem": str(error), "removed": False})
    return {"checked": len(checks) + len(references), "damaged": damaged}


def _checksums(store: Store) -> Iterator[tuple[Path, Callable[[], object]]]:
    for folder in entries(store.root / "runs"):
        if not Runs(store).lease(folder.name).is_taken():
            yield folder, partial(read_manifest, folder / "run.json")
    histories = (own / copy for own in entries(Champions(store).root) for copy in COPIES)
    for path in (*entries(Names(store).folder), *histories):
        yield path, partial(read_manifest, path)
    for kind in KINDS:
        for folder in entries(store.root / kind):
            yield folder / MANIFEST, partial(read_manifest, folder / MANIFEST)
            yield from ((part, partial(check, part)) for part in _sealed_folders(folder))
    for pattern in _JOURNALS:
        yield from ((path, Journal(path).check) for path in sorted(store.root.glob(pattern)))


def _remove_damage(store: Store, path: Path) -> bool:
    if path.suffix != ".jsonl":
        remove(path)
        return True
    with store.lease("/".join(path.relative_to(store.root).parts[:2])) as lease:
        if is_idle := lease.try_acquire():
            Journal(path).keep(bool)
    return is_idle


def _references(
    store: Store, find_base: Callable[[Path], object]
) -> Iterator[tuple[Path, Callable[[], object]]]:
    runs, names = Runs(store), Names(store)
    for record in runs.all():
        yield runs.folder(record.run), partial(_require_outputs, store, record)
    for name in names.pins():
        yield names.folder / name, partial(_require_pinned, names, name)
    for name in (champions := Champions(store)).names():
        yield champions.root / name, partial(_require_champion, store, name)
    for folder in entries(store.root / "models"):
        yield from ((part, partial(find_base, part)) for part in _sealed_folders(folder))


def _require_outputs(store: Store, record: RunRecord) -> None:
    made = [store.root / Path(folder).parent for folder in record.prepared.values()]
    for step in record.steps:
        is_empty = step.rows_computed == step.rows_reused == 0  # a table that nothing needed
        if step.output and step.state in DONE and not is_empty:
            made.append(Path(step.output))
    if gone := [path for path in made if not path.exists()]:
        raise InputError(
            f"{record.run} refers to {gone[0]}, which is missing. Run its config again to make it."
        )


def _require_pinned(names: Names, name: str) -> None:
    try:
        model = names.find(name).model
    except InputError as error:
        raise InputError(f"{name} is pinned, and {error}") from None
    if not (model and Path(model).exists()):
        raise InputError(f"{name} refers to {model}, which is missing")


def _require_champion(store: Store, name: str) -> None:
    if Champions(store).read(name).champion:
        _require_pinned(Names(store), f"{name}@{CHAMPION}")


def _sealed_folders(entry: Path) -> Iterator[Path]:
    for pattern in _SEALED[entry.parent.name]:
        yield from sorted(entry.glob(pattern))
