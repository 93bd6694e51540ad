"""The real command, as a fork of a process that has imported torch and transformers.

That spares each command most of its start. The Python API, `serve`, Slurm's jobs, the wheel and
the soak still start it from nothing, as does a test that changes what those imports read.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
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
    arguments, env = [*map(str, arguments)], dict(env or os.environ)
    if _read_at_import(env) == _read_at_import(_ENVIRONMENT):
        return _Fork(arguments, stdout, stderr, cwd or Path.cwd(), env)
    with stdout.open("w") as out, stderr.open("w") as err:
        return subprocess.Popen([*COMMAND, *arguments], stdout=out, stderr=err, cwd=cwd, env=env)


def _read_at_import(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_IMPORT)}


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_MODULES)
    with patch.dict(os.environ, _ENVIRONMENT | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}, clear=True):
        forkserver.ensure_running()
    return context


class _Fork:
    def __init__(self, arguments, stdout, stderr, cwd, env):
        for path in (stdout, stderr):
            path.write_text("")
        self._process = _context().Process(target=_main, args=(arguments, stdout, stderr, cwd, env))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(arguments, stdout, stderr, cwd, env):
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.path[:] = [*COMMAND, *arguments], filter(None, sys.path)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    from vlmflow.cli.main import main

    try:
        main()
    finally:
        atexit._run_exitfuncs()
