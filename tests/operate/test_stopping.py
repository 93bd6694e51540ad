"""Runs that are cancelled, killed or stuck under `vlmflow serve`, and `serve` itself."""

import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import choose, look_away, open_summary
from tests.support.cli import descendants, invoke, is_gone, steps, vlmflow, wait_for, write_config
from tests.support.clock import Clock
from tests.support.runs import kto_rows, kto_settings
from tests.support.servers import free_ports
from tests.support.slurm import running_slurm
from tests.support.watching import step_of, watch_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve")]


def test_a_cancel_a_kill_and_a_stall_each_leave_no_process_and_a_run_that_resumes(
    serving, page, llada
):
    prefect, folder = serving.prefect, serving.folder / "stopping"
    settings = kto_settings(folder, llada, kto_rows(12, seed=5)) | {"store": {}}
    settings["train"] |= {"max_steps": 100_000, "save_every": 10}
    config, clock = str(write_config(folder, settings)), Clock(folder)

    def in_mid_training(*overrides):
        flow_run = prefect.start(
            "config-file/run-a-file",
            path=config,
            overrides=overrides,
            environment=clock.environment,
        )
        wait_for(lambda: descendants(serving.process, "vlmflow-rank"), every=0.5)
        before = serving.steps_taken(flow_run)
        wait_for(lambda: serving.steps_taken(flow_run) > before + 15, every=0.5)
        [node] = (p for p in descendants(serving.process, "vlmflow-node") if p.children())
        flow = node.parent()
        return flow_run, flow, flow.children(recursive=True)

    def status(flow_run):
        return serving.mlflow.get_run(serving.record(flow_run).mlflow_run).info.status

    cancelled, flow, tree = in_mid_training("compute.devices=2", "compute.strategy=ddp")
    assert len(tree) >= 3  # the node and its ranks
    run = serving.record(cancelled).run
    page.goto(serving.record(cancelled).prefect_url)
    choose(page, "Cancel")
    prefect.wait(cancelled, "CANCELLING", "CANCELLED")
    look_away(page)
    wait_for(lambda: all(map(is_gone, tree)), seconds=30)
    wait_for(lambda: is_gone(flow))
    assert prefect.wait(cancelled)["type"] == "CANCELLED" and status(cancelled) == "KILLED"
    open_summary(page, serving.record(cancelled).prefect_url)
    expect(page.get_by_role("heading", name=f"{run}: cancelled")).to_be_visible()
    saved = serving.record(cancelled).step("train").saved_after
    expect(page.get_by_role("cell", name=f"saved after step {saved:,}")).to_be_visible()
    look_away(page)
    log = prefect.log(cancelled)
    assert "Crash detected" not in log and "Traceback" not in log and "train: step 1/100000" in log
    assert "Interrupt again" not in log

    killed, flow, tree = in_mid_training()
    assert serving.record(killed).run == run
    resumed = steps(invoke("status", run))["train"]
    assert 15 < saved == resumed["resumed_from"] < resumed["progress"]["step"]
    assert resumed["progress"]["seconds_left"] > 0
    assert "gradient norm" in next(serving.runs.folder(run).glob("logs/train*")).read_text()
    wait_for(lambda: "resumed after step" in prefect.summary(killed), every=0.5)
    open_summary(page, f"{serving.report['prefect']}/runs/flow-run/{cancelled}")
    expect(page.get_by_role("heading", name=f"{run}: running")).to_be_visible()
    for words in (f"resumed after step {resumed['resumed_from']:,}", "12 rows computed, 0 reused"):
        expect(page.get_by_role("cell", name=words)).to_be_visible()
    look_away(page)
    flow.kill()
    wait_for(lambda: all(map(is_gone, tree)), seconds=30)
    assert prefect.wait(killed)["type"] == "CRASHED"
    wait_for(lambda: status(killed) == "KILLED", every=1)
    assert "Finish the run" in prefect.summary(killed)

    stalled, flow, tree = in_mid_training("compute.stall_minutes=20")
    tree[-1].suspend()
    clock.advance_until((serving.runs.folder(run) / "logs/stacks.txt").exists, minutes=21)
    assert "train made no progress for 20 minutes" in prefect.wait(stalled)["message"]
    assert "vlmcore/train/loop.py" in prefect.summary(stalled)
    wait_for(lambda: all(map(is_gone, tree)), seconds=30)


def test_a_run_waits_in_slurms_queue_and_is_cancelled_with_its_job(serving, tmp_path, llada):
    prefect, store, clock = serving.prefect, tmp_path / "store", Clock(tmp_path)
    compute = {"nodes": 2, "slurm": {"partition": "closed", "gpus_per_node": 0}}
    config = write_config(tmp_path, kto_settings(tmp_path, llada) | {"compute": compute})

    def page():
        state = prefect.state(flow_run)
        assert state["type"] in ("SCHEDULED", "PENDING", "RUNNING"), state["message"]
        return prefect.summary(flow_run)

    with running_slurm() as slurm:
        environment = {"SLURM_CONF": str(slurm.config)} | clock.environment
        flow_run = prefect.start("config-file/run-a-file", None, environment, path=str(config))
        [job] = watch_for(lambda: page() and slurm.queue())
        assert slurm.field(job, "NumNodes") == "1"  # for its one shard
        watch_for(lambda: f"Slurm job {job} is PENDING (PartitionDown)" in page())
        clock.advance(minutes=600)  # which the watchdog must not count
        shown = vlmflow("status", next(store.glob("runs/*")).name, "--store", store).stdout
        assert re.search(rf"bref +waiting .*job {job} is PENDING \(Partition", shown, re.DOTALL)

        prefect.post(f"/flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"})
        watch_for(lambda: step_of(store, "bref").state == "failed")
        step = step_of(store, "bref")
        assert slurm.field(job, "State") == step.job["state"] == "CANCELLED"
    assert step.error == "it was interrupted"


def test_the_servers_are_on_loopback_and_take_under_two_gigabytes(serving):
    wait_for(lambda: not descendants(serving.process, "vlmflow.deployments.engine"), every=1)
    wait_for(lambda: not descendants(serving.process, "vlmflow.tasks.reporting.reconcile"), every=1)
    processes = [psutil.Process(serving.process.pid), *descendants(serving.process)]
    assert sum(process.memory_full_info().pss for process in processes) < 2e9
    sockets = [found for process in processes for found in process.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert "running already" in vlmflow("serve", "--port", *free_ports(1), status=2).stderr
