"""A sweep's configs: one for each combination of `KEY=a,b,c`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path

from vlmcore.config.keys import lasting
from vlmcore.config.loading import load_config
from vlmcore.config.operation import SWEEP_TAG
from vlmcore.config.run import NAME_LENGTH, Config
from vlmcore.errors import InputError
from vlmcore.hashing import digest

MAX_RUNS = 256
_SHARED = ("recipe", "name", "store")


@dataclass(frozen=True)
class Sweep:
    """A grid's name, and its configs."""

    name: str
    configs: list[Config]


def load_sweep(path: str | Path, grid: Sequence[str]) -> Sweep:
    """Every config is checked now, so that a mistake in the last does not wait its turn."""
    axes = _axes(grid)
    varied = [key for key, values in axes.items() if len(values) > 1]
    if not varied:
        raise InputError("give a setting several values, as in elbo_kto.beta=0.05,0.1,0.2")
    if fixed := [key for key in varied if key.partition(".")[0] in _SHARED]:
        raise InputError(f"{fixed[0]} must be the same for all of a sweep's runs")
    if (size := prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"this grid has {size:,} runs, and a sweep takes up to {MAX_RUNS}")
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    configs = [load_config(path, map("=".join, point.items())) for point in points]
    base = configs[0].name or configs[0].recipe
    # The same command gives the same names, and so continues the same sweep.
    name = f"{base}-sweep-{digest(list(map(lasting, configs)))[:4]}"
    labels = [_label(base, {key: point[key] for key in varied}) for point in points]
    for config, point, label in zip(configs, points, labels, strict=True):
        if len(label) > NAME_LENGTH or labels.count(label) > 1:
            label = f"{label[: NAME_LENGTH - 7]}-{digest(point)[:6]}"
        config.name = label
        config.tracking.tags[SWEEP_TAG] = name
    return Sweep(name, configs)


def _axes(grid: Sequence[str]) -> dict[str, list[str]]:
    pairs = [item.partition("=") for item in grid]
    for key, equals, _ in pairs:
        if not equals:
            raise InputError(f"{key!r} is not of the form KEY=a,b,c. Leave out spaces in a list.")
    for key, count in Counter(key.strip() for key, _, _ in pairs).items():
        if count > 1:
            raise InputError(f"{key} is given twice. List its values once, as in {key}=a,b")
    return {key.strip(): _values(text) for key, _, text in pairs}


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return list(dict.fromkeys(filter(None, map(str.strip, values)))) or [""]


def _label(base: str, point: dict[str, str]) -> str:
    """A name such as `kto-beta-0.1`, which tells the runs apart in a chart's legend."""
    parts = (f"{key.rpartition('.')[2]}-{Path(value).name}" for key, value in point.items())
    return re.sub(r"[^\w.]+", "-", "-".join([base, *parts])).strip("-")
