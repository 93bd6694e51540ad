"""`stages:`, which chains recipes in one run.

A pipeline's config is its last stage's, with the whole settings of the others in `earlier_stages`.
So all that works on a run works on a pipeline, and gives the last stage's model and verdict.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vlmcore.config.keys import flatten
from vlmcore.config.typed import annotation_at, as_meant, section_of
from vlmcore.errors import InputError

SHARED = ("name", "store", "tracking", "compute", "precompute")  # every stage has the run's
OF_THE_RUN = (*SHARED, "schedule", "notify", "promote", "earlier_stages")
RESERVED = "retain"  # the steps of that setting begin so
MOST_STAGES = 32
_REFERENCE = re.compile(r"@(\w+)")


def stage_named(path: object) -> str | None:
    """The stage whose model `@NAME` means."""
    found = _REFERENCE.fullmatch(path.strip()) if isinstance(path, str) else None
    return found[1] if found else None


def named_stages(stages: Any, recipe: Any, origin: str) -> dict[str, dict[str, Any]]:
    """Each stage's own settings. One without a `name` goes by its recipe."""
    if not (isinstance(stages, list) and stages and all(isinstance(x, dict) for x in stages)):
        raise InputError(f"{origin}: stages: should be a list, each item with its `recipe`")
    if len(stages) > MOST_STAGES:
        raise InputError(f"{origin}: stages: {len(stages):,} are past the limit of {MOST_STAGES}")
    found: dict[str, dict[str, Any]] = {}
    for number, stage in enumerate(stages):
        own = {as_meant(key, str): value for key, value in stage.items()}
        name = str(as_meant(own.pop("name", None) or own.get("recipe") or recipe or number, str))
        where = f"{origin}: stages[{number}]"
        if name in found or name == RESERVED or not re.fullmatch(r"\w{1,30}", name):
            raise InputError(f"{where}: give it a `name` of its own, of letters, digits and _")
        if key := next((key for key in (*OF_THE_RUN, "stages") if key in own), None):
            raise InputError(f"{where}: {key} is the whole run's. Move it to the top level.")
        found[name] = own
    return found


def laid_over(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: laid_over(base.get(key), value) for key, value in changes.items()}
    return changes


def taken_by(defaults: Any, own: type[BaseModel], others: list[type[BaseModel]]) -> Any:
    """The defaults, less those that are only for `others`. One that no stage knows is an error."""
    if not isinstance(defaults, dict):
        return defaults
    found: dict[str, Any] = {}
    for key, value in defaults.items():
        theirs = [other.model_fields[key] for other in others if key in other.model_fields]
        if key not in own.model_fields:
            found |= {} if theirs else {key: value}
        elif inner := section_of(own.model_fields[key].annotation):
            sections = filter(None, (section_of(field.annotation) for field in theirs))
            found[key] = taken_by(value, inner, [*sections])
        else:
            found[key] = value
    return found


def require_a_default(
    key: str, stages: Mapping[str, Any], classes: Mapping[str, type[BaseModel]]
) -> None:
    """An override that every stage replaces would be passed over in silence."""
    takers = (x for x in stages if reduce(annotation_at, key.split("."), classes[x]) is not Any)
    replaces = {name: key in flatten(as_meant(stages[name], classes[name])) for name in takers}
    if replaces and all(replaces.values()):
        raise InputError(
            f"{key}: each stage has its own, so this would change none. Write "
            f"stages.{[*replaces][-1]}.{key}."
        )


def refuse_predictions(data: Mapping[str, Any], earlier: Mapping[str, Any], origin: str) -> None:
    """Every stage's rows are read before the first begins, so these would be an older run's."""
    for name, out in ((x, own["predict"]["out"]) for x, own in earlier.items() if "predict" in own):
        for source in (*data.get("train", ()), *data.get("eval", ())):
            if Path(out).is_relative_to(source) or fnmatch(out, source):
                raise InputError(
                    f"{origin}: it reads {out}, which {name} writes, but all rows are read before "
                    "the first stage. Use two runs, or `distill` with answers: teacher."
                )


def references_in(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each setting that names a stage's model, and that stage."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from references_in(value, f"{prefix}{key}.")
        elif key in ("path", "model", "models"):
            names = map(stage_named, value if isinstance(value, list) else [value])
            yield from ((prefix + key, name) for name in names if name)
