"""The benchmarks that a hub name stands for. `data/benchmarks.py` reads their rows."""

import re
from dataclasses import dataclass
from typing import Literal

BenchmarkName = Literal[
    "gsm8k", "chartqa", "docvqa", "textvqa", "pope", "vstar", "mmbench", "mmstar", "refcoco"
]
_MIRRORS = {"lmms-lab-encoder": "lmms-lab"}


@dataclass(frozen=True)
class Benchmark:
    """A public data set, with its split and its metric."""

    name: BenchmarkName
    hub_name: str
    split: str  # the one that has answers, after its subset if it needs one
    metric: str
    by: str | None = None


BENCHMARKS: dict[str, Benchmark] = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("gsm8k", "openai/gsm8k", "main:test", "boxed"),
        Benchmark("chartqa", "lmms-lab/ChartQA", "test", "relaxed", by="type"),
        Benchmark("docvqa", "lmms-lab/DocVQA", "DocVQA:validation", "anls"),
        Benchmark("textvqa", "lmms-lab/textvqa", "validation", "vqa"),
        Benchmark("pope", "lmms-lab/POPE", "test", "yes_no", by="category"),
        Benchmark("vstar", "lmms-lab/vstar-bench", "test", "choice", by="category"),
        Benchmark("mmbench", "lmms-lab/MMBench", "en:dev", "choice", by="L2-category"),
        Benchmark("mmstar", "Lin-Chen/MMStar", "val", "choice", by="category"),
        Benchmark("refcoco", "lmms-lab/RefCOCO", "val", "iou"),
    )
}


def benchmark_at(source: str) -> Benchmark | None:
    """The benchmark with this hub name, whatever revision, subset and split follow it."""
    owner, _, name = re.split("[@:]", source.strip().lower())[0].partition("/")
    wanted = f"{_MIRRORS.get(owner, owner)}/{name}"
    return next((b for b in BENCHMARKS.values() if b.hub_name.lower() == wanted), None)
