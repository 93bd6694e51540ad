"""Monet through the command, with real Prefect, MLflow, workers and ranks."""

import pytest

from tests.flows.test_runs import in_default_store, mlflow_at
from tests.support.cli import invoke, report, steps
from tests.support.monet import monet_settings
from tests.support.runs import carry_out, retry
from vlmcore.errors import RunError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_api")]


def test_a_failed_teacher_shard_is_retried_alone_and_the_run_then_finishes(tmp_path, vlm, home):
    settings = monet_settings(tmp_path, vlm("own:qwen3_vl"))
    settings = in_default_store(settings, precompute={"shard_rows": 1, "retries": 0})
    settings["data"]["eval"] = settings["data"]["train"]
    recipe = carry_out(settings, until="stage1").recipe
    job = recipe.step("teacher_reps").tables()["teacher_reps"]
    obstacle = job.table.shard_folder(job.missing()[1:2])
    obstacle.parent.mkdir(parents=True)
    obstacle.write_text("in the way")
    recipe.store.close()

    with pytest.raises(RunError, match="teacher_reps/0001 failed") as raised:
        carry_out(settings)
    failed = invoke("status", raised.value.run)
    tasks = steps(failed)["teacher_reps"]["tasks"]
    assert [task["state"] for task in tasks] == ["completed", "failed", "completed"]
    assert steps(failed)["stage2"]["state"] == "pending"

    obstacle.unlink()
    alone = retry(home / "store", failed["run"], task="teacher_reps/0001").record
    assert (alone.step("teacher_reps").rows_computed, alone.step("teacher_reps").rows_reused) == (
        1,
        2,
    )
    assert alone.step("stage2").state == "pending"

    # This spares two processes. It has another name, or it would continue the failed run.
    carry_out(settings, "name=other", until="teacher_latents")
    done = report("retry", failed["run"])
    assert [step["state"] for step in done["steps"]] == ["reused"] * 5 + ["completed"] * 2
    assert done["model"] == steps(done)["stage3"]["output"]
    assert {"ce", "alignment", "observation_accuracy"} <= set(steps(done)["stage3"]["last"])
    client = mlflow_at(home)
    assert "eval/correct_swapped" in client.get_run(done["mlflow_run"]).data.metrics
    for stage in ("stage2", "stage3"):
        [plot] = client.list_artifacts(done["mlflow_run"], stage)
        assert plot.path == f"{stage}/alignment_by_layer.png"
        assert len(client.get_metric_history(steps(done)[stage]["mlflow_run"], "alignment")) == 2
