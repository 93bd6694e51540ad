"""The Python API. Each function returns what its command prints with `--json`.

The command runs in a process of its own. So the caller's Prefect and MLflow settings stay as
they are.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import IO, Any

from ruamel.yaml import YAML

from vlmcore.config.loading import build_config
from vlmcore.config.run import Config
from vlmcore.errors import InputError, RunError
from vlmcore.lifeline import OWNER_VARIABLE
from vlmflow.api.rows_in_memory import as_files, image_of

_RELAY_SECONDS = 5

ConfigLike = Config | Mapping[str, Any] | str | Path
Rows = Any
"""A path or a hub name, a list of dicts, a DataFrame or a `datasets.Dataset`."""


def run(config: ConfigLike, *overrides: str, until: str | None = None) -> dict[str, Any]:
    """Run a config, reusing what is stored. `overrides` are `KEY=VALUE`.

    In a dict, `data.train` and `data.eval` may be rows in memory, with PIL images.

    Raises `InputError` for a bad config or file, and `RunError` if the run fails. The error's
    `run` then names the run, for `status` and `retry`.
    """
    return _with_config("run", config, overrides, until=until)


def plan(
    config: ConfigLike,
    *overrides: str,
    row: int | str | None = None,
    gpu: str | None = None,
    count: int | None = None,
    host_memory: float | None = None,
) -> dict[str, Any]:
    """Check a config and its data, and say what a run would reuse, compute and need.

    With `gpu`, that is on `count` such cards, in nodes that have `host_memory` GiB.
    """
    machine = {"gpu": gpu, "count": count, "host-memory": host_memory}
    return _with_config("plan", config, overrides, row=row, **machine)


def predict(
    model: str | Path,
    data: Rows,
    *overrides: str,
    out: str | Path,
    store: str | Path | None = None,
) -> dict[str, Any]:
    """Write each row of `data` to `out`, with the model's answer as `prediction`."""
    with _source(data) as (path, root):
        return _call("predict", [str(model), path, *root, *overrides], out=out, store=store)


def evaluate(
    data: Rows,
    *overrides: str,
    models: str | Path | Sequence[str | Path] = (),
    metric: str | None = None,
    by: str | None = None,
    store: str | Path | None = None,
) -> dict[str, Any]:
    """Score each model on the same rows, against the first. With none, the rows' `prediction`."""
    options = {"model": _listed(models), "metric": metric, "by": by, "store": store}
    with _source(data) as (path, root):
        return _call("evaluate", [path, *root, *overrides], **options)


def generate(
    model: str | Path,
    prompt: str = "",
    *overrides: str,
    images: Any = (),
    videos: str | Path | Sequence[str | Path] = (),
    system: str | None = None,
    temperature: float = 0,
    seed: int | None = None,
    max_new_tokens: int | None = None,
    schema: str | Path | None = None,
    store: str | Path | None = None,
) -> dict[str, Any]:
    """Try a model on one prompt. `images` are paths or PIL images. The answer is under `text`."""
    with TemporaryDirectory() as folder:
        paths = []
        for number, image in enumerate(_listed(images)):
            found = image if isinstance(image, str | Path) else image_of(image)
            if isinstance(content := found, bytes):
                (found := Path(folder, f"{number}.png")).write_bytes(content)
            paths.append(found)
        options: dict[str, object] = {
            "image": paths,
            "video": _listed(videos),
            "system": system,
            "seed": seed,
            "schema": schema,
        }
        options |= {"temperature": temperature, "max-new-tokens": max_new_tokens, "store": store}
        return _call("generate", [str(model), prompt, *overrides], **options)


def export(
    model: str | Path,
    folder: str | Path,
    *overrides: str,
    dtype: str = "auto",
    adapter: bool = False,
    gguf: bool | str = False,
    check_rows: int | None = None,
    push: str | None = None,
    public: bool = False,
    store: str | Path | None = None,
) -> dict[str, Any]:
    """Write and check a model: merged, as `gguf`, or the `adapter` alone. `push` is for the hub."""
    options: dict[str, object] = {
        "dtype": dtype,
        "adapter": adapter,
        "push": push,
        "public": public,
        "store": store,
    }
    options |= {"gguf": "f16" if gguf is True else gguf, "check-rows": check_rows}
    return _call("export", [str(model), str(folder), *overrides], **options)


