"""What `benchmarks.gpu` found, as the manual shows it. `make docs` puts it there."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
CASES = ("sft-questions", "bref", "kto", "dpo", "monet", "sft")
_SETTINGS = ("precompute.image_features", "compute.flex_attention", "compute.compile")
_PAYS = 1.05  # a smaller factor may be noise
_IN_THE_PAGE = re.compile(r"(?<=<!-- from gpu.json -->\n).*(?=\n<!-- end -->)", re.DOTALL)


def tables(found: dict[str, Any]) -> str:
    parts = found["parts"]
    device = next((part["device"] for part in parts.values() if "device" in part), "unknown")
    tests = parts.get("tests", {})
    lines = [f"Card: {device}. torch: {found['torch']}."]
    lines += [f"Tests: {tests['summary']} ({tests.get('error', 'all ended')})."] if tests else []
    lines += ["", "| Case | Plain | Tuned | Ratio | Peak GiB: plain, tuned |"]
    lines += ["|---" * 5 + "|", *(_case(name, parts.get(name, {})) for name in CASES)]
    lines += ["", "| Setting | Speed with it | Does it pay? |", "|---" * 3 + "|"]
    return "\n".join([*lines, *(_setting(*own) for own in _factors(parts))])


def _case(name: str, part: dict[str, Any]) -> str:
    if "plain" not in part:
        return f"| `{name}` | Not measured | | | |"
    side = "with_reference" if "with_reference" in part else "tuned"
    ratio, peaks = part.get(f"ratio_{side}") or part["ratio"], part["peak_gib"]
    rates = f"{part['plain']:.2f} | {part[side]:.2f} | {ratio:.1f}×"
    return f"| `{name}` | {rates} | {peaks['plain']:.0f}, {peaks[side]:.0f} |"


def _factors(parts: dict[str, Any]) -> Iterator[tuple[str, dict[str, float | str]]]:
    timed = {name.split()[0]: part["options"] for name, part in parts.items() if "options" in part}
    for setting in _SETTINGS:
        yield setting, {case: own[setting] for case, own in timed.items()}
    ratio = parts.get("graphs", {}).get("ratio")
    yield "compute.cuda_graphs", {"graphs": ratio} if ratio else {}


def _setting(setting: str, factors: dict[str, float | str]) -> str:
    """A text in place of a factor says why it failed."""
    shown = [
        f"{'fails' if isinstance(x, str) else f'{x:.2f}×'} in `{case}`"
        for case, x in factors.items()
    ]
    pays = [f"`{case}`" for case, x in factors.items() if not isinstance(x, str) and x >= _PAYS]
    verdict = "Yes" if len(pays) == len(factors) else f"In {', '.join(pays)}" if pays else "No"
    if not factors:
        return f"| `{setting}` | Not measured | |"
    return f"| `{setting}` | {', '.join(shown)} | {verdict} |"


def page() -> str:
    found = json.loads((DOCS / "gpu.json").read_text())
    return _IN_THE_PAGE.sub(lambda _: tables(found), (DOCS / "performance.md").read_text())


if __name__ == "__main__":
    (DOCS / "performance.md").write_text(page())
