"""The process of a user's function. It answers a line of JSON with a line of JSON.

It imports nothing of vlmflow, so it starts at once, and it ends when its input does.
"""

import json
import os
import signal
import sys
import traceback
from base64 import b64decode
from numbers import Real
from types import ModuleType
from typing import Any

_GRACE_SECONDS = 10


def main() -> None:
    # The function may print, or read its input.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    module = sys.modules["vlmflow_metric"] = ModuleType("vlmflow_metric")
    for request in map(json.loads, requests):
        signal.alarm(int(request["seconds"]) + _GRACE_SECONDS)  # should the run be killed meanwhile
        try:
            if "code" in request:
                module.__file__, name = request["path"], request["name"]
                exec(compile(b64decode(request["code"]), request["path"], "exec"), vars(module))
                reply: dict[str, Any] = {"value": callable(getattr(module, name, None))}
            else:
                reply = {"value": _plain(getattr(module, name)(request["answer"], request["row"]))}
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame.lineno for frame in frames if frame.filename == module.__file__]
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            reply = {"error": cause + (f", at line {own[-1]}" if own else "")}
        signal.alarm(0)
        replies.write(json.dumps(reply, default=repr) + "\n")


def _plain(value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # numpy's or torch's
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if isinstance(value, Real) else repr(value)


if __name__ == "__main__":
    main()
