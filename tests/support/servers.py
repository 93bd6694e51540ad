"""What the tests' own servers share."""

import os
import random
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.cli import wait_for

# `.ci/install-cluster` puts SeaweedFS in the first, and Debian puts its daemons in the others.
_ALSO_IN = (str(Path.home() / ".cache/vlmflow-ci/seaweedfs/bin"), "/usr/sbin", "/sbin")


def program(name):
    """Its path, or the test is skipped."""
    found = shutil.which(name) or shutil.which(name, path=":".join(_ALSO_IN))
    return found or pytest.skip(f"needs {name}, which .ci/install-cluster installs")


def free_ports(count):
    """Below the kernel's own range, so that no connection takes one before its server starts."""
    found = []
    with ExitStack() as held:
        for port in random.SystemRandom().sample(range(20000, 32000), 500):
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
                found.append(port)
            if len(found) == count:
                return found
    raise AssertionError("no free ports")


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class PrefectServer:
    def __init__(self, folder):
        self._folder, self._port = folder, str(free_ports(1)[0])
        self.api = f"http://127.0.0.1:{self._port}/api"
        self._start()

    def restart(self):
        self.close()
        self._start()

    def close(self):
        self._process.kill()
        self._process.wait()

    def _start(self):
        settings = {"PREFECT_HOME": str(self._folder), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--port", self._port],
            env=os.environ | settings | {"DO_NOT_TRACK": "true"},
            stdout=subprocess.DEVNULL,
        )
        wait_for(self._answers, every=0.2)

    def _answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.api}/health", trust_env=False).is_success
