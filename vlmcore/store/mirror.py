"""A copy of the store's tables and models in a bucket, under the same paths.

A part is a shard, a checkpoint, a finished model or a champion's prepared rows. Its manifest goes
up last and is deleted first, so a part that has one in the bucket is whole there.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from glob import escape

from vlmcore.errors import DamagedError
from vlmcore.store import buckets
from vlmcore.store.buckets import RefusedError, Stored
from vlmcore.store.checkpoints import MOMENTS, Checkpoint, outdated
from vlmcore.store.files import (
    AWAITING_UPLOAD,
    FORMAT,
    MANIFEST,
    check,
    entries,
    manifest_text,
    parse_manifest,
    remove,
    staged,
)
from vlmcore.store.root import Entry, Store
from vlmcore.store.rungs import RUNGS
from vlmcore.store.runs import RunRecord, Runs

MODEL = "model"
_JOURNALS = ("metrics.jsonl", RUNGS)  # of a training, which go with its furthest part
_FOLDERS_OF_PARTS = ("shards", "checkpoints")
_DOWNLOADS_AT_ONCE = 8
_SHARDS_A_TURN = 64

Parts = dict[str, dict[str, Stored]]  # each part's files, by the part's path in its entry

log = logging.getLogger(__name__)


class Mirror:
    """The bucket, and the run records in it."""

    def __init__(self, store: Store, address: str) -> None:
        self.store, self.address = store, address

    def require_writable(self) -> None:
        try:
            buckets.write(f"{self.address}/mirror.json", b'{"format": %d}' % FORMAT)
        except FileNotFoundError:
            raise RefusedError(f"the bucket of {self.address} does not exist") from None

    def send_record(self, run: str, content: bytes) -> None:
        buckets.write(f"{self.address}/runs/{run}/run.json", content)

    def restore_unfinished(self, name: str, identity: str) -> None:
        """Bring back the record of this very run, if its last attempt did not finish."""
        runs, found = Runs(self.store), []
        for stored in buckets.match(f"{self.address}/runs/{escape(name)}-*/run.json"):
            with suppress(DamagedError, FileNotFoundError):
                fields = parse_manifest(buckets.read(stored.address), stored.address)
                if fields["identity"] == identity:
                    found.append(RunRecord.model_validate(fields))
        newest = max(found, key=lambda record: record.created, default=None)
        if newest and newest.state != "completed" and not runs.folder(newest.run).exists():
            runs.save(newest)


class MirroredEntry:
    """One table or model. It is marked, so that `gc` spares it, until all of it is uploaded."""

    def __init__(self, mirror: Mirror, entry: Entry, keep_checkpoints: int = 1) -> None:
        self.entry, self._keep = entry, keep_checkpoints
        self._address = f"{mirror.address}/{entry.folder.relative_to(mirror.store.root)}"
        self._mark = entry.folder / AWAITING_UPLOAD
        self._confirmed: set[str] | None = None  # unknown until the bucket has been listed

    def restore(self, on_bytes: Callable[[int], None] = lambda _: None) -> int:
        """Download what this disk lacks and a run could use. Returns how many parts."""
        parts = _whole(self._list())
        self._confirmed = confirmed = set(parts)

        def fetch(part: str) -> bool:
            if not (whole := self._download(part, parts[part], on_bytes)):
                confirmed.discard(part)  # so that a good one replaces it
            return whole

        here = self._local()
        shards = [part for part in parts if part.startswith("shards/") and part not in here]
        threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            count = sum(threads.map(fetch, shards))
        finally:
            threads.shutdown(cancel_futures=True)
        # The finished model sorts after the checkpoints, so this is the furthest that is whole.
        furthest = _furthest(here)
        ahead = [part for part in parts if not part.startswith("shards/") and part > furthest]
        return count + any(map(fetch, sorted(ahead, reverse=True)))

    def pending(self) -> list[str]:
        """Newest first, since that is the checkpoint which another machine would want."""
        return sorted(self._local() - (self._confirmed or set()), reverse=True)

    def mark(self) -> None:
        if self.entry.folder.exists() and not self._mark.exists():
            self._mark.write_text(f"{self._address}\n")

    def unmark(self) -> None:
        self._mark.unlink(missing_ok=True)

    def send(self) -> Iterator[str]:
        """One turn: upload the newest checkpoint or some shards, yielding each, and then prune.

        Entries take turns, since checkpoints may come faster than the bucket takes them.
        """
        if not self.pending():
            return
        self.mark()
        if self._confirmed is None:
            self._confirmed = set(_whole(self._list()))
        buckets.upload(self.entry.folder / MANIFEST, f"{self._address}/{MANIFEST}")
        pending = self.pending()
        shards = [part for part in pending if part.startswith("shards/")]
        for part in shards[:_SHARDS_A_TURN] or pending[:1]:
            self._upload(part, self._confirmed)
            yield part
        self.prune()

    def send_finished(self) -> None:
        """The model or the rows of an entry that no run follows. Checkpoints stay as they are."""
        confirmed = set(_whole(self._list()))
        for part in entries(self.entry.folder):
            if part.name not in confirmed and (part / MANIFEST).exists():
                buckets.upload(self.entry.folder / MANIFEST, f"{self._address}/{MANIFEST}")
                self._upload(part.name, confirmed)

    def restore_finished(self) -> None:
        for part, files in _whole(self._list()).items():
            if "/" not in part and not (self.entry.folder / part).exists():
                self._download(part, files, lambda _: None)

    def prune(self) -> None:
        """As training does without a mirror, here and there, but only behind confirmed uploads."""
        confirmed = self._confirmed or set()
        here = self._local()
        saved = [part for part in confirmed & here if part.startswith("checkpoints/")]
        if not saved:
            return
        newest = max(saved)
        there = {p: files for p, files in self._list().items() if p.startswith("checkpoints/")}
        weights_only, unwanted = outdated({p for p in (*here, *there) if p <= newest}, self._keep)
        for part in (*weights_only, *unwanted):
            if part in here and part not in confirmed:
                continue
            if part in unwanted or MANIFEST not in there.get(part, ()):
                remove(self.entry.folder / part)
                self._delete(there.get(part, {}).values())
                confirmed.discard(part)
                continue
            with suppress(DamagedError):
                Checkpoint(self.entry.folder / part).drop_optimizer_state()
            with suppress(DamagedError, FileNotFoundError):
                self._drop_optimizer_state(there[part])

    def _upload(self, part: str, confirmed: set[str]) -> None:
        folder, address = self.entry.folder / part, f"{self._address}/{part}"
        try:
            manifest = check(folder, read=MANIFEST)  # sizes only: a download checks the rest
        except DamagedError as error:
            if folder.exists():
                log.warning("%s. It is removed, and not mirrored.", error)
                remove(folder)
            return
        buckets.delete(f"{address}/{MANIFEST}")
        for name in manifest["files"]:
            buckets.upload(folder / name, f"{address}/{name}")
        for name in _JOURNALS if _furthest({part, *confirmed}) == part else ():
            if (journal := self.entry.folder / name).exists():
                buckets.write(f"{self._address}/{name}", journal.read_bytes())
        buckets.upload(folder / MANIFEST, f"{address}/{MANIFEST}")
        confirmed.add(part)

    def _download(
        self, part: str, files: dict[str, Stored], on_bytes: Callable[[int], None]
    ) -> bool:
        self.entry.create()
        try:
            with staged(self.entry.folder / part) as draft:
                for name, stored in files.items():
                    buckets.download(stored.address, draft / name)
                    on_bytes(stored.size)
                check(draft)
                for name in () if part.startswith("shards/") else _JOURNALS:
                    with suppress(FileNotFoundError), staged(self.entry.folder / name) as journal:
                        journal.write_bytes(buckets.read(f"{self._address}/{name}"))
        except (DamagedError, FileNotFoundError):
            log.warning("%s/%s is damaged, and is passed over", self._address, part)
            return False
        return True

    def _drop_optimizer_state(self, files: dict[str, Stored]) -> None:
        if moments := [stored for name, stored in files.items() if name.startswith(MOMENTS)]:
            address = files[MANIFEST].address
            manifest = parse_manifest(buckets.read(address), address)
            kept = {n: facts for n, facts in manifest["files"].items() if not n.startswith(MOMENTS)}
            buckets.write(address, manifest_text(manifest | {"files": kept}).encode())
            self._delete(moments)

    def _delete(self, files: Iterable[Stored]) -> None:
        for stored in sorted(files, key=lambda stored: not stored.address.endswith(MANIFEST)):
            buckets.delete(stored.address)

    def _local(self) -> set[str]:
        """Asked every few seconds, so it reads the folders and asks nothing of each shard."""
        found = {MODEL} if (self.entry.folder / MODEL).is_dir() else set()
        for name in _FOLDERS_OF_PARTS:
            with suppress(FileNotFoundError), os.scandir(self.entry.folder / name) as inside:
                found |= {f"{name}/{p.name}" for p in inside if p.name[0] != "." and p.is_dir()}
        return found

    def _list(self) -> Parts:
        parts: Parts = {}
        for path, stored in buckets.list_folder(self._address, deep=True).items():
            *folders, name = path.split("/", 1 if path.startswith(f"{MODEL}/") else 2)
            if len(folders) == 1 or (len(folders) == 2 and folders[0] in _FOLDERS_OF_PARTS):
                parts.setdefault("/".join(folders), {})[name] = stored
        return parts


def _furthest(parts: Iterable[str]) -> str:
    """Of a training's checkpoints and model. Its samples, if it has any, are shards."""
    return max((part for part in parts if not part.startswith("shards/")), default="")


def _whole(parts: Parts) -> Parts:
    return {part: files for part, files in parts.items() if MANIFEST in files}
