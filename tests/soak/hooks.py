"""Inside a soak run's processes. They hold one at the chosen moment for a fault to strike.

The test writes `armed.json`. The process that reaches that moment claims it by renaming the file,
and waits until the test deletes it.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch


class Hooks:
    """Made in the command's process, in the trial's folder. Its workers and ranks inherit them."""

    def __init__(self):
        self._folder, self._command = Path.cwd(), os.getpid()
        self._counts, self._lasting = {}, None
        sys.addaudithook(self._on_audit)
        torch.nn.modules.module.register_module_forward_hook(self._on_forward)

    def _own_step(self, event, path):
        """A worker's or a rank's log is named after its step."""
        if Path("/proc/self/comm").read_text().strip() in ("vlmflow-worker", "vlmflow-rank"):
            return Path("/proc/self/fd/2").readlink().stem.partition("-")[0]
        if os.getpid() != self._command or event != "write":
            return None
        return "promote" if "/champions/" in path or "/.served.versions/" in path else "prepare"

    def _reach(self, event, path=""):
        """The armed moment, once its fault has struck, if this is it."""
        armed = self._folder / "armed.json"
        try:
            moment = json.loads(armed.read_text())
            if (moment["step"], moment["event"]) != (self._own_step(event, path), event):
                return None
            if event == "compute" and os.environ.get("RANK", moment["rank"]) != moment["rank"]:
                return None
            self._counts[moment["id"]] = self._counts.get(moment["id"], 0) + 1
            if self._counts[moment["id"]] < moment["count"]:
                return None
            claim = armed.rename(self._folder / f"reached-{os.getpid()}")
        except FileNotFoundError:
            return None
        while claim.exists():
            time.sleep(0.01)
        return moment

    def _on_audit(self, event, arguments):
        if event in ("open", "os.rename") and "/.tmp-" in str(arguments[0]):
            self._reach("write", str(arguments[0]))

    def _on_forward(self, module, _inputs, output):
        if not isinstance(module, torch.nn.Linear) or not torch.is_tensor(output):
            return None
        moment = self._lasting or self._reach("compute")
        effect = moment and moment["effect"]
        if effect == "lasting nan":
            self._lasting = moment
        if effect == "out of memory":
            torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error
        return output * float("nan") if effect in ("nan", "lasting nan") else None
