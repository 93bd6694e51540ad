"""The compose stack. No image is built: the services' commands run here as they are written."""

import json

import httpx
import pytest
from mlflow import MlflowClient

from tests.support.cli import descendants, wait_for, write_config
from tests.support.compose import PASSWORD, Stack, compose_config
from tests.support.runs import kto_settings
from tests.support.serving import Prefect
from tests.support.watching import steps_taken
from vlmcore.store.journal import Journal
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs


@pytest.mark.parametrize("variable", ["POSTGRES_PASSWORD", "VLMFLOW_PASSWORD"])
def test_no_password_has_a_default(variable):
    refused = compose_config(**{variable: ""})
    assert refused.returncode and variable in refused.stderr


@pytest.mark.parametrize("files", [[], ["compose.cpu.yaml"]])
def test_the_stack_is_published_on_loopback_and_only_the_cuda_one_asks_for_gpus(files):
    services = json.loads(compose_config(*files).stdout)["services"]
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }
    assert ("deploy" in services["worker"]) == (not files)
    assert len({services[name]["image"] for name in ("prefect", "mlflow", "worker")}) == 1


@pytest.mark.slow
def test_a_run_on_postgresql_outlasts_mlflow_and_stopping_leaves_nothing(
    tmp_path, llada, monkeypatch
):
    settings = kto_settings(tmp_path, llada) | {"store": {}}
    settings["train"] |= {"max_steps": 400}
    config = str(write_config(tmp_path, settings))
    stack, runs = Stack(tmp_path), Runs(Store(tmp_path / "data/store"))
    worker = stack.environment("worker")
    prefect = Prefect(worker["PREFECT_API_URL"], PASSWORD)
    for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
        monkeypatch.setenv(name, worker[name])

    def training():
        step = runs.all() and runs.all()[-1].step("train")
        return (
            step
            and step.state == "running"
            and step.mlflow_run
            and Journal(tmp_path / step.curves).read()
            and step
        )

    with stack.database():
        stack.start("prefect", "mlflow")
        stack.start("worker")
        for address in (f"{worker['PREFECT_API_URL']}/hello", worker["MLFLOW_TRACKING_URI"]):
            assert httpx.get(address, auth=("vlmflow", "guess"), trust_env=False).status_code == 401

        flow_run = prefect.start("config-file/run-a-file", path=config)
        wait_for(lambda: steps_taken(tmp_path / "data/store"))
        [rank] = [
            p for p in descendants(stack.running["worker"], "vlmflow-rank") if not p.children()
        ]
        rank.suspend()  # so that the outage begins in mid-training, however slow MLflow is
        step = wait_for(training, every=0.1)
        stack.stop("mlflow")
        assert len(Journal(tmp_path / step.curves).read()) < 400
        rank.resume()
        assert prefect.wait(flow_run)["type"] == "COMPLETED"

        stack.start("mlflow")
        mlflow, [record] = MlflowClient(worker["MLFLOW_TRACKING_URI"]), runs.all()
        wait_for(lambda: mlflow.get_run(record.mlflow_run).info.status == "FINISHED", every=1)
        points = sorted(
            (p.step, p.value) for p in mlflow.get_metric_history(step.mlflow_run, "loss")
        )
        assert points == [
            (e["step"], e["train"]["loss"]) for e in Journal(tmp_path / step.curves).read()
        ]
        assert len(points) == 400

        endless = ["train.max_steps=100000"]
        flow_run = prefect.start("config-file/run-a-file", path=config, overrides=endless)
        wait_for(training, every=0.5)
        assert stack.stop("worker") == []
        assert prefect.state(flow_run)["type"] == "CRASHED"
    written = [
        path
        for path in tmp_path.glob("data/**/*")
        if path.is_file() and "prefect-ui" not in str(path)
    ]
    assert not [path for path in written if PASSWORD.encode() in path.read_bytes()]
