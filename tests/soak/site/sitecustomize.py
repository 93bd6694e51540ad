"""Loaded into each process of a soak run. It holds one at the chosen moment for a fault to strike.

The test writes `armed.json`. The process that reaches that moment claims it by renaming the file,
and waits until the test deletes it.
"""

import json
import os
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["SOAK_FOLDER"])
MODULE = sys.orig_argv[sys.orig_argv.index("-m") + 1] if "-m" in sys.orig_argv else "command"
counts, lasting, hooks = {}, [], []


def own_step(path):
    """A worker's or a rank's log is named after its step."""
    name = Path("/proc/self/comm").read_text().strip()
    if name in ("vlmflow-worker", "vlmflow-rank"):
        return Path("/proc/self/fd/2").readlink().stem.partition("-")[0]
    is_of_the_gate = "/champions/" in path or "/.served.versions/" in path
    return None if name != "vlmflow" else "promote" if is_of_the_gate else "prepare"


def reach(event, path=""):
    """The armed moment, once its fault has struck, if this is it."""
    try:
        moment = json.loads((FOLDER / "armed.json").read_text())
        if (moment["step"], moment["event"]) != (own_step(path), event):
            return None
        if event == "compute" and os.environ.get("RANK", moment["rank"]) != moment["rank"]:
            return None
        counts[moment["id"]] = counts.get(moment["id"], 0) + 1
        if counts[moment["id"]] < moment["count"]:
            return None
        claim = (FOLDER / "armed.json").rename(FOLDER / f"reached-{os.getpid()}")
    except FileNotFoundError:
        return None
    while claim.exists():
        time.sleep(0.01)
    return moment


def on_audit(event, arguments):
    if event in ("open", "os.rename") and "/.tmp-" in str(arguments[0]):
        reach("write", str(arguments[0]))


def on_forward(module, _inputs, output):
    torch = sys.modules["torch"]
    if not isinstance(module, torch.nn.Linear) or not torch.is_tensor(output):
        return None
    moment = lasting[0] if lasting else reach("compute")
    effect = moment and moment["effect"]
    if effect == "lasting nan":
        lasting[:] = [moment]
    if effect == "out of memory":
        torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error
    return output * float("nan") if effect in ("nan", "lasting nan") else None


def hook_layers():
    """In a node, whose workers and ranks inherit it."""
    if "torch" in sys.modules and not hooks:
        hooks.append(
            sys.modules["torch"].nn.modules.module.register_module_forward_hook(on_forward)
        )


if MODULE in ("command", "vlmflow.tasks.compute.fork_server"):
    sys.addaudithook(on_audit)
    os.register_at_fork(after_in_child=hook_layers)
