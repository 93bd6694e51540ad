"""Notes that outlive a killed run or an MLflow outage, so that another process can reconcile them.

A run holds a lock on its note. So a note that nobody holds is one whose process has gone.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmcore.config.store import home
from vlmcore.errors import redact
from vlmcore.store.files import entries
from vlmcore.store.leases import Lease
from vlmflow.tasks.services.addresses import tracking_uri


class Note(Lease):
    """It has a `store`, and either the name of a `champion`, or a `run` and whether that was
    `killed`. A run's is named by its Prefect flow run."""

    @classmethod
    def of(cls, flow_run: str) -> "Note":
        return cls(_folder() / flow_run)

    def read(self) -> dict[str, Any]:
        with suppress(ValueError):  # its writer was killed, or has not got there yet
            return json.loads(self.path.read_bytes())
        return {}

    def write(self, store: Path, **about: object) -> None:
        note = {"store": str(store), "mlflow": redact(tracking_uri()), **about}
        self.path.write_text(json.dumps(note))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


def abandoned_notes() -> Iterator[Note]:
    """Those for this process's MLflow server, each held until the next is yielded."""
    for path in entries(_folder()):
        with Note(path) as note:
            if not note.try_acquire():
                continue
            if not (content := note.read()):
                note.discard()
            elif content["mlflow"] == redact(tracking_uri()):
                yield note


def _folder() -> Path:
    return home() / "unsettled"
