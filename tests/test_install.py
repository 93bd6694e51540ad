"""The built wheel, installed outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.test_docs import ROOT


@pytest.mark.slow
def test_the_demo_runs_beside_a_users_own_tasks_and_flows(tmp_path, modernbert, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, environment, work = (tmp_path / name for name in ("source", "environment", "work"))
    unwanted = shutil.ignore_patterns(".*", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)
    venv.create(environment)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.check_call([*pip, "wheel", *offline, "--no-build-isolation", "-w", tmp_path, source])
    shutil.rmtree(source)
    [wheel], [site] = tmp_path.glob("*.whl"), environment.glob("lib/*/site-packages")
    subprocess.check_call(
        [*pip, "--python", environment / "bin/python", "install", *offline, wheel]
    )
    # The dependencies are this environment's. Its editable vlmflow does not come along.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert {path.parent.name for path in site.glob("*/__init__.py")} == {
        "vlmcore",
        "vlmflow",
    }
    (work / "flows").mkdir(parents=True)
    for name in ("tasks.py", "deployments.py"):
        (work / name).write_text("raise SystemExit('this is the user\\'s own file')")
    (work / "flows/own.py").touch()  # in a folder that is no package, which any other would hide
    subprocess.check_call([environment / "bin/python", "-c", "import vlmflow, flows.own"], cwd=work)
    monkeypatch.setenv("PYTHONPATH", ".")

    line = [environment / "bin/vlmflow", "demo", f"model.path={modernbert}", "--json"]
    done = json.loads(subprocess.check_output(line, cwd=work))

    assert [step["state"] for step in done["steps"]] == ["completed"] * 5
    record = json.loads((Path(done["store"]) / "runs" / done["run"] / "run.json").read_text())
    assert Path(record["config"]["data"]["train"][0]).is_relative_to(site)
