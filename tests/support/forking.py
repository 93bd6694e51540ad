"""`python -m tests.support.forking WHAT` is a fresh node that says what it sees."""

import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from vlmcore.config.registry import RECIPES
from vlmflow.tasks.compute.fork_server import can_fork, import_ahead
from vlmflow.tasks.services.processes import Fork


def seen(what, **environment):
    line, root = [sys.executable, "-m", __name__, what], Path(__file__).parents[2]
    return subprocess.check_output(line, env=os.environ | environment, cwd=root, text=True)


def in_a_fork(work):
    with tempfile.TemporaryDirectory() as folder:
        with Fork("test", work, log := Path(folder, "log"), {}) as fork:
            fork.wait()
        return log.read_text().strip()


def pretended_gpu():
    """Imports that find a GPU must not go on to start CUDA. Then a fork uses several threads."""
    import torch

    def start(*_):
        started.append(sys._getframe(1).f_code.co_name)
        return 1

    started = []
    torch.cuda._device_count_nvml = lambda: 1
    torch.cuda._lazy_init = torch._C._cuda_getDeviceCount = start
    for recipe in RECIPES:
        import_ahead(recipe)
    print(started, can_fork())
    print(in_a_fork(lambda: print(torch.get_num_threads(), int(torch.ones(2**20).sum()))))


def native_output():
    """As NCCL writes its debug lines, while the command keeps its stdout for the report."""
    with redirect_stdout(sys.stderr):
        logged = in_a_fork(lambda: os.write(1, b"a line"))
    print(f"logged: {logged}")


def real_gpu():
    import_ahead("sft")
    import torch

    print(can_fork(), in_a_fork(lambda: print(int(torch.ones(3, device="cuda").sum()))))
    torch.cuda.init()
    print(can_fork())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
