import threading

import pytest
from mlflow import MlflowClient, MlflowException

from vlmcore.store.journal import Journal
from vlmcore.store.runs import RunRecord, StepRecord
from vlmflow.tasks.reporting.tracking import Tracker
from vlmflow.tasks.services.background import Repeated

pytestmark = pytest.mark.slow


def test_an_outage_loses_no_point_and_a_resume_repeats_none(tmp_path, monkeypatch, caplog):
    curves, uri = Journal(tmp_path / "metrics.jsonl"), f"sqlite:///{tmp_path}/own.db"
    record = RunRecord(
        run="a-0000",
        identity="",
        config={"recipe": "elbo_kto", "tracking": {"experiment": None, "tags": {}}},
        source={"folder": "https://me:secret@models.example/a", "revision": None, "weights": ""},
        steps=[StepRecord(name="train", state="running", curves=str(curves.path))],
    )

    def attempt(steps):
        curves.keep(lambda entry: entry["step"] < steps[0])
        curves.append(*({"step": n, "time": 1, "train": {"learning_rate": n}} for n in steps))
        tracker = Tracker(record, tmp_path / "usage.jsonl", threading.RLock(), lambda: None)
        return Repeated("sending", 1, tracker.send).finish()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unavailable://me:secret@nowhere")
    assert not attempt(range(1, 40))
    assert "sending failed" in caplog.text and "secret" not in caplog.text
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.chdir(tmp_path)
    attempt(range(40, 60))
    curves.append({"step": 50, "time": 1, "eval": {"loss": 1}, "held_out": "of another run"})
    attempt(range(51, 71))
    assert not MlflowClient(uri).get_metric_history(record.steps[0].mlflow_run, "eval/loss")
    points = MlflowClient(uri).get_metric_history(record.steps[0].mlflow_run, "learning_rate")
    assert sorted(point.step for point in points) == list(range(1, 71))
    assert "secret" not in str(MlflowClient(uri).get_run(record.mlflow_run).data.tags)


def test_a_tag_or_file_that_cannot_be_sent_holds_back_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/own.db")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.html").write_text("")
    files = [str(tmp_path / "gone.png"), str(tmp_path / "page.html")]
    record = RunRecord(
        run="a-0000",
        identity="",
        state="completed",
        config={"recipe": "sft", "tracking": {"experiment": None, "tags": {"a>b": "illegal"}}},
        source={"folder": "model", "revision": None, "weights": ""},
        steps=[StepRecord(name="evaluate", state="completed", metrics={"loss": 2}, files=files)],
    )
    with pytest.raises(MlflowException, match="a>b"):
        Tracker(record, tmp_path / "usage.jsonl", threading.RLock(), lambda: None).send()
    run = MlflowClient(uri).get_run(record.mlflow_run)
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"eval/loss": 2})
    assert run.data.params == {"recipe": "sft"} and "gone.png" in run.data.tags["vlmflow.unsent"]
    [page] = MlflowClient(uri).list_artifacts(record.mlflow_run, "evaluate")
    assert page.path == "evaluate/page.html"


def test_artifacts_follow_a_moved_home(used_home, monkeypatch):
    def send(run):
        record = RunRecord(
            run=run,
            identity="",
            config={"recipe": "sft", "tracking": {"experiment": None, "tags": {}}},
            source={"folder": "", "revision": None, "weights": ""},
            steps=[StepRecord(name="evaluate", state="completed", samples=[{"answer": run}])],
        )
        Tracker(record, used_home.parent / "usage.jsonl", threading.RLock(), lambda: None).send()
        return record.mlflow_run

    before = send("a-0000")
    moved = used_home.rename(used_home.with_name("moved"))
    monkeypatch.setenv("VLMFLOW_HOME", str(moved))
    after, client = send("b-0000"), MlflowClient(f"sqlite:///{moved}/mlflow.db")
    assert [len(client.list_artifacts(run, "evaluate")) for run in (before, after)] == [1, 1]
    assert not used_home.exists()


def test_a_table_is_mlflows_own_and_needs_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/own.db")
    monkeypatch.chdir(tmp_path)
    samples = [{"step": n, "answer": 'né "a"\n', "reward": x} for n in (1, 2) for x in (0.5, None)]
    record = RunRecord(
        run="a-0000",
        identity="",
        config={"recipe": "sft", "tracking": {"experiment": None, "tags": {}}},
        source={"folder": "model", "revision": None, "weights": ""},
        steps=[StepRecord(name="train", samples=samples)],
    )
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
        Tracker(record, tmp_path / "usage.jsonl", threading.RLock(), lambda: None).send()
    client, name = MlflowClient(uri), "train/samples-step-000002.json"
    ours = client.load_table(record.mlflow_experiment, name, [record.mlflow_run])
    twin = client.create_run(record.mlflow_experiment).info.run_id
    client.log_table(twin, {key: [x[key] for x in samples[2:]] for key in samples[0]}, name)
    assert ours.equals(client.load_table(record.mlflow_experiment, name, [twin]))
    assert len(ours) == 2 and not list(tmp_path.glob(".tmp-*"))
