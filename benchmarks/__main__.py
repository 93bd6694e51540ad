"""`python -m benchmarks CASE [--json]`"""

import argparse
import json
from importlib import import_module

from benchmarks.harness import compare

# Each case is a function in the module beside it.
CASES = {"bref": "elbo_kto", "kto": "elbo_kto", "sft": "sft", "monet": "monet", "dpo": "chair_dpo"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    arguments = parser.parse_args()
    case = getattr(import_module(f"benchmarks.{CASES[arguments.case]}"), arguments.case)
    result = {"case": arguments.case, **compare(case)}
    if arguments.json:
        print(json.dumps(result))
    else:
        print(
            "{case} on {device}: plain {plain:.3g} rows/s, tuned {tuned:.3g} rows/s, "
            "{ratio:.2f}x".format(**result)
        )


if __name__ == "__main__":
    main()
