"""`NAME@champion`: which model has that title, and every change to it.

The history is the only thing in a store that no run can make again. So it is written twice, and
the newer whole copy counts. A change has happened once the first copy is in place.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from vlmcore.errors import DamagedError, InputError
from vlmcore.store.files import entries, read_manifest, remove, write_manifest
from vlmcore.store.journal import Journal
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs

CHAMPION = "champion"
EARLIER_KEPT = 3  # champions before the present one that `gc` leaves
COPIES = ("history.json", "history-copy.json")


class Change(BaseModel):
    """One move of the title."""

    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    action: Literal["promoted", "forced", "rolled back", "pinned"]
    run: str  # which has the title afterwards
    model: str  # from the store's root, if it lies there
    before: str | None = None
    reason: str
    checks: list[dict[str, Any]] = []
    is_tie: bool = False  # it was only shown to be not worse


class Title(BaseModel):
    """One name's champions."""

    name: str
    version: int = 0
    history: list[Change] = []
    exports: dict[str, str | None] = {}  # each `promote.export` with its `gguf`, the newest last
    mirror: str | None = None  # the `store.mirror` of the last run at the gate

    @property
    def line(self) -> list[Change]:
        """How each champion came that was not rolled back, oldest first."""
        line: list[Change] = []
        for change in self.history:
            if change.action != "rolled back":
                line.append(change)
                continue
            line.pop()
            while line[-1].model != change.model:
                line.pop()
        return line

    @property
    def champion(self) -> Change | None:
        return next(reversed(self.line), None)

    @property
    def last_winner(self) -> Change | None:
        return next((change for change in reversed(self.line) if not change.is_tie), None)

    def rivals(self, takes_ties: bool) -> list[Change]:
        """Ties are also set against the last outright winner, so that losses cannot add up."""
        changes = filter(None, [self.champion, self.last_winner if takes_ties else None])
        return [*{change.model: change for change in changes}.values()]

    @property
    def rejected(self) -> set[str]:
        """The models that a person rolled back."""
        found: set[str] = set()
        for before, change in pairwise(self.history):
            found |= {before.model} if change.action == "rolled back" else set()
            found.discard(change.model)
        return found

    @property
    def kept(self) -> list[Change]:
        return [*filter(None, [self.last_winner]), *self.line[-1 - EARLIER_KEPT :]]


class Champions:
    """A store's titles."""

    def __init__(self, store: Store) -> None:
        self._store, self.root = store, store.root / "champions"

    def names(self) -> list[str]:
        pins = (path.name.partition("@") for path in entries(self._store.root / "names"))
        pinned = (name for name, _, tag in pins if tag == CHAMPION)
        return sorted({*(folder.name for folder in entries(self.root)), *pinned})

    def lease(self, name: str) -> Lease:
        """Held from reading a title to saving it."""
        return self._store.lease(f"champions/{name}")

    def read(self, name: str) -> Title:
        copies, damage = [], None
        for path in filter(Path.exists, (self.root / name / copy for copy in COPIES)):
            try:
                copies.append(Title(**read_manifest(path)))
            except DamagedError as error:
                damage = error
        if damage and not copies:
            raise damage
        return max(copies, key=lambda title: title.version, default=None) or self._of_pin(name)

    def save(self, title: Title) -> None:
        title.version += 1
        with self._store.lease("names").acquire():  # which keeps `gc` from removing its model now
            if title.champion and title.history != self.read(title.name).history:
                self._require_whole(title.champion)
            for copy in COPIES:
                write_manifest(self.root / title.name / copy, title.model_dump(mode="json"))
            remove(self._pin(title.name))

    def decision_on(self, record: RunRecord) -> dict[str, Any]:
        """The gate's, with today's `champion`. `champion_then` is the one that it left."""
        decision = dict(record.promotion or {"champion": None})
        decision["champion_then"] = decision["champion"]
        with suppress(DamagedError):
            champion = self.read(record.title).champion
            decision["champion"] = champion and champion.run
        return decision

    def forget(self, name: str) -> None:
        with self.lease(name).acquire():
            remove(self._pin(name))
            remove(self.root / name)

    def nights(self, name: str) -> Journal:
        """Each decision of the gate. They outlast their runs."""
        return Journal(self.root / name / "nights.jsonl")

    def stored_as(self, model: str) -> str:
        return str(Path(model)).removeprefix(f"{self._store.root}/")

    def folder_of(self, change: Change) -> Path:
        return self._store.root / change.model

    def record_of(self, change: Change) -> RunRecord:
        """Its run or, if that record is lost, any other that has its model."""
        runs, model = Runs(self._store), str(self.folder_of(change))
        try:
            record = runs.load(change.run)
        except (InputError, DamagedError):
            if not (others := [record for record in runs.all() if record.model == model]):
                raise
            record = others[-1]
        return record.model_copy(update={"model": model})

    def still_stored(self, changes: list[Change]) -> Iterator[Change]:
        for change in changes:
            with suppress(InputError, DamagedError):
                self._require_whole(change)
                yield change

    def rolled_back(self, title: Title) -> Change:
        """The change that goes back to the last champion before this one that is still stored."""
        if not (present := title.champion):
            raise InputError(f"{title.name} has no champion in {self._store.root}")
        others = [change for change in reversed(title.line) if change.model != present.model]
        if not (earlier := next(self.still_stored(others), None)):
            raise InputError(
                f"{present.run} is the only champion of {title.name} that is stored. To put "
                "another run in its place, use `vlmflow promote RUN --force`."
            )
        reason = f"A person rolled {present.run} back."
        own = {"run": earlier.run, "model": earlier.model, "before": present.run, "reason": reason}
        return Change.model_validate({"action": "rolled back", **own})

    def _require_whole(self, change: Change) -> None:
        if not self.folder_of(change).is_dir():
            raise InputError(f"the model of {change.run}, {self.folder_of(change)}, is missing")

    def _pin(self, name: str) -> Path:
        return self._store.root / "names" / f"{name}@{CHAMPION}"

    def _of_pin(self, name: str) -> Title:
        """Up to format 3, `champion` was a pin like any other."""
        if not (path := self._pin(name)).exists():
            return Title(name=name)
        time = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        pin = read_manifest(path) | {"time": time, "action": "pinned"}
        return Title(name=name, history=[Change(**pin, reason="A person pinned it.")])
