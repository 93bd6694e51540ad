import os

import pytest

from tests.support.s3 import running_s3
from tests.support.slurm import running_slurm


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The tests may themselves be in a job, or on a machine with a cloud's credentials."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH_", "PET_", "MASTER_", "AWS_", "FSSPEC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def slurm_cluster():
    pytest.importorskip("submitit")
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, no_launcher, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(slurm_cluster.config))
    yield slurm_cluster
    slurm_cluster.clear()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    pytest.importorskip("s3fs")
    with running_s3(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def s3(s3_server, no_launcher, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.forget_clients()
    s3_server.start()
    yield s3_server
    s3_server.forget_clients()


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()
