import os

import pytest

from tests.support.runs import carry_out, kto_rows, kto_settings
from tests.support.s3 import running_s3
from tests.support.slurm import running_slurm

_OUTER = (
    *("SLURM", "SBATCH_", "PET_", "MASTER_", "RANK", "NODE_", "NNODES", "NUM_NODES"),
    *("WORLD_SIZE", "LOCAL_RANK", "AWS_", "FSSPEC_", "PREFECT_", "MLFLOW_TRACKING"),
    "VLMFLOW_PASSWORD",
)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The tests may themselves be in a job, or on a machine with a cloud's credentials."""
    for name in list(os.environ):
        if name.startswith(_OUTER):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # two nodes here would share one GPU


@pytest.fixture(scope="session")
def kto(tmp_path_factory, llada):
    """An ELBO-KTO config with a shard for each row, and its outcome in one process."""
    settings = kto_settings(tmp_path_factory.mktemp("kto"), llada, kto_rows(12))
    settings["train"] |= {"max_steps": 100, "save_every": 1000, "learning_rate": 1e-4}
    settings["precompute"] = {"shard_rows": 1, "retries": 0}
    return settings, carry_out(settings)


@pytest.fixture(scope="session")
def slurm_cluster():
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
