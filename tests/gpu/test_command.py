"""The benchmarks that `make gpu` runs, at small shapes, and what it makes of their results."""

import json
from functools import partial

import pytest

from benchmarks import gpu, gpu_tables, harness
from benchmarks.graphs import graphs

pytestmark = pytest.mark.pretend_gpu


def test_graphs_are_timed_against_the_plain_decoder():
    part = harness.compare(partial(graphs, new_tokens=4), rounds=1)
    shown = gpu_tables.tables({"torch": "2", "parts": {"graphs": part}})
    assert f"| `compute.cuda_graphs` | {part['tuned'] / part['plain']:.2f}× in `graphs` |" in shown


def test_a_part_that_fails_or_hangs_costs_only_itself(tmp_path):
    factors = {"precompute.image_features": 1.5, "compute.compile": 1.01}
    for case, own in (("dpo", 0.9), ("monet", "no kernel")):
        options = factors | {"compute.flex_attention": own}
        options |= {"compute.compile": 1.2} if case == "monet" else {}
        (tmp_path / case).write_text(json.dumps({"device": "a card", "options": options}))
    parts = {"sft": ["timeit", "import time; time.sleep(100)"], "kto": ["json.tool", "absent"]}
    parts |= {f"{x} --options": ["json.tool", "--compact", tmp_path / x] for x in ("dpo", "monet")}
    found = gpu.measure(parts, seconds=5, out=tmp_path / "gpu.json")
    assert json.loads((tmp_path / "gpu.json").read_text()) == found
    assert found["parts"]["sft"] == {"error": "the time was up"}
    assert found["parts"]["kto"] == {"error": "it ended with status 2"}
    assert gpu_tables.tables(found).splitlines()[-4:] == [
        "| `precompute.image_features` | 1.50× in `dpo`, 1.50× in `monet` | Yes |",
        "| `compute.flex_attention` | 0.90× in `dpo`, fails in `monet` | No |",
        "| `compute.compile` | 1.01× in `dpo`, 1.20× in `monet` | In `monet` |",
        "| `compute.cuda_graphs` | Not measured | |",
    ]


def test_the_tests_that_failed_are_named(tmp_path):
    (tmp_path / "test_a.py").write_text("def test_good(): pass\ndef test_bad(): assert 0\n")
    line = [
        tmp_path if word == "tests/gpu" else "1" if word == "4" else word
        for word in gpu.PARTS["tests"]
    ]
    tests = gpu.measure({"tests": line}, 300, tmp_path / "gpu.json")["parts"]["tests"]
    assert (tests["summary"], tests["error"]) == ("1 failed, 1 passed", "it ended with status 1")
    assert [name.rpartition("::")[2] for name in tests["failed"]] == ["test_bad"]
