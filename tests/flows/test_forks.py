"""Workers and ranks that are forks of one node, against ones that start on their own."""

import ctypes
import shutil
import subprocess
import threading

import pytest
import torch

from tests.soak.trial import weights_of
from tests.support import forking
from tests.support.cli import descendants, is_gone, wait_for, write_config
from tests.support.runs import kto_settings
from tests.support.watching import started
from vlmcore.lifeline import LIFELINE
from vlmflow.tasks.compute import fork_server

DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_api")
def test_forks_train_the_weights_that_torchruns_ranks_do(tmp_path, llada):
    settings, weights = kto_settings(tmp_path, llada), []
    for fork, ranks in ((True, "vlmflow-rank"), (False, "--module vlmflow.tasks.compute.rank")):
        store = tmp_path / f"{fork}"
        compute = {"fork": fork, "devices": 2, "strategy": "ddp"}
        changed = settings | {"compute": compute, "store": {"path": str(store)}}
        with started(write_config(tmp_path, changed)) as run:
            wait_for(lambda ranks=ranks, run=run: descendants(run.process, ranks))
            tree = descendants(run.process)
            weights.append(weights_of(run.report()))
        assert all(map(is_gone, tree))
        assert "vlmcore.train.loop: train: step 1/" in next(store.rglob("train.log")).read_text()
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_what_a_library_prints_in_a_fork_goes_to_its_log():
    assert forking.seen("native_output") == "logged: a line\n"


@pytest.mark.slow
def test_the_imports_start_neither_cuda_nor_threads():
    assert forking.seen("pretended_gpu", OMP_NUM_THREADS="2") == f"[] True\n2 {2**20}\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_process_that_has_started_cuda_or_a_thread_is_not_forked(tmp_path, monkeypatch):
    path = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=DRIVER.encode())
    threads = [threading.current_thread(), threading.Thread(name=LIFELINE), threading.Thread()]
    monkeypatch.setattr(fork_server.threading, "enumerate", lambda: threads)
    assert not fork_server.can_fork(path)
    threads.pop()
    assert fork_server.can_fork(path)
    driver = ctypes.CDLL(path)
    assert fork_server.can_fork(path)
    driver.cuInit(0)
    assert not fork_server.can_fork(path)