def compare(
    *runs: str,
    by: str | None = None,
    reverse: bool = False,
    best: str | None = None,
    plot: str | Path | None = None,
    store: str | Path | None = None,
) -> dict[str, Any]:
    """Rank runs, `NAME@latest`s or sweeps, with the settings that differ and their metrics."""
    return _call("compare", list(runs), by=by, reverse=reverse, best=best, plot=plot, store=store)


def retry(
    run: str, *overrides: str, task: str | None = None, store: str | Path | None = None
) -> dict[str, Any]:
    """Finish a failed run, or re-run one of its tasks alone."""
    return _call("retry", [run, *overrides], task=task, store=store)


def promote(run: str, *, force: bool = False, store: str | Path | None = None) -> dict[str, Any]:
    """Put a run through the gate or, with `force`, past it. The outcome is under `promotion`."""
    return _call("promote", [run], force=force, store=store)


def rollback(name: str, *, store: str | Path | None = None) -> dict[str, Any]:
    """Go back to the champion before, whose run this returns."""
    return _call("rollback", [name], store=store)


def status(run: str | None = None, *, store: str | Path | None = None) -> dict[str, Any]:
    """One run's steps and tasks, or all runs under the key `runs`."""
    return _call("status", [run] if run else [], store=store)


def _with_config(
    command: str, config: ConfigLike, overrides: tuple[str, ...], **options: object
) -> dict[str, Any]:
    if isinstance(config, str | Path):
        return _call(command, [str(config), *overrides], **options)
    with ExitStack() as held:
        if not isinstance(config, Config):
            if isinstance(data := config.get("data"), Mapping):
                config = {**config, "data": held.enter_context(as_files(data))}
            config, overrides = build_config(config, overrides), ()
        path = Path(held.enter_context(TemporaryDirectory())) / "config.yaml"
        YAML(typ="safe").dump(config.model_dump(mode="json"), path)
        return _call(command, [str(path), *overrides], **options)


@contextmanager
def _source(data: Rows) -> Iterator[tuple[str, list[str]]]:
    """Its name for a command, and the override that rows in memory need."""
    with as_files({"eval": data}) as found:
        if not isinstance(found["eval"], str | Path):
            raise InputError("data: give one path, or rows")
        root = [f"data.image_root={found['image_root']}"] if "image_root" in found else []
        yield str(found["eval"]), root


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, values in options.items():
        for value in _listed(values):
            if value is not None and value is not False:
                yield f"--{name}" if value is True else f"--{name}={value}"


def _relay(reading: IO[str], to: IO[str]) -> None:
    with reading:
        for line in reading:
            print(line, end="", file=to, flush=True)


@contextmanager
def _own_stderr() -> Iterator[int | None]:
    """In a notebook `sys.stderr` is the cell's, which a process cannot inherit."""
    if sys.stderr is sys.__stderr__:
        yield None
        return
    reading, writing = os.pipe()
    lines = os.fdopen(reading, errors="replace")
    (relay := Thread(target=_relay, args=(lines, sys.stderr), daemon=True)).start()
    try:
        yield writing
    finally:
        os.close(writing)
        relay.join(_RELAY_SECONDS)


def _call(command: str, arguments: list[str], **options: object) -> dict[str, Any]:
    line = ["-P", "-m", "vlmflow", command, "--json", *_flags(options), "--", *arguments]
    with (
        _own_stderr() as stderr,
        subprocess.Popen(
            [sys.executable, *line],
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=os.environ | {OWNER_VARIABLE: str(os.getpid())},
            start_new_session=True,
        ) as process,
    ):
        try:
            output = process.communicate()[0]
        except KeyboardInterrupt:
            while process.poll() is None:  # the first saves a checkpoint, and the second does not
                process.send_signal(signal.SIGINT)
                with suppress(KeyboardInterrupt):
                    process.communicate()
            raise
    if not output:
        kind = InputError if process.returncode == 2 else RunError  # a flag's value was refused
        raise kind(f"vlmflow {command} ended with status {process.returncode}")
    report = json.loads(output)
    if process.returncode:
        error = (InputError if process.returncode == 2 else RunError)(report["error"])
        error.run = report.get("run")
        raise error
    return report
