"""Keeps `store.mirror` in step with a run, from a thread. An outage stops nothing."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock, Thread

from vlmcore.config.run import Config
from vlmcore.errors import DamagedError, InputError, RunError, describe
from vlmcore.store.buckets import OutageError, RefusedError
from vlmcore.store.champions import Champions
from vlmcore.store.mirror import Mirror, MirroredEntry
from vlmcore.store.mirrored_title import MirroredTitle
from vlmcore.store.root import Entry, Store
from vlmcore.store.runs import RunRecord, Runs, title_of
from vlmflow.tasks.services.progress import progress

_SECONDS_BETWEEN_PASSES = 2
_LONGEST_PAUSE = 15
# How long a run that has ended goes on uploading: through an outage, and when it is interrupted.
OUTAGE_SECONDS, HURRIED_SECONDS = 600, 20

log = logging.getLogger(__name__)


def recall_run(config: Config, store: Store, identity: str) -> None:
    """Check the mirror, and fetch the record of an attempt that another disk held."""
    if config.store.mirror is None:
        return
    mirror = Mirror(store, config.store.mirror)
    with _going_on_without("its mirror"):
        mirror.require_writable()
        mirror.restore_unfinished(config.name or config.recipe, identity)


def recall_title(config: Config, store: Store, at_the_gate: bool = False) -> None:
    """Fetch the champions that another disk held. The gate does not guess that there are none."""
    if config.store.mirror is None:
        return
    name = title_of(config.model_dump(include={"name", "recipe", "tracking"}))
    with _going_on_without("the mirror's champions"):
        try:
            if MirroredTitle(store, config.store.mirror, name).restore():
                log.info("fetched the champions of %s from the mirror", name)
        except (OutageError, DamagedError) as error:
            if at_the_gate and not Champions(store).read(name).champion:
                raise RunError(
                    f"only the mirror can say whether {name} has a champion, and {error}. The "
                    "model is kept, and `vlmflow retry` puts it through the gate."
                ) from None
            raise


def send_title(store: Store, name: str) -> None:
    """For a change that no run makes."""
    if address := Champions(store).read(name).mirror:
        try:
            MirroredTitle(store, address, name).send()
        except (OutageError, RefusedError) as error:
            log.warning("the mirror lags behind %s@champion until its next run: %s", name, error)


@contextmanager
def _going_on_without(what: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise InputError(f"store.mirror: {error}") from None
    except (OutageError, DamagedError) as error:
        log.warning("the run goes on without %s: %s", what, error)


class Mirroring:
    """Without a mirror it does nothing."""

    def __init__(self, store: Store, address: str | None, record: RunRecord) -> None:
        self._mirror = Mirror(store, address) if address else None
        self._title = MirroredTitle(store, address, record.title) if address else None
        self._run, self._record = record.run, Runs(store).folder(record.run) / "run.json"
        self._sent_record = b""
        self._entries: dict[str, MirroredEntry] = {}
        self._lock = Lock()
        self._ending, self._given_up, self._complete = Event(), Event(), Event()
        self._failing_since: float | None = None
        self._thread = Thread(target=self._follow, name="mirror", daemon=True)

    def start(self) -> None:
        if self._mirror:
            self._thread.start()

    def follow(self, step: str, entry: Entry, keep_checkpoints: int = 1) -> None:
        """Fetch what the mirror has of a table or model, and upload what is added from now on."""
        if self._mirror is None or entry.key in self._entries:
            return
        mirrored = MirroredEntry(self._mirror, entry, keep_checkpoints)
        try:
            with progress(step, "byte") as bar:
                restored = mirrored.restore(bar.advance)
            if restored:
                log.info("%s: fetched %d of its parts from the mirror", step, restored)
        except (OutageError, RefusedError) as error:
            log.warning("%s goes on with what this disk holds: %s", step, error)
        entry.create()
        mirrored.mark()
        with self._lock:
            self._entries[entry.key] = mirrored

    def finish(self, hurried: bool) -> None:
        """Call it once the record has its last state."""
        if self._mirror is None:
            return
        self._ending.set()
        began, told = time.monotonic(), False
        try:
            while not self._complete.wait(_SECONDS_BETWEEN_PASSES):
                now, failing_since = time.monotonic(), self._failing_since
                if hurried and now - began > HURRIED_SECONDS:
                    break
                if failing_since and now - max(began, failing_since) > OUTAGE_SECONDS:
                    break
                if not told:
                    told = True
                    log.info("waiting for the uploads to %s", self._mirror.address)
        finally:
            self._given_up.set()
            if not self._complete.is_set():
                log.warning(
                    "the mirror lacks part of this run. `vlmflow retry %s` sends it.", self._run
                )

    def _follow(self) -> None:
        pause = _SECONDS_BETWEEN_PASSES
        while not self._given_up.is_set():
            last = self._ending.is_set()
            try:
                busy = self._pass(last)
            except Exception as error:  # whatever the bucket does, training goes on
                if self._failing_since is None:
                    self._failing_since = time.monotonic()
                    log.warning("an upload failed, and will be tried again: %s", describe(error))
                pause = min(2 * pause or _SECONDS_BETWEEN_PASSES, _LONGEST_PAUSE)
            else:
                self._note_success()
                pause = 0 if busy else _SECONDS_BETWEEN_PASSES
                if last and not busy:
                    self._complete.set()
                    return
            (self._given_up if last else self._ending).wait(pause)

    def _pass(self, last: bool) -> bool:
        """Each entry gets a turn. Returns whether any had something to send."""
        with self._lock:
            followed, busy = list(self._entries.values()), False
        for mirrored in followed:
            for _ in mirrored.send():
                busy = True
                self._note_success()
                if self._given_up.is_set():
                    return busy
        if last and not busy:
            for mirrored in followed:
                mirrored.prune()
                mirrored.unmark()
        if not (last and busy):  # the last record says that the run is whole
            self._send_record()
        if last and not busy and self._title:
            self._title.send()
        return busy

    def _note_success(self) -> None:
        if self._failing_since is not None:
            self._failing_since = None
            log.info("the mirror answers again")

    def _send_record(self) -> None:
        assert self._mirror
        if (content := self._record.read_bytes()) != self._sent_record:
            self._mirror.send_record(self._run, content)
            self._sent_record = content
