"""The rows that trained a run's model and every model before it, as far as the store knows."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vlmcore.data.examples import Examples
from vlmcore.data.overlap import Overlap
from vlmcore.data.prepare import Prepared, reopen
from vlmcore.errors import DamagedError
from vlmcore.models.source import Source
from vlmcore.store.garbage import models_of
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs


def overlap_with_training(
    rows: Examples, prepared: Mapping[str, Prepared], models: Iterable[Source], store: Store
) -> Overlap:
    """`rows` are of `prepared`'s held-out ones, and `models` are those that the run names."""
    trained = [*filter(None, map(prepared.get, ("train", "retain"))), *_rows_behind(models, store)]
    trained = [*{(own.folder, own.side): own for own in trained}.values()]
    found = Overlap.of(rows, [own.examples for own in trained])
    is_trained = found.is_trained.copy()
    for own in trained:
        is_trained |= _from_the_same_place(rows, prepared["eval"], own)
    return replace(found, is_trained=is_trained, shares_image=found.shares_image & ~is_trained)


def inherited_rows(
    trained: Prepared, models: Iterable[Source], store: Store
) -> list[tuple[str, float | None]]:
    """The rows behind `models`, for a record to hold, so that they outlast their own runs.

    A growing folder's earlier rows are among its present ones, and need not be held again.
    """
    own, found = set(trained.examples.column("identity")), set()
    for rows in _rows_behind(models, store):
        if not own.issuperset(rows.examples.column("identity")):
            store.use(rows.folder)
            found.add((str(rows.folder.relative_to(store.root)), rows.side and rows.side[1]))
    return sorted(found, key=str)


def _rows_behind(models: Iterable[Source], store: Store) -> Iterator[Prepared]:
    waiting, records = list(models), Runs(store).all()
    while waiting:
        model = waiting.pop()
        entries = set(model.entries)
        for record in [own for own in records if not entries.isdisjoint(models_of(own))]:
            records.remove(record)
            own = record.model_dump(include={"config", "source", "pins", "prepared"})
            folders: list[tuple[Any, Any]] = [*record.inherited]
            for stage in (*record.stages.values(), own):
                pins, share = stage["pins"] or {}, stage["config"]["data"].get("eval_share")
                named = stage["source"], *pins.get("models", {}).values()
                waiting += map(Source.model_validate, named)
                folders += [(stage["prepared"].get("train"), share), (pins.get("retained"), None)]
            for folder, share in folders:
                with suppress(DamagedError, FileNotFoundError):  # its rows are gone
                    found = reopen(store, {"train": folder}, share)["train"] if folder else None
                    if found and found.examples:
                        yield found


def _from_the_same_place(rows: Examples, held_out: Prepared, trained: Prepared) -> np.ndarray:
    """A row of a training file is one however it is read, as under another `data.prompt`."""
    found = np.zeros(len(rows), bool)
    names = {}
    with suppress(DamagedError):  # of an earlier run, which this one cannot mend
        names = {content: name for _, name, content in trained.files}
    shared = [(name, names[content]) for _, name, content in held_out.files if content in names]
    if shared:
        own, others = rows.column("file"), trained.examples.column("file")
        for name, other in shared:
            numbers = trained.examples.column("row")[others == other]
            found |= (own == name) & np.isin(rows.column("row"), numbers)
    return found
