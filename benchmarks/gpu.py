"""All that a rented GPU is asked: its tests, then the benchmarks, into one file.

It needs no network. Each part has a process of its own, and is cut off when the time is up.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from benchmarks.gpu_tables import CASES, tables

ROOT = Path(__file__).parents[1]
SECONDS = 570
_TESTS = ["pytest", "tests/gpu", "-v", "-rN", "-n", "4", "--dist", "loadgroup"]
# The settings come first, since the defaults wait for them.
_CASES = ("graphs", "dpo --options", "monet --options", *CASES)
PARTS = {"tests": _TESTS} | {
    case: ["benchmarks", *case.split(), "--json", "--rounds", "3" if "options" in case else "1"]
    for case in _CASES
}


def measure(parts: Mapping[str, Sequence[str]], seconds: float, out: Path) -> dict[str, Any]:
    """`out` is written after each part. No part may take more than 40% of the time."""
    end, found = time.monotonic() + seconds, {"torch": version("torch"), "parts": dict[str, Any]()}
    results: Any = found["parts"]
    for name, module in parts.items():
        print(f"{name} ...", file=sys.stderr)
        results[name] = _run(module, min(0.4 * seconds, end - time.monotonic()))
        out.write_text(json.dumps(found, indent=1) + "\n")
    return found


def _run(module: Sequence[str], seconds: float) -> dict[str, Any]:
    with TemporaryFile("w+") as output:
        options: dict[str, Any] = {"cwd": ROOT, "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
        line = [sys.executable, "-m", *module]
        with subprocess.Popen(line, stdout=output, start_new_session=True, **options) as process:
            try:
                status = process.wait(max(0, seconds))
                error = status and f"it ended with status {status}"
            except subprocess.TimeoutExpired:
                error = "the time was up"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read()
    found = (
        _outcomes(text)
        if module[0] == "pytest"
        else {}
        if error
        else json.loads(text.splitlines()[-1])
    )
    return found | ({"error": error} if error else {})


def _outcomes(text: str) -> dict[str, Any]:
    """From the line that pytest-xdist prints as each test ends, so a cut-off loses none."""
    print(text, file=sys.stderr)
    ended = re.findall(r"(?m)^\[gw\d+\].*? ([A-Z]+) (\S.*?) *$", text)
    counts = Counter(outcome.lower() for outcome, _ in ended)
    return {
        "summary": ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())),
        "failed": [test for outcome, test in ended if outcome in ("FAILED", "ERROR")],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--seconds", type=float, default=SECONDS)
    arguments = parser.parse_args()
    import torch

    if not torch.cuda.device_count():
        parser.error("torch sees no GPU")
    found = measure(PARTS, arguments.seconds, arguments.out)
    print(tables(found))
    sys.exit(any("error" in part for part in found["parts"].values()))


if __name__ == "__main__":
    main()
