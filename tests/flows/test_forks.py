"""Workers and ranks that are forks of one node, against ones that start on their own."""

import ctypes
import shutil
import subprocess
import threading

import psutil
import pytest
import torch

from tests.soak.trial import weights_of
from tests.support import forking
from tests.support.cli import report, write_config
from tests.support.runs import final_weights, kto_settings, start
from vlmcore.lifeline import LIFELINE
from vlmflow.tasks.compute import fork_server as forks
from vlmflow.tasks.executor import carry_out

DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.mark.slow
def test_forks_train_the_weights_that_torchruns_ranks_do(tmp_path, llada):
    weights, before = [], set(psutil.Process().children())
    for fork in (True, False):
        settings = kto_settings(tmp_path, llada) | {"store": {"path": str(tmp_path / f"{fork}")}}
        run = start(settings, f"compute.fork={fork}", "compute.devices=2", "compute.strategy=ddp")
        run.in_process = False
        carry_out(run)
        assert (run.folder / "logs/node.log").exists() == fork
        assert set(psutil.Process().children()) <= before
        weights.append(final_weights(run.recipe))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("used_home")
def test_a_node_that_is_a_fork_of_the_command_trains_the_same_weights(tmp_path, llada):
    config, weights = write_config(tmp_path, kto_settings(tmp_path, llada)), []
    for fork in (True, False):
        store = tmp_path / f"{fork}"
        done = report("run", config, f"compute.fork={fork}", f"store.path={store}")
        weights.append(weights_of(done))
        [logs] = store.glob("runs/*/logs")
        assert not (logs / "node.log").exists()  # which a node that starts on its own writes
        assert "vlmcore.train.loop: train: step 1/" in (logs / "train.log").read_text()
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
    monkeypatch.setattr(forks.threading, "enumerate", lambda: threads)
    assert not forks.can_fork(path)
    threads.pop()
    assert forks.can_fork(path)
    driver = ctypes.CDLL(path)
    assert forks.can_fork(path)
    driver.cuInit(0)
    assert not forks.can_fork(path)
