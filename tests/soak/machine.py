"""What a trial runs on, and can break: a small disk."""

import os
import shutil
import subprocess
from contextlib import suppress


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
