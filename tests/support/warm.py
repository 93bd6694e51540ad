"""The real command, as a fork of a process that has imported torch and transformers.

That spares each command most of its start. The Python API, `serve`, Slurm's jobs, the wheel and
each soak's unbroken run still start it from nothing, as does a test that changes what those
imports read.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

COMMAND = [str(Path(sys.executable).with_name("vlmflow"))]
_MODULES = ["vlmcore.steps.opening", "vlmcore.train.loop", "vlmflow.cli.main"]
_READ_AT_IMPORT = ("HF_", "OMP_", "TRANSFORMERS_", "PYTHONPATH")
_ENVIRONMENT = dict(os.environ)


def start(arguments, stdout, stderr, cwd=None, env=None):
    """As `Popen`, with its output in these two files."""
    env = dict(env or os.environ)
    how = Fork if _read_at_import(env) == _read_at_import(_ENVIRONMENT) else start_cold
    return how(arguments, stdout, stderr, cwd or Path.cwd(), env)


def start_cold(arguments, stdout, stderr, cwd, env):
    line = [*COMMAND, *map(str, arguments)]
    with stdout.open("w") as out, stderr.open("w") as err:
        return subprocess.Popen(line, stdout=out, stderr=err, cwd=cwd, env=env)


def _read_at_import(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_IMPORT)}


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_MODULES)
    with patch.dict(os.environ, _ENVIRONMENT | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}, clear=True):
        forkserver.ensure_running()
    return context


class Fork:
    """`first` is called in it, before the command."""

    def __init__(self, arguments, stdout, stderr, cwd, env, first=bool):
        for path in (stdout, stderr):
            path.write_text("")
        given = [*map(str, arguments)], stdout, stderr, cwd, env, first
        self._process = _context().Process(target=_main, args=given)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(arguments, stdout, stderr, cwd, env, first):
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # it was found under another TMPDIR
    sys.argv, sys.path[:] = [*COMMAND, *arguments], filter(None, sys.path)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    from vlmflow.cli.main import main

    try:
        first()
        main()
    finally:
        atexit._run_exitfuncs()
