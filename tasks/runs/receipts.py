"""A finished run's receipt, from which the same command learns that it has nothing to do.

Reading one imports neither torch nor a server's client. It can only spare a run: if there is any
doubt, the run starts as usual and reuses what is stored.
"""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

import vlmcore
from vlmcore.config.data import Data
from vlmcore.config.loading import stages_of
from vlmcore.config.placement import find_placement
from vlmcore.config.run import Config
from vlmcore.config.store import home
from vlmcore.data.prepare import Prepared
from vlmcore.data.sources import files_digest, find_files
from vlmcore.errors import VlmflowError
from vlmcore.evaluation.own_reads import Reads
from vlmcore.hashing import digest, digest_bytes
from vlmcore.models.source import Source, still_means
from vlmcore.store.champions import Champions
from vlmcore.store.files import read_manifest, write_manifest
from vlmcore.store.names import Names
from vlmcore.store.root import Store, stamp
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.tasks.runs.notes import abandoned_notes
from vlmflow.tasks.services.addresses import embedded_tracking_uri, tracking_uri


class _Receipt(BaseModel):
    """What was looked up is as the `Store` noted it, and is given to the checks in that form."""

    surroundings: str
    results: str
    names: dict[str, tuple[str, str | None]]
    models: list[tuple[str, str | None, Source]]
    rows: list[tuple[list[str], list[str], str, list[str]]]
    functions: list[tuple[str, str, str, str, str]]


def surroundings_of(config: Config, store: Store) -> str | None:
    """A digest of the settings, the small files that they name, the code and the machine.

    None for a run that depends on something remote, which cannot be checked from here.
    """
    configs = [config, *stages_of(config).values()]
    settings = [own.model_dump(mode="json") for own in configs]
    texts = sorted(set(_texts(settings)))
    if any("://" in text for text in texts) or find_placement(config.compute).kind == "copies":
        return None
    packages = Path(vlmcore.__file__).parent, Path(__file__).parents[2]
    libraries = sorted({path for path in sys.path if path.endswith("-packages")})
    try:
        paths = (path for path in map(Path, texts) if path.is_absolute())
        contents = {str(path): store.file_digest(path) for path in paths if path.is_file()}
    except OSError:  # the run will say which
        return None
    return digest(
        [
            *(settings, contents),
            *(_stamps(packages, ".py"), [stamp(Path(path)) for path in libraries]),
            # The devices decide `model.dtype: auto`.
            *(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")),
            *(sorted(map(str, Path("/dev").glob("nvidia[0-9]*"))), str(home()), tracking_uri()),
        ]
    )


def write_receipt(record: RunRecord, store: Store, surroundings: str | None) -> None:
    """`store` is the one through which the run looked everything up."""
    pins = [record.pins or {}, *record.stage_pins]
    # An installed recipe may read anything, and rows that failed are tried again.
    is_settled = not (record.rows_failed or any(own.get("code") for own in pins))
    if surroundings and record.is_finished and record.made and is_settled:
        with suppress(OSError):  # it only saves time
            receipt = _Receipt(
                surroundings=surroundings,
                results=_results(record, store),
                names=store.names_read,
                models=[*store.models_read.values()],
                rows=store.rows_read,
                functions=sorted(set(store.functions_read)),
            )
            write_manifest(_path(record, store), receipt.model_dump(mode="json"))


def unchanged_run(config: Config) -> RunRecord | None:
    """The run that `NAME@latest` means, if all that it read and made is as it left it."""
    with Store(config.store.folder) as store, suppress(VlmflowError, OSError, ValidationError):
        record = Runs(store).latest(config.name or config.recipe)
        if not (record and _path(record, store).exists()):
            return None
        receipt = _Receipt.model_validate(read_manifest(_path(record, store)))
        if (
            receipt.surroundings == surroundings_of(config, store)
            and receipt.results == _results(record, store)
            and _is_tracked()
            and all(_has_same_rows(store, *own) for own in receipt.rows)
            and all(still_means(*own, store) for own in receipt.models)
            and all(_means_the_same(store, name, *own) for name, own in receipt.names.items())
            and all(_is_same_function(store, *own) for own in receipt.functions)
        ):
            return record
    return None


def _has_same_rows(
    store: Store, train: list[str], held_out: list[str], files: str, folders: list[str]
) -> bool:
    found = find_files(Data.model_construct(train=train, eval=held_out))
    return files_digest(found, store) == files and all(
        rows.has_same_images() and rows.is_settled() for rows in map(Prepared, map(Path, folders))
    )


def _means_the_same(store: Store, name: str, run: str, model: str | None) -> bool:
    return ((found := Names(store).find(name)).run, found.model) == (run, model)


def _is_same_function(
    store: Store, file: str, name: str, code: str, cwd: str, version: str
) -> bool:
    now = Path(file).read_bytes()
    is_same = digest_bytes(now) == code and Path(cwd) == Path.cwd()
    return is_same and not Reads(store, file, name, now, cwd, version).has_changed()


def _is_tracked() -> bool:
    """Whether MLflow lacks nothing, as far as this machine knows."""
    is_lost = tracking_uri() == embedded_tracking_uri() and not (home() / "mlflow.db").exists()
    return not (is_lost or list(abandoned_notes()))


def _results(record: RunRecord, store: Store) -> str:
    paths = [store.root / entry for entry in record.entries]
    paths += [Path(file) for step in record.steps for file in step.files or ()]
    paths += [Runs(store).folder(record.run) / "run.json", Champions(store).root / record.title]
    paths += map(Path, Champions(store).read(record.title).exports)
    return digest(_stamps(paths))


def _stamps(paths: Sequence[Path], suffix: str = "") -> list[tuple[str, list[int] | None]]:
    """Of these files, and of all in these folders."""
    files = [str(path) for path in paths if not path.is_dir()]
    for folder, _, names in (found for path in paths for found in os.walk(path, followlinks=True)):
        files += [f"{folder}/{name}" for name in names if name.endswith(suffix)]
    return [(file, stamp(Path(file))) for file in sorted(files)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _path(record: RunRecord, store: Store) -> Path:
    return Runs(store).folder(record.run) / "receipt.json"
