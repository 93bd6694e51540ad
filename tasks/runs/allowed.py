"""What a form in the browser may name: files of Python, and servers that get the run's key.

A command in a shell may name anything, since whoever types it could run that file anyway.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from vlmcore.config.fields import is_address
from vlmcore.config.loading import stages_of
from vlmcore.config.run import Config
from vlmcore.config.store import home
from vlmcore.errors import DamagedError, InputError
from vlmcore.store.files import read_manifest, write_manifest

FROM_A_FORM = "VLMFLOW_FROM_A_FORM"
VARIABLE = "VLMFLOW_ALLOW"  # for a worker that `serve` did not start, with commas between
_OF_SERVE = ""


def named_by(config: Config) -> dict[str, str]:
    files = {setting: file for setting, (file, _) in config.own_functions.items()}
    guards = {f"promote.guards[{n}]": guard for n, guard in enumerate(config.promote.guards)}
    for section, scoring in ({"evaluate": config.scoring} | guards).items():
        if scoring and scoring.own_metric:
            files[f"{section}.metric"] = scoring.own_metric[0]
        if scoring and scoring.judge and scoring.judge.server:
            files[f"{section}.judge"] = scoring.judge.server.url
    for section, guard in guards.items():
        if guard.baseline and is_address(guard.baseline):
            files[f"{section}.baseline"] = guard.baseline.partition("#")[0]
    for name, stage in stages_of(config).items():
        files |= {f"stages.{name}.{key}": named for key, named in named_by(stage).items()}
    return files | config.own_servers


def spelled(name: str) -> str:
    """An address, or a path with its links resolved."""
    if is_address(name := name.strip()):
        return name.rstrip("/")
    return str(Path(name).expanduser().resolve())


def allow(names: Iterable[str] | None, by_deployment: Mapping[str, Iterable[str]]) -> None:
    """`names` replace those of the last `serve`. A deployment's last as long as it does."""
    listed = _listed() | {name: [*map(spelled, own)] for name, own in by_deployment.items()}
    if names is not None:
        listed[_OF_SERVE] = [*map(spelled, names)]
    write_manifest(_path(), {"allowed": {name: own for name, own in listed.items() if own}})


def require_allowed(config: Config) -> None:
    if FROM_A_FORM not in os.environ:
        return
    allowed = [name for own in _listed().values() for name in own]
    allowed += map(spelled, filter(str.strip, os.environ.get(VARIABLE, "").split(",")))
    for setting, name in named_by(config).items():
        if not any(f"{spelled(name)}/".startswith(f"{own.rstrip('/')}/") for own in allowed):
            raise InputError(
                f"{setting}: a form may not name {name}. Whoever starts the worker can allow it, "
                f"with `vlmflow serve --allow {name}`."
            )


def require_existing(names: Iterable[str]) -> None:
    for name in names:
        if not (is_address(name.strip()) or (name.strip() and Path(spelled(name)).exists())):
            raise InputError(f"--allow: {name!r} is no file, folder or http address")


def _listed() -> dict[str, list[str]]:
    with suppress(DamagedError):
        return read_manifest(_path())["allowed"]
    return {}


def _path() -> Path:
    return home() / "allowed.json"
