"""What a config's names stood for when its run began."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

from vlmcore.errors import InputError, disk_remedy
from vlmcore.hashing import digest_bytes
from vlmcore.models.source import Source


class Subrecipe(BaseModel):
    """A recipe inside a run, with the fields of a run's record from which a recipe is built."""

    config: dict[str, Any]
    source: dict[str, Any]
    pins: dict[str, Any]
    prepared: dict[str, str]
    share: float | None = None  # of its rows, for one that answers another's `data.eval_share`


class Pins(BaseModel):
    """Models and small files, each by the setting that names it. `model.path` is not among them.

    They are in the run's record, so its workers, ranks and retries never look a name up.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    models: dict[str, Source] = {}
    files: dict[str, bytes] = {}
    code: dict[str, str] = {}  # the version of an installed recipe
    answers_grow: bool = False  # if not, a `max_new_tokens` that was left out stood for 128
    versions: dict[str, str] = {}  # of what each of the user's functions reads
    cwd: str | None = None  # in which those functions run
    session: str | None = None  # keys a server's answers, where nothing says what its weights are
    flops: float = 0  # of the run's devices, so that all its processes weigh a cost alike
    judge: Source | None = None  # apart from `models`, since nothing is trained from it
    stages: dict[str, Subrecipe] = {}  # of a pipeline, before the last
    retained: str | None = None  # the folder of `retain`'s prepared rows
    is_put_forward: bool = False  # by `vlmflow promote`, so it has the gate whatever its settings
    contest: dict[str, Subrecipe] = {}  # while the gate is at work
    rivals: list[Source] = []  # in such a part, scored in place of the starting model

    @property
    def fingerprints(self) -> dict[str, object]:
        models = {setting: source.fingerprints for setting, source in self.models.items()}
        models |= {"judge": self.judge.fingerprints} if self.judge else {}
        files = {setting: digest_bytes(content) for setting, content in self.files.items()}
        files |= {f"{setting} version": version for setting, version in self.versions.items()}
        return models | files | ({"answers_grow": True} if self.answers_grow else {})


@contextmanager
def resolving(setting: str) -> Iterator[None]:
    """Errors about a model then name `setting`, in place of `model.path`."""
    try:
        yield
    except (InputError, OSError) as error:
        if disk_remedy(error):
            raise
        raise InputError(f"{setting}: {str(error).removeprefix('model.path: ')}") from error
