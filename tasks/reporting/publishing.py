"""Moving `NAME@champion`, and bringing what production loads into step with it.

The store's history is the truth. A new champion's export is written first, so a model that cannot
be exported is not promoted. Then the history changes, and the folder is swapped. A note is written
before all this and outlives a kill or an outage, so that `reconcile.py` does whatever is left.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vlmcore.errors import InputError
from vlmcore.evaluation.promotion import Decision
from vlmcore.hashing import digest
from vlmcore.store.champions import CHAMPION, Champions, Change, Title
from vlmcore.store.files import TEMPORARY, remove, staged
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord
from vlmcore.store.swapping import SwappedFolder
from vlmflow.tasks.runs.notes import Note

REGISTRY_LAGS = (
    "MLflow's registry lags behind %s@champion (%s). `vlmflow serve` or the next run tries again."
)
_INDEX = "model.safetensors.index.json"


@contextmanager
def publishing(store: Store, name: str) -> Iterator[Title]:
    """Yields the title, which nobody else can change until the folder is in step with it."""
    champions = Champions(store)
    with Note.of(f"{CHAMPION}-{secrets.token_hex(8)}").acquire() as note:
        note.write(store.root, champion=name)
        with champions.lease(name).acquire():
            yield (title := champions.read(name))
            _write_export(store, title)
            champions.save(title)
            _swap(store, title)


def catch_up(store: Store, name: str) -> None:
    champions = Champions(store)
    with champions.lease(name).acquire():
        _write_export(store, title := champions.read(name))
        _swap(store, title)


def enter_decision(
    store: Store, record: RunRecord, decision: Decision, judged: Title
) -> Decision | None:
    """None if the title has moved since it was `judged`."""
    with publishing(store, record.title) as title:
        if title.history != judged.history:
            return None
        against = title.champion and title.champion.run
        title.mirror = record.config["store"].get("mirror")
        _take_export(title, record)
        if decision.promoted and against != record.run:
            own = decision.model_dump(include={"reason", "checks"}) | {"is_tie": decision.is_tie}
            title.history.append(_change_to(store, record, title, action="promoted", **own))
        decision.champion = title.champion.run if title.champion else None
    night = {"time": datetime.now(UTC).isoformat(), "run": record.run, "url": record.prefect_url}
    Champions(store).nights(title.name).append(night | decision.model_dump(exclude={"worse_rows"}))
    return decision


def force(store: Store, run: str) -> Title:
    record = Names(store).find(run)
    if not record.model:
        raise InputError(f"{run} has no finished model. See `vlmflow status {run}`.")
    with publishing(store, record.title) as title:
        change = _change_to(store, record, title, action="forced", reason="A person forced it.")
        if not (title.champion and title.champion.model == change.model):
            change.checks = (record.promotion or {}).get("checks", [])
            title.mirror = record.config["store"].get("mirror") or title.mirror
            _take_export(title, record)
            title.history.append(change)
    return title


def roll_back(store: Store, name: str) -> Title:
    name = name.strip().removesuffix(f"@{CHAMPION}")
    if name not in (known := Champions(store).names()):
        raise InputError(f"{name} has no champion. These have: {', '.join(known) or 'none'}.")
    with publishing(store, name) as title:
        title.history.append(Champions(store).rolled_back(title))
    return title


def exported(title: Title, change: Change) -> Path | None:
    """An export of that champion that holds no GGUF, if there is one."""
    plain = (_version(title, change, path) for path, gguf in title.exports.items() if not gguf)
    return next(filter(Path.exists, plain), None)


def write_export(store: Store, change: Change, folder: Path, name: str, **options: Any) -> None:
    from vlmcore.config.run import ModelSettings
    from vlmcore.models.source import resolve_model
    from vlmflow.tasks.reporting.exporting import Export

    record = Champions(store).record_of(change)
    trusts = record.config["model"]["trust_remote_code"]
    source = resolve_model(ModelSettings(path=record.model, trust_remote_code=trusts), store)
    if record.config["compute"].get("slurm"):  # this machine is not one that the model runs on
        options["check_rows"] = 0
    Export(store, source, record, name, **options).write(folder)


def _change_to(store: Store, record: RunRecord, title: Title, **fields: object) -> Change:
    model, before = Champions(store).stored_as(str(record.model)), title.champion
    own = {"run": record.run, "model": model, "before": before and before.run}
    return Change.model_validate(own | fields)


def _take_export(title: Title, record: RunRecord) -> None:
    if path := (settings := record.config.get("promote", {})).get("export"):
        title.exports.pop(path, None)
        title.exports[path] = settings.get("gguf")


def _in_use(title: Title) -> list[str]:
    """Production may load an earlier run's folder, so that follows too until it is removed."""
    paths = [*title.exports]
    return [*(path for path in paths[:-1] if Path(path).exists()), *paths[-1:]]


def _folder(title: Title, path: str) -> SwappedFolder:
    return SwappedFolder(Path(path), f"{title.name}@{CHAMPION}")


def _version(title: Title, change: Change, path: str) -> Path:
    mark = digest([change.model, title.exports[path]])[:6]
    return _folder(title, path).version(f"{change.run}-{mark}")


def _write_export(store: Store, title: Title) -> None:
    if not (champion := title.champion):
        return
    for path in _in_use(title):
        _folder(title, path).claim()
        if not (version := _version(title, champion, path)).exists():
            with staged(version) as draft:
                write_export(store, champion, draft, name := Path(path).name)
                _name_shards(draft, version.name[-6:])
                if gguf := title.exports[path]:
                    write_export(store, champion, draft / "gguf", name, gguf=gguf)


def _name_shards(folder: Path, mark: str) -> None:
    """A reader that meets a swap between two shards then fails, and never mixes two models."""
    if not (folder / _INDEX).exists():
        return
    index = json.loads((folder / _INDEX).read_bytes())
    names = {x: x.replace("model-", f"model-{mark}-") for x in index["weight_map"].values()}
    for before, after in names.items():
        (folder / before).rename(folder / after)
    index["weight_map"] = {weight: names[file] for weight, file in index["weight_map"].items()}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _swap(store: Store, title: Title) -> None:
    if title.champion:
        for path in _in_use(title):
            _folder(title, path).show(_version(title, title.champion, path).name)
    for leftover in list((Champions(store).root / title.name).glob(f"{TEMPORARY}*")):
        remove(leftover)
