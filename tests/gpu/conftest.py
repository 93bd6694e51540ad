"""These tests run on a real GPU, or with `--pretend-gpu`. They need no network and no Prefect."""

import pytest
import torch

from tests.support.pretend_gpu import log
from tests.support.ranks import Ranks
from vlmcore import hardware
from vlmcore.hardware import local_device


def pytest_runtest_setup(item):
    pretends = item.config.getoption("pretend_gpu")
    if not torch.cuda.device_count():
        pytest.skip("needs a GPU, or --pretend-gpu")
    if item.get_closest_marker("real_gpu" if pretends else "pretend_gpu"):
        pytest.skip(f"needs a {'real' if pretends else 'pretend'} GPU")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """A run in this process has one, however many the machine has."""
    monkeypatch.setattr(hardware, "started_gpus", lambda: 1)
    log.faults.clear()
    yield local_device(0)
    assert not log.faults


@pytest.fixture(scope="session")
def gpu_ranks(pytestconfig):
    devices = "pretend" if pytestconfig.getoption("pretend_gpu") else "real"
    ranks = Ranks(min(2, torch.cuda.device_count()), devices)
    yield ranks
    ranks.stop()
