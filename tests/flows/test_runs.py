"""Whole runs through the command, with real Prefect, MLflow, workers and ranks."""

import shutil
import signal
import socket
import sqlite3
import time
from contextlib import closing
from functools import partial

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import vlmflow as api
from tests.support.cli import (
    descendants,
    invoke,
    is_gone,
    report,
    steps,
    vlmflow,
    wait_for,
    write_config,
)
from tests.support.models import edit_weights
from tests.support.runs import carry_out, kto_rows, kto_settings, prepared, write_rows
from tests.support.watching import started, steps_taken
from tests.test_precompute import poisoned
from vlmcore.store.checkpoints import Checkpoints
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("used_home")]


def in_default_store(settings, **more):
    return {key: value for key, value in settings.items() if key != "store"} | more


def mlflow_at(home):
    return MlflowClient(f"sqlite:///{home}/mlflow.db")


def prefect_tasks(home):
    """(flow, task, state) of every task run that Prefect recorded, oldest first."""
    with closing(sqlite3.connect(home / "prefect/prefect.db")) as database:
        return database.execute(
            "select flow.name, task_run.name, task_run.state_type from task_run "
            "join flow_run on flow_run.id = flow_run_id join flow on flow.id = flow_id "
            "order by flow_run.created, task_run.name"
        ).fetchall()


def test_a_failed_shard_is_retried_alone_and_the_run_then_finishes(tmp_path, llada, home):
    rows = kto_rows(25)
    rows[16]["label"] = "maybe"
    settings = in_default_store(
        kto_settings(tmp_path, llada, rows),
        name="kto",
        precompute={"shard_rows": 10, "retries": 1},
        tracking={"experiment": "tests", "tags": {"team": "vision"}},
    )
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(4, seed=1)))
    config = write_config(tmp_path, settings)
    for name in ("tasks.py", "flows.py"):  # the user's own, which nothing may import
        (tmp_path / name).write_text("raise SystemExit('imported from the working folder')")
    recipe = prepared(settings)
    job = recipe.step("bref").tables()["bref"]
    obstacle = job.table.shard_folder(job.cut(job.missing(), recipe.config.precompute)[1])
    obstacle.parent.mkdir(parents=True)
    obstacle.write_text("in the way")
    recipe.store.close()

    failed = report("run", config, status=1, cwd=tmp_path)
    run, bref = failed["run"], steps(failed)["bref"]
    assert failed["state"] == "failed" and "bref/0001 failed" in failed["error"]
    assert [task["state"] for task in bref["tasks"]] == ["completed", "failed", "completed"]
    assert steps(failed)["train"]["state"] == "pending" and not list(home.glob("store/models/*"))
    assert "bref/0001 failed: NotADirectoryError" in vlmflow("status", run).stdout
    assert mlflow_at(home).get_run(failed["mlflow_run"]).info.status == "FAILED"

    obstacle.unlink()
    write_rows(tmp_path / "train.jsonl", [])  # a retry replays the record, not the files
    alone = report("retry", run, "--task", "bref/0001", cwd=tmp_path)
    assert (steps(alone)["bref"]["rows_computed"], steps(alone)["bref"]["rows_reused"]) == (10, 18)
    assert steps(alone)["train"]["state"] == "pending"

    done = report("retry", run, "compute.devices=2", "compute.strategy=zero3", cwd=tmp_path)
    train = steps(done)["train"]
    assert (done["run"], done["state"], done["mlflow_run"]) == (
        run,
        "completed",
        failed["mlflow_run"],
    )
    assert steps(done)["bref"]["rows_computed"] == 0 and train["first"]["margin_abs"] < 1e-3
    assert done["rows"].items() >= {"read": 29, "kept": 28, "rejected": 1}.items()
    assert [(row["file"], row["row"]) for row in done["rejected"]] == [("train.jsonl", 17)]
    assert done == report("status", run)
    with closing(sqlite3.connect(home / "prefect/prefect.db")) as database:
        states = database.execute("select state_name from flow_run order by created").fetchall()
    assert states == [("Repaired",), ("Unfinished",), ("HeldBack",)]

    shards = [task for task in prefect_tasks(home) if task[1].startswith("bref")]
    assert shards == [
        ("elbo_kto", "bref/0000", "COMPLETED"),
        ("elbo_kto", "bref/0001", "FAILED"),
        ("elbo_kto", "bref/0002", "COMPLETED"),
        ("retry", "bref/0001", "COMPLETED"),
    ]
    client = mlflow_at(home)
    parent, child = client.get_run(done["mlflow_run"]), client.get_run(train["mlflow_run"])
    assert len(client.search_runs([client.get_experiment_by_name("tests").experiment_id])) == 2
    assert parent.info.status == child.info.status == "FINISHED"
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert parent.data.params["elbo_kto.beta"] == "0.1"
    assert parent.data.metrics["eval/auc"] == steps(done)["evaluate"]["metrics"]["auc"]
    assert parent.data.metrics["train/loss"] == train["last"]["loss"]
    assert (
        parent.data.tags.items()
        >= {
            "team": "vision",
            "vlmflow.model": done["model"],
            "vlmflow.bref.key.bref": job.table.entry.key,
            "vlmflow.prepare.key.train": steps(done)["prepare"]["keys"]["train"],
            "retry.compute.strategy": "zero3",
        }.items()
    )
    assert [point.step for point in client.get_metric_history(child.info.run_id, "loss")] == [
        1,
        2,
        3,
        4,
        5,
    ]

    assert "text" in invoke("generate", "kto@latest", "a cat", "--max-new-tokens=4")
    invoke("export", run, tmp_path / "out")
    assert "model.transformer.wte.weight" in load_file(tmp_path / "out/model.safetensors")
    assert {entry["kind"] for entry in invoke("store", "ls")["entries"]} == {
        "data",
        "tables",
        "models",
    }
    assert invoke("store", "verify")["damaged"] == []
    assert invoke("store", "gc")["removed"] == []  # the run dropped its optimizer state


