"""How `prepare`, `plan` and tables fare as they grow. No weights are loaded."""

import json
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.memory import PrivateMemory, return_freed_memory
from benchmarks.runs import SMOLVLM, command, opened, text_settings, write_picture, write_rows
from benchmarks.timing import Stopwatch, in_fresh_process
from vlmcore.data.sources import find_files
from vlmcore.hashing import digest
from vlmcore.recipes.elbo_kto.estimates import Estimates
from vlmcore.steps.precompute import Precompute
from vlmcore.store.root import Store
from vlmcore.store.tables import TENSORS, Table

SHARD_ROWS = 256
_BOUNDS = {"b": [-1.0] * 8, "l": [1] * 8, "sums": [1] * 8}
_REPEATS = 3


def growth(folder: Path) -> dict[str, Any]:
    """`prepare`, and finding that a full table lacks no row, for 100,000 and 1,000,000 rows."""
    return_freed_memory()
    small, large = (in_fresh_process(_grow, folder / str(n), n) for n in (10**5, 10**6))
    ratios = {name: large[name]["cpu"] / small[name]["cpu"] for name in ("prepare", "index")}
    return {"100,000 rows": small, "1,000,000 rows": large, "cpu_ratio": ratios}


def _grow(folder: Path, count: int) -> dict[str, Any]:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # both sizes get one core
    recipe = opened(text_settings(folder, count, words=8))
    with Stopwatch() as preparing:
        data = recipe.config.data
        recipe.prepare(find_files(data))
    job = recipe.step("bref", Precompute).job()
    assert len(job.examples) == count
    for keys in job.cut(job.missing(), recipe.config.precompute):
        job.table.write(dict.fromkeys(keys, _BOUNDS), Estimates.schema)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    indexed = in_fresh_process(_index, recipe.config.model_dump(mode="json"))
    return {"prepare": preparing.seconds, **indexed, "peak_gb": peak / 1e9}


def _index(settings: dict[str, Any]) -> dict[str, Any]:
    """As each worker and rank does it: the rows' index, and the table's."""
    recipe = opened(settings)
    data = recipe.config.data
    recipe.prepare(find_files(data))
    job = recipe.step("bref", Precompute).job()
    with PrivateMemory() as memory:
        assert not job.missing()
    times = []
    for _ in range(5):
        again = recipe.step("bref", Precompute).job()
        with Stopwatch() as indexing:
            again.missing()
        times.append(indexing.seconds)
    held, most = ((x - memory.before) / len(job.examples) for x in (memory.after, memory.peak))
    fastest = min(times, key=lambda seconds: seconds["cpu"])
    return {"index": fastest, "index_private_bytes_a_row": {"held": held, "peak": most}}


def shards(folder: Path) -> dict[str, Any]:
    """Opening a table of 5,000 shards, which checks each one's manifest and index."""
    count = 5000 * SHARD_ROWS
    _fill(_table(folder), map(digest, range(count)))
    with Stopwatch() as opening:
        assert digest(count - 1) in _table(folder)
    return {"rows": count, "open": opening.seconds}


def reads(folder: Path) -> dict[str, Any]:
    """A teacher table of 4 GB, with a 7B model's states for 10 to 50 tokens a row."""
    generator, keys = np.random.default_rng(0), [digest(number) for number in range(640)]
    states = torch.randn(29, 50, 3584).bfloat16()
    for own in np.array_split(keys, 5):
        values = {key: {"states": states[:, : generator.integers(10, 51)]} for key in own.tolist()}
        _table(folder).write(values, pa.schema([]))
    table, files = _table(folder), sorted(folder.rglob(TENSORS))
    buffer = bytearray(2**23)

    def straight() -> None:
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def shuffled() -> None:
        for key in generator.permutation(keys).tolist():
            table[key]

    def rate(read: Callable[[], None], cached: bool) -> float:
        for path in () if cached else files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        read()
        return sum(path.stat().st_size for path in files) / (time.perf_counter() - started) / 1e9

    result = {}
    for name, cached in (("from_disk", False), ("from_page_cache", True)):
        rates = [[rate(read, cached) for read in (straight, shuffled)] for _ in range(_REPEATS)]
        whole, by_row = map(statistics.median, zip(*rates, strict=True))
        result[name] = {"straight_gb_s": whole, "shuffled_gb_s": by_row, "ratio": by_row / whole}
    return result


def plan(folder: Path) -> dict[str, Any]:
    """`vlmflow plan` on 10,000 rows that an earlier call has prepared."""
    write_picture(folder / "0.jpg", seed=0)
    rows = ({"image": "0.jpg", "question": f"What is {n}?", "answer": "a"} for n in range(10**4))
    pictures = {
        "recipe": "sft",
        "model": {"path": SMOLVLM, "image_splitting": False},
        "data": {"train": str(write_rows(folder / "sft.jsonl", rows))},
        "train": {"lora": {"r": 16}},
    }
    result = {}
    for settings in (text_settings(folder, 10**4, words=60), pictures):
        config = folder / "run.yaml"
        config.write_text(json.dumps(settings))
        command(folder, "plan", config)
        with Stopwatch() as planning:
            report = command(folder, "plan", config)
        assert report["rows"]["kept"] == 10**4
        result[report["recipe"]] = planning.seconds
    return result


def _table(folder: Path) -> Table:
    return Table(Store(folder).entry("tables", {"name": "benchmark"}))


def _fill(table: Table, keys: Iterator[str]) -> None:
    while own := list(islice(keys, SHARD_ROWS)):
        table.write(dict.fromkeys(own, _BOUNDS), Estimates.schema)
