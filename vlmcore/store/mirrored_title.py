"""A name's champions in the mirror. Without them, an empty disk's first model would win unopposed.

The history goes up last, so the bucket has the models, rows and records that it names.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vlmcore.errors import DamagedError, InputError
from vlmcore.store import buckets
from vlmcore.store.champions import COPIES, Champions, Change, Title
from vlmcore.store.files import MANIFEST, manifest_text, parse_manifest, staged, write_manifest
from vlmcore.store.mirror import Mirror, MirroredEntry
from vlmcore.store.moving import bases_of, entry_of
from vlmcore.store.root import Entry, Store
from vlmcore.store.runs import RunRecord, Runs


class MirroredTitle:
    """Of this disk's history and the bucket's, the one that changed last counts."""

    def __init__(self, store: Store, address: str, name: str) -> None:
        self._store, self._mirror, self._name = store, Mirror(store, address), name
        self._champions, self._runs = Champions(store), Runs(store)
        self._nights = self._champions.nights(name).path
        self._address = f"{address}/champions/{name}"

    def restore(self) -> bool:
        """Returns whether the bucket's history was the later one."""
        if not _is_later(title := self._read(), self._champions.read(self._name)):
            return False
        with Store(self._store.root) as fetched:  # which `gc` spares until the history names them
            for change in title.kept:
                self._fetch_record(change.run)
                for name in self._entries(change):
                    self._fetch_entry(name, fetched)
            with self._champions.lease(self._name).acquire():
                if _is_later(title, self._champions.read(self._name)):
                    self._adopt(title)
        return True

    def send(self) -> None:
        title = self._champions.read(self._name)
        if not title.history or title.mirror != self._mirror.address:
            return
        with suppress(DamagedError):  # a whole one then replaces it
            if _is_later(self._read(), title):
                return
        for change in self._champions.still_stored(title.kept):
            for name in self._entries(change):
                MirroredEntry(self._mirror, Entry(self._store.root / name, {})).send_finished()
            if (record := self._runs.folder(change.run) / "run.json").exists():
                self._mirror.send_record(change.run, record.read_bytes())
        if self._nights.exists():
            buckets.write(f"{self._address}/{self._nights.name}", self._nights.read_bytes())
        content = manifest_text(title.model_dump(mode="json"))
        buckets.write(f"{self._address}/{COPIES[0]}", content.encode())

    def forget(self) -> None:
        for name in (COPIES[0], self._nights.name):
            buckets.delete(f"{self._address}/{name}")

    def _entries(self, change: Change) -> Iterator[str]:
        """Lazily, since only a model's manifest names those under it."""
        if name := entry_of(self._champions.folder_of(change)):
            yield name
            yield from sorted(set(bases_of(self._store.root / name)))
        # Its rows show which held-out ones it was trained on, and which labels it won on.
        with suppress(InputError, DamagedError):
            yield from (
                x for x in self._champions.record_of(change).entries if x.startswith("data/")
            )

    def _read(self) -> Title:
        with suppress(FileNotFoundError):
            return Title(**_manifest(f"{self._address}/{COPIES[0]}"))
        return Title(name=self._name)

    def _fetch_record(self, run: str) -> None:
        if self._runs.folder(run).exists():
            return
        with suppress(FileNotFoundError, DamagedError):  # the gate does without it
            record = RunRecord(**_manifest(f"{self._mirror.address}/runs/{run}/run.json"))
            record.mlflow_uri = None  # which may have been on the lost disk, as its files were
            for step in record.steps:
                step.files = None
            self._runs.save(record)

    def _fetch_entry(self, name: str, fetched: Store) -> None:
        """If the bucket lacks a model, the gate says that the champion does not load."""
        fetched.use(folder := self._store.root / name)
        with suppress(FileNotFoundError, DamagedError):
            description = _manifest(f"{self._mirror.address}/{name}/{MANIFEST}")["description"]
            MirroredEntry(self._mirror, Entry(folder, description)).restore_finished()

    def _adopt(self, title: Title) -> None:
        with suppress(FileNotFoundError), staged(self._nights) as draft:
            draft.write_bytes(buckets.read(f"{self._address}/{self._nights.name}"))
        title.mirror = self._mirror.address
        for copy in COPIES:
            write_manifest(self._champions.root / self._name / copy, title.model_dump(mode="json"))


def _manifest(address: str) -> dict[str, Any]:
    return parse_manifest(buckets.read(address), address)


def _is_later(title: Title, other: Title) -> bool:
    if not (title.history and other.history):
        return bool(title.history)
    return title.history[-1].time > other.history[-1].time
