import os
import shutil
import subprocess

import pytest

from tests.support.cli import COMMAND
from tests.support.runs import carry_out, kto_rows, kto_settings
from tests.support.s3 import running_s3
from tests.support.servers import free_ports, kill_tree
from tests.support.serving import Prefect
from tests.support.slurm import running_slurm
from tests.support.watching import watch_for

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
def served(tmp_path_factory, empty_databases):
    """The API of one `vlmflow serve`, which spares each run the start of a Prefect server."""
    folder, ports = tmp_path_factory.mktemp("served"), free_ports(2)
    shutil.copytree(empty_databases, folder, dirs_exist_ok=True)
    command = [*COMMAND, "serve", f"--port={ports[0]}", f"--mlflow-port={ports[1]}", "--json"]
    environment = {name: x for name, x in os.environ.items() if not name.startswith(_OUTER)}
    environment["VLMFLOW_HOME"] = str(folder)
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = subprocess.Popen(command, stdout=out, stderr=err, env=environment, cwd=folder)
    try:
        watch_for(lambda: (folder / "out").read_text() or process.poll() is not None)
        assert process.poll() is None, (folder / "err").read_text()
        yield Prefect(f"http://127.0.0.1:{ports[0]}/api", (folder / "password").read_text().strip())
    finally:
        kill_tree(process)


@pytest.fixture
def prefect_api(served, used_home, no_launcher, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", served.api)
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", f"vlmflow:{served.password}")
    return served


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
