"""The embedded MLflow database, after `VLMFLOW_HOME` has moved."""

import sqlite3
from contextlib import closing

from vlmcore.config.store import home
from vlmflow.tasks.services.addresses import embedded_artifacts_uri, embedded_tracking_uri

_ADDRESSES = (
    *(("experiments", "artifact_location"), ("runs", "artifact_uri")),
    *(("model_versions", "source"), ("model_versions", "storage_location")),
)


def follow_moved_home() -> None:
    """MLflow keeps its artifacts' absolute addresses, and has no call that changes them."""
    path = embedded_tracking_uri().removeprefix("sqlite:///")
    root = embedded_artifacts_uri()
    names = {"home": home().as_uri(), "root": root, "folder": root.removeprefix(home().as_uri())}
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        for table, column in _ADDRESSES:
            database.execute(
                f"update {table} set {column} = :home || substr({column}, instr({column}, :folder))"
                f" where {column} like 'file://%' and instr({column}, :folder)"
                f" and instr({column}, :root) != 1",
                names,
            )
