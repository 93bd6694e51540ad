"""What a trial runs on, and can break: a small disk and a Prefect server."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import httpx

from tests.support.cli import wait_for
from tests.support.servers import free_ports


def mount(*arguments):
    return subprocess.run(["mount", *arguments], capture_output=True).returncode == 0


class Disk:
    """A file system of its own where this user may mount one, else a plain folder."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.is_mounted = mount("-t", "tmpfs", "-o", "size=512m", "soak", folder)

    def fill(self, leave):
        filler = self.folder / "filler"
        with filler.open("wb") as file:
            while (room := shutil.disk_usage(self.folder).free - leave) > 0:
                with suppress(OSError):  # the run wrote some too
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, room)
        return filler.unlink

    def make_read_only(self):
        """Under a read-only view of itself, since a disk with open files cannot be remounted."""
        assert mount("--bind", "-o", "ro", self.folder, self.folder)
        return lambda: subprocess.run(["umount", self.folder], check=True)

    def close(self):
        while os.path.ismount(self.folder):
            subprocess.run(["umount", "--lazy", self.folder], check=True)


class Server:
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
