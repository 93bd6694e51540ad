"""A real MLflow server that keeps its artifacts in a real S3 server."""

import json
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from mlflow import MlflowClient

from tests.support.cli import vlmflow, wait_for, write_config
from tests.support.runs import carry_out, write_rows
from tests.support.s3 import S3
from tests.support.servers import free_ports, kill_tree
from tests.support.vision import chat_rows, sft_settings
from vlmflow.tasks.reporting.reconcile import reconcile_all

pytestmark = pytest.mark.slow


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    server = S3(tmp_path_factory.mktemp("seaweedfs"))
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


@pytest.fixture
def mlflow(tmp_path, s3, monkeypatch):
    """Its clients upload straight to the bucket."""
    [port] = free_ports(1)
    options = {"host": "127.0.0.1", "port": port, "workers": 1}
    options["backend-store-uri"] = f"sqlite:///{tmp_path}/remote.db"
    options["default-artifact-root"] = "s3://artifacts"
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    server = subprocess.Popen([*command, *(f"--{k}={v}" for k, v in options.items())], cwd=tmp_path)

    def is_up():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{uri}/health").is_success

    try:
        s3.start()  # which mostly waits, while MLflow starts
        s3.files.mkdir("artifacts")
        wait_for(is_up, every=0.2)
        yield MlflowClient(uri)
    finally:
        kill_tree(server)


def test_a_refused_upload_holds_back_nothing_and_is_sent_later(
    tmp_path, vlm, s3, mlflow, monkeypatch, prefect_api
):
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"))
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", chat_rows()[:2]))
    carry_out(settings)  # so that the command starts no workers
    with monkeypatch.context() as changed:
        changed.setenv("AWS_SECRET_ACCESS_KEY", "not the key")
        done = vlmflow("run", write_config(tmp_path, settings), "--json")
    report = json.loads(done.stdout)
    assert "evaluate/samples.json was not uploaded" in done.stderr
    run = mlflow.get_run(report["mlflow_run"])
    assert run.info.status == "FINISHED" and run.data.params["train.global_batch"] == "3"
    assert run.data.metrics["eval/loss"] == report["steps"][-1]["metrics"]["loss"]
    assert "evaluate/samples.json" in run.data.tags["vlmflow.unsent"]
    assert len(run.inputs.dataset_inputs) == 2

    assert reconcile_all()  # as `serve` and the next run do
    table = json.loads(s3.files.cat_file(f"{run.info.artifact_uri}/evaluate/samples.json"))
    assert len(table["data"]) == 2 and "after" in table["columns"]
    assert not mlflow.get_run(run.info.run_id).data.tags["vlmflow.unsent"]
