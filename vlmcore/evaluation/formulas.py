"""Whether two formulas are equal, by math-verify.

It runs in a process of its own. Its timeouts work only on a main thread, and cannot stop a power
such as 9^9^9^9. The kernel's can, and counts CPU time, so a busy machine gives the same score.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache

_SECONDS = 5
_LONGEST = 1000
_FUNCTION = re.compile(r"\\[a-zA-Z]+|\b(?:sqrt|sin|cos|tan|log|exp)\b")
_OPERATOR = re.compile(r"[\\^=<>+*√π(\[{]|\d[a-z]\b|[a-z] ?/|[a-z] ?- ?\d|\d, -?\d")
_LOCK = threading.Lock()


def is_formula(text: str) -> bool:
    """Not words, which would be products of letters, nor a date or a telephone number."""
    bare = _FUNCTION.sub(r"\\", re.sub(r"\\(?:begin|end)\{\w+\}", r"\\", text[:_LONGEST]))
    is_text = re.search(r"[^\W\d_]{4}|[A-Z][A-Za-z]{2}|\d \d|\d{3}-\d{3}|[+*]$", bare)
    return bool(_OPERATOR.search(bare)) and not is_text


@lru_cache(maxsize=4096)
def are_equal(wanted: str, given: str) -> bool:
    """One that takes too long to compare is not equal."""
    if max(len(wanted), len(given)) > _LONGEST:
        return False
    with _LOCK:
        child = _process(os.getpid())
        assert child.stdin and child.stdout
        print(json.dumps([wanted, given]), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            _process.cache_clear()
            child.communicate()
            if child.returncode != -signal.SIGPROF:
                raise RuntimeError(f"math-verify's process ended with status {child.returncode}")
        return line == "True\n"


@cache
def _process(_owner: int) -> subprocess.Popen[str]:
    """A fork gets its own. It ends when its input does."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )


def _serve() -> None:
    import logging

    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()  # it warns that its own timeouts are off
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        texts = (re.sub(r"√ ?(\d+|\w)", r"\\sqrt{\1}", text) for text in json.loads(line))
        texts = (re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", text) for text in texts)
        wanted, given = (
            parse(rf"\boxed{{{text}}}", [LatexExtractionConfig()], parsing_timeout=None)
            for text in texts
        )
        print(bool(verify(wanted, given, timeout_seconds=None)), flush=True)


if __name__ == "__main__":
    _serve()
