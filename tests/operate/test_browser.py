"""The three daily jobs, done as a user does them."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    choose,
    follow,
    look_away,
    open_summary,
    screenshot,
    submit,
)
from tests.support.cli import report, vlmflow, wait_for, write_config
from tests.support.runs import kto_rows, kto_settings, prepared, write_rows
from tests.support.webhook import webhook
from vlmcore.config.loading import load_config
from vlmflow.tasks.runs.repeats import settings_lease

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve")]


def close_assistant(page):
    """MLflow opens this panel on a first visit."""
    page.locator("[data-component-id='mlflow.assistant.chat_panel.close']").click()


def test_a_run_starts_from_the_form_and_its_page_tells_all(serving, page, llada):
    rows = kto_rows(100, seed=1)
    rows[16]["label"] = "<b>maybe</b> | [x](y)"
    write_rows(serving.folder / "feedback.jsonl", rows)
    page.goto(f"{serving.report['prefect']}/deployments")
    page.get_by_role("link", name="new-elbo_kto").wait_for()
    screenshot(page, "deployments")
    page.get_by_role("link", name="new-elbo_kto").click()
    button(page, "Run").click()
    page.get_by_role("menuitem", name="Custom run").click()
    page.get_by_role("textbox", name="model.path").fill(str(llada))
    button(page, "Add item").first.click()
    page.get_by_role("button", name="Drag to reorder").locator("..").get_by_role("textbox").fill(
        "feedback.jsonl"
    )
    screenshot(page, "form")
    flow_run = submit(page)
    look_away(page)
    assert serving.prefect.wait(flow_run)["type"] == "COMPLETED"
    record = serving.record(flow_run)
    assert record.config["train"]["lora"] is None and record.config["elbo_kto"]["draws"] == 8

    page.goto(record.prefect_url)
    page.get_by_role("link", name="/artifacts/artifact/").wait_for()
    screenshot(page, "run")
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("The loss at each step").first.wait_for()
    open_summary(page, record.prefect_url)
    expect(page.get_by_role("cell", name="99 rows computed, 0 reused")).to_be_visible()
    expect(page.get_by_role("cell", name="<b>maybe</b> | [x](y)")).to_be_visible()
    screenshot(page, "summary")
    follow(page, "Open this run in MLflow")
    expect(page.get_by_text("feedback.jsonl").first).to_be_visible()  # as a data set
    expect(page.get_by_role("link", name="Open this run in Prefect")).to_have_attribute(
        "href", record.prefect_url
    )
    close_assistant(page)
    screenshot(page, "mlflow-run")
    assert (
        "system/cpu_utilization_percentage"
        in serving.mlflow.get_run(record.mlflow_run).data.metrics
    )


def test_a_schedule_fires_and_computes_only_what_is_new(serving, page):
    name = "elbo_kto/nightly"

    def ended(state):
        found = serving.prefect.ended_runs(name)
        assert {run["state_type"] for run in found} <= {"COMPLETED"}, found
        return [run for run in found if run["state_name"] == state]

    page.goto(serving.link(name))
    button(page, "Schedule").last.click()
    page.get_by_role("tab", name="Cron").click()
    page.get_by_role("textbox", name="Value").fill("* * * * *")
    screenshot(page, "schedule")
    button(page, "Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    look_away(page)
    identifier = serving.prefect.deployment(name)["id"]
    deployment = f"/deployments/{identifier}"

    def upcoming(**state):
        own = {"id": {"any_": [identifier]}}
        return serving.prefect.post(
            "/flow_runs/filter", deployments=own, flow_runs={"state": state}
        )

    wait_for(lambda: upcoming(type={"any_": ["PENDING", "RUNNING"]}), every=1)
    vlmflow("deploy", serving.folder / "config.yaml")  # keeps what was added in the UI
    schedules = {
        s["schedule"]["cron"]: s["id"] for s in serving.prefect.get(deployment)["schedules"]
    }
    assert schedules.keys() == {"* * * * *", "0 2 29 2 *"}
    hour = (datetime.now(UTC).hour + 12) % 24  # never while the tests run
    daily = f"0 {hour} * * *"
    serving.prefect.http.patch(
        f"{deployment}/schedules/{schedules['* * * * *']}", json={"schedule": {"cron": daily}}
    ).raise_for_status()
    [first] = wait_for(lambda: ended("Completed"), every=1)
    settings = serving.record(first["id"]).config["train"]
    assert (settings["lora"]["r"], settings["global_batch"]) == (2, 5)
    for planned in upcoming(type={"any_": ["SCHEDULED"]}):
        # Prefect's scheduler may have been adding the old schedule's runs while it was changed.
        if datetime.fromisoformat(planned["expected_start_time"]).hour != hour:
            serving.prefect.http.delete(f"/flow_runs/{planned['id']}")
    wait_for(lambda: not upcoming(type={"any_": ["PENDING", "RUNNING"]}), every=1)

    def next_night():
        """One of the runs that the schedule has planned, brought forward."""
        planned = wait_for(lambda: upcoming(type={"any_": ["SCHEDULED"]}), every=1)[0]["id"]
        now = {"scheduled_time": datetime.now(UTC).isoformat()}
        state = {"type": "SCHEDULED", "state_details": now}
        serving.prefect.post(f"/flow_runs/{planned}/set_state", state=state, force=True)
        return serving.prefect.wait(planned)["name"]

    with settings_lease(load_config(serving.folder / "config.yaml"), alone=False).acquire():
        assert next_night() == "Skipped"
    model = Path(serving.runs.latest("nightly").model)
    (leftover := model.with_name(".tmp-killed")).touch()
    assert next_night() == "Unchanged" and not leftover.exists()
    assert ended("Unchanged")[-1]["name"] == first["name"]
    write_rows(serving.folder / "inbox/tuesday.jsonl", kto_rows(3, seed=8))
    assert next_night() == "Completed"
    [second] = ended("Completed")[1:]
    bref = (record := serving.record(second["id"])).step("bref")
    assert (bref.rows_computed, bref.rows_reused) == (3, 12)
    assert serving.runs.latest("nightly").run == record.run
    page.goto(serving.link(name))
    expect(page.get_by_text("Unchanged").first).to_be_visible()
    screenshot(page, "scheduled-runs")


def test_a_failed_shard_is_found_and_run_alone(serving, page, llada):
    folder, prefect = serving.folder / "repair", serving.prefect
    settings = kto_settings(folder, llada, kto_rows(24, seed=2))
    settings |= {"name": "kto", "store": {}, "precompute": {"shard_rows": 8, "retries": 0}}
    recipe = prepared(settings)
    job = recipe.step("bref").tables()["bref"]
    obstacle = job.table.shard_folder(job.cut(job.missing(), recipe.config.precompute)[1])
    obstacle.parent.mkdir(parents=True, exist_ok=True)
    obstacle.write_text("in the way")
    recipe.store.close()

    with webhook(prefect) as (block, messages):
        config = write_config(folder, settings | {"notify": block})
        flow_run = prefect.start("config-file/run-a-file", path=str(config))
        assert prefect.wait(flow_run)["type"] == "FAILED"
    record = serving.record(flow_run)
    assert len(messages) == 1 and "bref/0001 failed" in messages[0]
    assert record.run in messages[0] and flow_run in messages[0]

    wait_for(lambda: "The rows of" in prefect.log(flow_run), every=0.5)  # logs come in batches
    page.goto(record.prefect_url)
    expect(page.get_by_text("The rows of bref/0001: train.jsonl rows")).to_be_visible()
    screenshot(page, "failed-run")
    follow(page, "/artifacts/artifact/")
    expect(page.get_by_role("code").filter(has_text="NotADirectoryError").first).to_be_visible()
    screenshot(page, "failed-summary")
    obstacle.unlink()
    follow(page, "Run bref/0001 alone")
    expect(page.get_by_role("textbox", name="task")).to_have_value("bref/0001")
    screenshot(page, "retry-form")
    alone = submit(page)
    look_away(page)
    assert prefect.wait(alone)["type"] == "COMPLETED"
    assert prefect.tasks(alone) == [("bref/0001", "COMPLETED")]

    open_summary(page, serving.record(alone).prefect_url)
    expect(page.get_by_role("heading", name=f"{record.run}: unfinished")).to_be_visible()
    assert f"{record.run}: unfinished" in (first := prefect.summary(flow_run))
    assert "Finish the run" in first and "bref/0001 alone" not in first + prefect.log(flow_run)

    before = prefect.tasks(flow_run)
    page.goto(record.prefect_url)
    choose(page, "Retry")
    prefect.wait(flow_run, "SCHEDULED", "PENDING", "RUNNING")
    look_away(page)
    assert prefect.wait(flow_run)["type"] == "COMPLETED"
    shards = [task for task in prefect.tasks(flow_run) if task[0].startswith("bref/")]
    assert len(shards) == 3 and set(shards) <= set(before)
    finished = serving.record(flow_run)
    assert (finished.run, finished.mlflow_run) == (record.run, record.mlflow_run)
    open_summary(page, f"{serving.report['prefect']}/runs/flow-run/{alone}")
    expect(page.get_by_role("heading", name=f"{record.run}: completed")).to_be_visible()
    expect(page.get_by_role("cell", name="24 rows computed, 0 reused")).to_be_visible()
    expect(page.get_by_role("link", name="Finish the run")).to_be_hidden()
    look_away(page)

    tracked = serving.mlflow.get_run(record.mlflow_run).to_dictionary()
    needless = prefect.start("retry/retry", "One more try", run=record.run, task="bref/0001")
    assert prefect.wait(needless)["name"] == "Unchanged"
    assert prefect.get(f"/flow_runs/{needless}")["name"] == f"One more try ({record.run})"
    assert f"{record.run}: completed" in prefect.summary(needless)
    assert serving.runs.load(record.run) == finished
    assert serving.mlflow.get_run(record.mlflow_run).to_dictionary() == tracked


def test_a_wrong_override_in_a_form_is_named_without_a_traceback(serving):
    prefect, config = serving.prefect, str(serving.folder / "config.yaml")
    flow_run = prefect.start("config-file/run-a-file", path=config, overrides=["train.epoch=2"])
    assert "overrides: train.epoch: unknown key" in (message := prefect.wait(flow_run)["message"])
    wait_for(lambda: "Finished in state" in prefect.log(flow_run), seconds=60, every=0.5)
    assert "Traceback" not in prefect.log(flow_run) and "config.yaml" not in message


def test_a_sweep_computes_bref_once_and_its_runs_compare_in_mlflow(serving, page, llada):
    folder = serving.folder / "sweep"
    settings = kto_settings(folder, llada, kto_rows(60, seed=3)) | {"name": "kto", "store": {}}
    settings["data"]["eval"] = str(write_rows(folder / "eval.jsonl", kto_rows(12, seed=4)))
    swept = report("sweep", write_config(folder, settings), "elbo_kto.beta=0.05,0.1,0.2")
    records = sorted((serving.runs.load(r["run"]) for r in swept["runs"]), key=lambda r: r.created)
    assert [record.step("bref").rows_computed for record in records] == [72, 0, 0]
    assert len({record.model for record in records}) == 3

    ranked = report("compare", swept["sweep"], "--by", "eval/loss")
    losses = [run["metrics"]["eval/loss"] for run in ranked["runs"]]
    assert losses == sorted(losses) and [run["rank"] for run in ranked["runs"]] == [1, 2, 3]
    assert {run["settings"]["elbo_kto.beta"] for run in ranked["runs"]} == {0.05, 0.1, 0.2}

    # It was started in a shell, and is in the same UI.
    parent = serving.prefect.post(
        "/flow_runs/filter", flow_runs={"name": {"any_": [swept["sweep"]]}}
    )
    open_summary(page, f"{serving.report['prefect']}/runs/flow-run/{parent[0]['id']}")
    expect(page.get_by_role("cell", name=records[0].run)).to_be_visible()
    screenshot(page, "sweep")
    own = page.get_by_role("link", name=records[0].run).first.get_attribute("href")
    curves = page.get_by_role("link", name="Their curves in MLflow").first.get_attribute("href")
    assert records[0].mlflow_run in own and curves == ranked["mlflow_curves"]

    page.goto(serving.report["mlflow"])
    close_assistant(page)
    page.get_by_text("Model training", exact=True).click()
    page.get_by_role("link", name="elbo_kto").first.click()
    for record in records[::2]:
        row = page.get_by_role("row").filter(has_text=record.run).first
        row.get_by_role("checkbox").first.check()
    screenshot(page, "mlflow-runs")
    button(page, "Compare").click()
    for section in ("Visualizations", "Run details"):
        page.get_by_text(section, exact=True).click()
    page.get_by_text("Show diff only").first.click()
    beta = page.get_by_role("row").filter(has_text="elbo_kto.beta").first
    expect(beta).to_contain_text("0.05")
    expect(beta).to_contain_text("0.2")
    screenshot(page, "mlflow-compare")
    look_away(page)  # MLflow keeps its comparison when only the fragment changes
    page.goto(ranked["mlflow"])
    expect(page.get_by_text("Comparing 3 Runs").first).to_be_visible()
    look_away(page)
    page.goto(curves)
    for record in records:
        expect(page.get_by_text(f"{record.run} (train/loss)")).to_be_visible()
    expect(page.get_by_role("radio", name="Step")).to_be_checked()
