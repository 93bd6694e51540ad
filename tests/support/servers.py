"""What the tests' own servers share."""

import random
import shutil
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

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
