"""What a name means: a run's own, `NAME@latest`, `NAME@champion`, or a pin such as `NAME@v1`."""

import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from vlmcore.errors import DamagedError, InputError
from vlmcore.store.champions import CHAMPION, Champions
from vlmcore.store.files import entries, read_manifest, remove, write_manifest
from vlmcore.store.mirrored_title import MirroredTitle
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs

LATEST = "latest"
_TAGGED = re.compile(r"\w[\w.-]{0,99}@\w[\w.-]{0,99}")


def is_tagged(name: str) -> bool:
    return bool(_TAGGED.fullmatch(name))


class Names:
    """A store's names for its runs."""

    def __init__(self, store: Store) -> None:
        self._store, self._runs, self._champions = store, Runs(store), Champions(store)
        self.folder = store.root / "names"

    def find(self, name: str) -> RunRecord:
        """The run, with the `model` that the name means."""
        if not is_tagged(name):
            return self._runs.load(name)
        found = self._tagged(name)
        self._store.names_read.setdefault(name, (found.run, found.model))
        return found

    def _tagged(self, name: str) -> RunRecord:
        if name.endswith(f"@{LATEST}"):
            if found := self._runs.latest(name.partition("@")[0]):
                return found
            raise InputError(
                f"{name}: no run of that name in {self._store.root} has finished its last model"
            )
        if name.endswith(f"@{CHAMPION}"):
            if champion := self._champions.read(name.partition("@")[0]).champion:
                return self._champions.record_of(champion)
            raise InputError(f"{name}: no run of that name in {self._store.root} was promoted")
        if name not in (pins := self.pins()):
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, pins, 1))
            raise InputError(f"{name}: nothing in {self._store.root} is pinned so.{hint}")
        pin = read_manifest(self.folder / name)
        model = str(self._store.root / pin["model"])
        return self._runs.load(pin["run"]).model_copy(update={"model": model})

    def pins(self) -> list[str]:
        return [x.name for x in entries(self.folder) if not x.name.endswith(f"@{CHAMPION}")]

    def all(self) -> dict[str, RunRecord]:
        """Every `NAME@latest`, champion and pin."""
        made = sorted((r for r in self._runs.all() if r.made), key=lambda record: record.recency)
        latest = {f"{record.name}@{LATEST}": record for record in made}
        for name in (f"{name}@{CHAMPION}" for name in self._champions.names()):
            with suppress(InputError):  # it has none yet
                latest[name] = self.find(name)
        return latest | {name: self.find(name) for name in self.pins()}

    def pin(self, run: str, name: str) -> str:
        """Returns the whole name, since `v1` alone is short for `NAME@v1`."""
        with self._store.lease("names").acquire():  # which keeps `gc` from removing the run now
            record = self.find(run)
            name = name if "@" in name else f"{record.name}@{name}"
            if not is_tagged(name) or name.lower().endswith(f"@{LATEST}"):
                raise InputError(f"{name!r} cannot be a pin. Use one such as {record.name}@v1.")
            if name.lower().endswith(f"@{CHAMPION}"):
                raise InputError(f"{name} is no pin. Use `vlmflow promote {run} --force`.")
            if not record.model:
                raise InputError(f"{run} has no finished model. See `vlmflow status {run}`.")
            if name in self.pins() and (before := self.find(name)).model != record.model:
                raise InputError(f"{name} is {before.run}, and stays so until `vlmflow unpin`")
            model = Path(record.model)
            if model.is_relative_to(self._store.root):
                model = model.relative_to(self._store.root)
            write_manifest(self.folder / name, {"run": record.run, "model": str(model)})
        return name

    def unpin(self, name: str) -> None:
        if name in (f"{own}@{CHAMPION}" for own in self._champions.names()):
            title = name.partition("@")[0]
            with suppress(DamagedError):
                if address := self._champions.read(title).mirror:  # or the next run brings it back
                    MirroredTitle(self._store, address, title).forget()
            self._champions.forget(title)
            return
        if name not in (pins := self.pins()):
            raise InputError(f"{name} is not pinned. These are: {', '.join(pins) or 'none'}.")
        remove(self.folder / name)
