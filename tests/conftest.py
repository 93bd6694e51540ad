import gc
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import closing
from functools import cache
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the commands that tests start share two cores
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_ASSETS_CACHE", str(Path(__file__).parents[1] / ".pytest_cache/assets"))
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest
import torch
from hypothesis import settings

from tests.support import any_model, models, pretend_gpu, ranks, vision

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # as the command does


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=0, help="Run the soak test's long form.")
    parser.addoption("--soak-seed", type=int, default=0)
    parser.addoption("--pretend-gpu", action="store_true", help="For the tests in tests/gpu.")


def pytest_configure(config):
    if config.getoption("pretend_gpu"):
        sys.modules.update(prefect=None, mlflow=None)  # a GPU's machine may have neither
        pretend_gpu.install(cards=2)


def pytest_collection_modifyitems(items):
    """Slow tests first, so that no core idles at the end while the other finishes a long one."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    gc.freeze()  # or each full collection would visit every imported object


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", ())
    faults = [value for test in passed for key, value in test.user_properties if key == "fault"]
    if faults:
        in_writes = sum(where.endswith("write") for _, where in faults)
        terminalreporter.section(f"{len(faults)} faults lost nothing, {in_writes} in mid-write")
        for name, count in sorted(Counter(name for name, _ in faults).items()):
            terminalreporter.line(f"{count:4} {name}")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test touches the user's own store or servers."""
    monkeypatch.setenv("VLMFLOW_HOME", str(tmp_path / "home"))
    for name in ("PREFECT_API_URL", "PREFECT_HOME", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def empty_databases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("databases")
    own = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT_", "MLFLOW_"))}
    line, root = [sys.executable, "-m", "tests.support.databases"], Path(__file__).parents[1]
    subprocess.run(line, env=own | {"VLMFLOW_HOME": str(folder)}, cwd=root, check=True)
    return folder


@pytest.fixture
def used_home(home, empty_databases):
    """With Prefect's and MLflow's databases, whose creation takes a first run ten seconds."""
    return shutil.copytree(empty_databases, home, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory, empty_databases):
    from tests.support.servers import PrefectServer  # the GPU tests need no Prefect

    folder = shutil.copytree(
        empty_databases / "prefect", tmp_path_factory.mktemp("server") / "home"
    )
    with closing(PrefectServer(folder)) as running:
        yield running


@pytest.fixture
def prefect_api(prefect_server, used_home, monkeypatch):
    """One server for all the tests that are not about a command's own."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.api)
    return prefect_server.api


@pytest.fixture(autouse=True)
def seeded():
    """No test's numbers depend on chance, or on which test ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def modernbert(tmp_path_factory):
    return models.write_masked(tmp_path_factory.mktemp("modernbert"), "modernbert")


@pytest.fixture(scope="session")
def llada(tmp_path_factory):
    return models.write_llada(tmp_path_factory.mktemp("llada"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return models.write_masked(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="session")
def two_ranks():
    pair = ranks.Ranks(2)
    yield pair
    pair.stop()


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """The folder of a family's small model. `own:TYPE` is a Qwen with a small vocabulary too."""

    @cache
    def folder(family):
        destination = tmp_path_factory.mktemp(family.replace(":", "_"))
        if family.startswith("own:"):
            return vision.write_own_qwen(destination, family.removeprefix("own:"))
        return vision.write_family(destination, family)

    return folder


@pytest.fixture(scope="session")
def terse(tmp_path_factory, tiny):
    from tests.support.nights import write_base

    return write_base(tmp_path_factory.mktemp("terse"), tiny("llama"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small model of any type, with a token for each byte."""
    return cache(lambda kind: any_model.write_model(tmp_path_factory.mktemp(kind), kind))
