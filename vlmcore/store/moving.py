"""Paths that were written down while the store lay somewhere else.

Records and manifests hold absolute paths, which people and other tools read. Each is taken from
the store's present root when it is read.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError
from vlmcore.store.files import MANIFEST, entries, read_manifest
from vlmcore.store.root import KINDS

_IN_A_STORE = re.compile(rf"(/.*)/((?:{'|'.join(KINDS)})/[0-9a-f]{{20}}|runs/[^/]+)(/.*)?")


def moved_record(fields: dict[str, Any], root: Path) -> dict[str, Any]:
    """A run's record as it would be, had the run been made in `root`."""
    own = {*fields["entries"], f"runs/{fields['run']}"}
    earlier: set[Path] = set()

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, str) and (found := _IN_A_STORE.fullmatch(value)) and found[2] in own:
            earlier.add(Path(found[1]))
            return f"{root}/{found[2]}{found[3] or ''}"
        return value

    fields = moved(fields)
    for old in earlier - {root}:
        if fields["config"]["store"]["path"]:
            fields["config"]["store"]["path"] = str(root)
        if fields["mlflow_uri"] == f"sqlite:///{old.parent}/mlflow.db":  # it moved with its home
            fields["mlflow_uri"] = f"sqlite:///{root.parent}/mlflow.db"
    return fields


def possible_places(folder: Path, root: Path) -> Iterator[Path]:
    """Where a folder that the store refers to may be now, likeliest first. Check its content."""
    if found := _IN_A_STORE.fullmatch(str(folder)):
        places = [Path(f"{root}/{found[2]}{found[3] or ''}"), folder]
    else:  # it may have moved along, beside the store or beside VLMFLOW_HOME
        tails = [folder.relative_to(parent) for parent in reversed(folder.parents)]
        places = [folder, *(near / tail for near in root.parents[:2] for tail in tails)]
    return (place for place in dict.fromkeys(places) if place.is_dir())


def entry_of(path: str | Path) -> str | None:
    """The name, such as `models/KEY`, of the entry that holds a path in any store."""
    found = _IN_A_STORE.fullmatch(str(path))
    return found[2] if found else None


def bases_of(entry: Path) -> Iterator[str]:
    """The entries without which an adapter or a checkpoint in this one would not load."""
    return filter(None, map(entry_of, folders_below(entry)))


def folders_below(entry: Path) -> Iterator[str]:
    for folder in (entry / "model", *entries(entry / "checkpoints")):
        with suppress(DamagedError):
            if base := read_manifest(folder / MANIFEST).get("base"):
                yield from (base["folder"], *base["overlays"])


def hub_name(folder: Path) -> str | None:
    """Of a snapshot in the hub's cache, whose own name is the revision."""
    found = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder))
    return found[1].replace("--", "/") if found else None
