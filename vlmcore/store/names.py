"""What a name stands for: a run's own, `NAME@latest`, or a pin such as `NAME@v1`."""

import re
from difflib import get_close_matches
from pathlib import Path

from vlmcore.errors import InputError
from vlmcore.store.files import entries, read_manifest, remove, write_manifest
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs

LATEST = "latest"
_TAGGED = re.compile(r"\w[\w.-]{0,99}@\w[\w.-]{0,99}")


def is_tagged(name: str) -> bool:
    return bool(_TAGGED.fullmatch(name))


class Names:
    """A store's names for its runs."""

    def __init__(self, store: Store) -> None:
        self._store, self._runs = store, Runs(store)
        self.folder = store.root / "names"

    def find(self, name: str) -> RunRecord:
        """The run, with the `model` that the name means."""
        if not is_tagged(name):
            return self._runs.load(name)
        if name.endswith(f"@{LATEST}"):
            if found := self._runs.latest(name.partition("@")[0]):
                return found
            raise InputError(
                f"{name}: no run of that name in {self._store.root} has finished its last model"
            )
        if name not in (pins := self.pins()):
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, pins, 1))
            raise InputError(f"{name}: nothing in {self._store.root} is pinned so.{hint}")
        pin = read_manifest(self.folder / name)
        model = str(self._store.root / pin["model"])
        return self._runs.load(pin["run"]).model_copy(update={"model": model})

    def pins(self) -> list[str]:
        return [path.name for path in entries(self.folder)]

    def all(self) -> dict[str, RunRecord]:
        """Every `NAME@latest` and every pin."""
        made = sorted((r for r in self._runs.all() if r.made), key=lambda record: record.recency)
        latest = {f"{record.name}@{LATEST}": record for record in made}
        return latest | {name: self.find(name) for name in self.pins()}

    def pin(self, run: str, name: str) -> str:
        """Returns the whole name, since `v1` alone is short for `NAME@v1`."""
        with self._store.lease("names").acquire():  # which keeps `gc` from removing the run now
            record = self.find(run)
            name = name if "@" in name else f"{record.name}@{name}"
            if not is_tagged(name) or name.lower().endswith(f"@{LATEST}"):
                raise InputError(f"{name!r} cannot be a pin. Use one such as {record.name}@v1.")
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
        if name not in (pins := self.pins()):
            raise InputError(f"{name} is not pinned. These are: {', '.join(pins) or 'none'}.")
        remove(self.folder / name)
