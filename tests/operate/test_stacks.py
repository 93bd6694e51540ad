"""The stack traces that a stalled step leaves."""

import psutil

from tests.support.cli import wait_for
from vlmflow.tasks.services.processes import Child
from vlmflow.tasks.services.stacks import child_stacks

STUCK = """
import threading, time
from vlmflow.tasks.services.processes import begin_child

def stuck_here():
    print("ready", flush=True)
    time.sleep(600)

begin_child()
for _ in range(4):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
stuck_here()
"""


def test_a_stopped_child_shows_its_main_thread_and_others_are_left_alone(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    path, log = {"PYTHONPATH": str(tmp_path)}, tmp_path / "logs/train.log"
    with (
        Child("stuck", [], log, path) as child,
        Child("stuck", [], tmp_path / "server.log", path) as other,
    ):
        wait_for(lambda: "ready" in log.read_text() and "ready" in other.log.read_text())
        process = psutil.Process(child.process.pid)
        for _ in range(20):  # which thread wakes first is a matter of chance
            process.suspend()
            wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
            found = child_stacks(log.parent)
            assert found.startswith(f"Process {process.pid}, in train.log\n")
            assert found.count("in stuck_here") == 1
        assert other.log.read_text() == "ready\n"