def test_kills_lose_nothing_and_leave_nothing_running(tmp_path, modernbert, home):
    settings = kto_settings(tmp_path, modernbert)
    settings["train"] |= {"max_steps": 240, "save_every": 80}
    settings |= {"precompute": {"shard_rows": 4}, "compute": {"devices": 1, "pack_tokens": 256}}
    expected = carry_out(settings)
    settings = in_default_store(settings)
    config, store = write_config(tmp_path, settings), home / "store"

    def saved():
        return Checkpoints(next(store.glob("models/*"))).all()[-1].step

    def is_past(step, since, run):
        """A killed attempt's curve may go on past its checkpoint."""
        assert run.process.poll() is None, run.stderr
        return max(steps_taken(store, since), default=0) > step

    def kill(run, _rank):
        run.process.kill()

    def interrupt(run, rank):
        rank.suspend()
        run.process.send_signal(signal.SIGINT)
        run.until(lambda: "saving a checkpoint" in run.stderr)
        time.sleep(0.5)  # for the request to reach the rank

    def interrupt_and_wait(run, rank):
        interrupt(run, rank)
        rank.resume()
        assert run.process.wait() == 1 and saved() == max(steps_taken(store)) < 160

    def interrupt_twice(run, rank):
        interrupt(run, rank)
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait() == 1 and saved() == 160 < max(steps_taken(store))

    for stop, after in ((kill, 85), (interrupt_and_wait, 95), (interrupt_twice, 165)):
        with started(config) as run:
            if stop is kill:  # a dead worker is replaced, and its shard tried again
                run.until(lambda: descendants(run.process, "vlmflow-worker"))[0].kill()
            wait_for(partial(is_past, after, time.time(), run))
            tree = descendants(run.process)
            assert len(tree) >= 3  # Prefect's server, the node and a rank
            stop(run, descendants(run.process, "vlmflow-rank")[0])
            run.process.wait()
        wait_for(lambda tree=tree: all(map(is_gone, tree)), seconds=15)
        [record] = Runs(Store(store)).all()
        assert (record.state, record.step("train").state) == ("failed", "failed")

    done = report("run", config)
    assert (done["run"], done["mlflow_run"]) == (record.run, record.mlflow_run)
    assert steps(done)["bref"]["state"] == "reused" and not list(home.rglob(".tmp-*"))
    reference = load_file(expected.recipe.step("train").job().model_folder / "model.safetensors")
    torch.testing.assert_close(
        load_file(f"{done['model']}/model.safetensors"), reference, atol=0, rtol=0
    )
    points = mlflow_at(home).get_metric_history(steps(done)["train"]["mlflow_run"], "loss")
    assert [(p.step, p.value) for p in sorted(points, key=lambda p: p.step)] == list(
        enumerate(expected.curve("loss"), 1)
    )


def test_the_python_api_goes_on_without_a_failed_row_and_then_reuses(
    tmp_path, llada, home, prefect_api
):
    settings = poisoned(tmp_path, llada)
    first = api.run(settings, "precompute.max_failed_rows=1", "train.lora.r=2")
    assert steps(first)["bref"]["failed_rows"] == ["train.jsonl row 6: its b is not finite"]
    assert steps(first)["train"]["last"]["skipped_steps"] == 0

    rows = (tmp_path / "train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_text("".join(rows[:5] + rows[6:]))
    again = api.run(api.load_config(write_config(tmp_path, settings), ["train.lora.r=2"]))
    assert [step["state"] for step in again["steps"]][1:3] == ["reused", "reused"]
    assert again["model"] == first["model"] and again["mlflow_run"] != first["mlflow_run"]
    assert len(mlflow_at(home).get_metric_history(steps(again)["train"]["mlflow_run"], "loss")) == 3
    assert [run["run"] for run in api.status(store=tmp_path / "store")["runs"]] == [
        first["run"],
        again["run"],
    ]


def test_a_model_that_does_not_load_is_not_tried_for_every_shard(tmp_path, llada, prefect_api):
    model = shutil.copytree(llada, tmp_path / "model")
    edit_weights(model, lambda weights: weights.pop("model.transformer.ln_f.weight"))
    settings = kto_settings(tmp_path, model) | {"precompute": {"shard_rows": 1, "retries": 1}}
    failed = report("run", write_config(tmp_path, settings), status=1)
    assert "lacks 1 weights" in failed["error"]
    assert (
        next(tmp_path.glob("store/runs/*/logs/bref-0.log")).read_text().count("the shard failed")
        == 2
    )


def test_bad_rows_exit_2_before_any_worker_starts(tmp_path, llada, monkeypatch):
    with socket.socket() as closed:  # a proxy that refuses all, which loopback must not go through
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    config = write_config(
        tmp_path, kto_settings(tmp_path, llada, [{"prompt": "a", "completion": "b"}])
    )
    assert "train.jsonl row 1: it has no label" in vlmflow("run", config, status=2).stderr
    assert not list(tmp_path.glob("store/runs/*/logs/*"))
