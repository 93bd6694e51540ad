import subprocess
import sys

import pytest

import vlmflow as api
from tests.support.cli import report, steps, vlmflow, write_config
from tests.support.runs import carry_out, kto_rows, kto_settings


@pytest.mark.parametrize("asked", ["--help", "status", "status RUN"])
def test_help_and_status_do_not_import_torch(tmp_path, llada, asked):
    arguments, shown = asked.split(), "retry"
    if asked != "--help":
        record = carry_out(kto_settings(tmp_path, llada), until="prepare").record
        arguments = [*asked.replace("RUN", record.run).split(), "--store", tmp_path / "store"]
        shown = "completed"
    code = (
        "import sys, atexit; from vlmflow.cli.main import main;"
        "atexit.register(lambda: print({'torch', 'prefect', 'mlflow'} & set(sys.modules)));"
        "main()"
    )
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert shown in output and output.endswith("set()\n")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "Did you mean train.epochs?"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl does not exist"),
    ],
)
def test_a_bad_config_exits_2_with_its_cause(tmp_path, override, message):
    config = write_config(tmp_path, kto_settings(tmp_path, tmp_path))
    done = vlmflow("run", config, override, status=2)
    assert message in done.stderr and not done.stdout
    assert message in report("plan", config, override, status=2)["error"]


def test_a_missing_config_or_run_exits_2(tmp_path):
    assert "No such file" in vlmflow("run", tmp_path / "no.yaml", status=2).stderr
    assert "no run 'x'" in vlmflow("retry", "x", status=2).stderr
    with pytest.raises(api.InputError, match="no run '--x'"):
        api.status("--x")
    assert api.status() == {"runs": []}


@pytest.mark.slow
def test_plan_shows_the_work_and_a_row_as_text(tmp_path, llada):
    rows = [{"prompt": "[red]hi[/red] \x1b[2J", "completion": "yes", "label": 1}, *kto_rows(11)]
    config = write_config(tmp_path, kto_settings(tmp_path, llada, rows))
    shown = vlmflow("plan", config).stdout
    assert "[red]hi[/red]" in shown and "⟦yes⟧" in shown and "\x1b" not in shown
    assert "12 rows in 1 shards" in shown and "3 steps on 12 rows" in shown
    planned = api.plan(config, "precompute.shard_rows=5")
    assert steps(planned)["bref"]["shards"] == 3 and planned["rows"]["kept"] == 12
    assert planned["disk_bytes"] > 0 and steps(planned)["train"]["memory_bytes"] > 0
    assert not list(tmp_path.glob("store/runs/*"))


def test_the_public_names_are_declared():
    public = {name for name in vars(api) if not name.startswith("_")}
    modules = {
        "steps",
        "api",
        "cli",
        "deployments",
        "flows",
        "tasks",
    }  # all but the first are private
    assert public - modules == set(api.__all__)
