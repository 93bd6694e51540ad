"""vlmflow's benchmarks. docs/performance.md gives their method and results."""

import argparse
import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlmflow.tasks.services.environment import configure

# Each is a function of that name, in the module beside it.
AGAINST_PLAIN = {
    **dict.fromkeys(("bref", "kto"), "elbo_kto"),
    **dict.fromkeys(("monet", "monet-8b"), "monet"),
    **dict.fromkeys(("sft", "sft-questions"), "sft"),
    **{"dpo": "chair_dpo", "graphs": "graphs"},
}
WITH_OPTIONS = ("dpo", "monet", "monet-8b")
AGAINST_PEERS = (
    "trl-sft",
    "trl-sft-once",
    "trl-sft-questions",
    "trl-sweep",
    "trl-dpo",
    "trl-distill",
)
WHOLE = {
    **dict.fromkeys((*AGAINST_PEERS, "trl-memory", "operations"), "against_peers"),
    **dict.fromkeys(("trl-losses", "trl-dpo-losses"), "trl_losses"),
    **dict.fromkeys(("decoder", "trl-grpo"), "reinforcement"),
    **{
        "top-k": "top_k",
        "exact-teacher": "exact_teacher",
        "general": "general",
        "predict": "prediction",
        "nights": "nights",
        "schema": "schemas",
    },
    **dict.fromkeys(("plan", "growth", "shards", "reads"), "store"),
    **dict.fromkeys(("waiting", "tasks"), "overheads"),
    **dict.fromkeys(("grouping", "halving"), "shortcuts"),
    **dict.fromkeys(("large", "peaks"), "large"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("case", choices=AGAINST_PLAIN | WHOLE)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each side")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--gains", action="store_true", help="time each gain on its own")
    instead.add_argument("--memory", action="store_true", help="compare peaks of memory")
    instead.add_argument("--options", action="store_true", help="time the settings for speed")
    instead.add_argument("--together", action="store_true", help="run the peers at once, on a core")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.case in WHOLE and (arguments.gains or arguments.memory):
        parser.error(f"--gains and --memory are for {', '.join(AGAINST_PLAIN)}")
    if arguments.options and arguments.case not in WITH_OPTIONS:
        parser.error(f"--options is for {', '.join(WITH_OPTIONS)}")
    if arguments.together and arguments.case not in AGAINST_PEERS:
        parser.error(f"--together is for {', '.join(AGAINST_PEERS)}")
    configure()
    result = {"case": arguments.case, **_measure(arguments)}
    print(json.dumps(result) if arguments.json else "\n".join(_lines(result)))


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    module = import_module(f"benchmarks.{(AGAINST_PLAIN | WHOLE)[arguments.case]}")
    case = getattr(module, arguments.case.replace("-", "_"))
    if arguments.case in WHOLE:
        with TemporaryDirectory(prefix="vlmflow-benchmark-") as folder:
            return case(Path(folder), **({"together": True} if arguments.together else {}))
    from benchmarks import harness

    if arguments.memory:
        return harness.memory(case)
    if arguments.options:
        return harness.options(case, arguments.rounds)
    return (harness.gains if arguments.gains else harness.compare)(case, arguments.rounds)


def _lines(result: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in result.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _lines(value, f"{indent}  ")
        else:
            yield f"{indent}{name}: {f'{value:.4g}' if isinstance(value, float) else value}"


if __name__ == "__main__":
    main()
