"""A recipe from another package, installed with pip. All else follows from its steps."""

import shutil
import subprocess
import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest
from prefect.flows import load_flow_from_entrypoint

from tests.support.cli import invoke, steps, write_config
from tests.support.packages import install_example
from tests.support.runs import carry_out, retry
from tests.support.vision import sft_settings, turn, write_pictures
from vlmcore.config import registry
from vlmcore.errors import InputError, RunError
from vlmflow.deployments.definitions import deployments


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return install_example(tmp_path_factory.mktemp("hard-rows"))


@pytest.fixture
def site(built, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site := shutil.copytree(built, tmp_path / "site"))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    register(monkeypatch)
    yield site
    for name in [name for name in sys.modules if name.startswith("hard_rows")]:
        del sys.modules[name]


def register(monkeypatch):
    """As a new process would."""
    invalidate_caches()
    for name, listing in registry._installed().items():
        monkeypatch.setitem(registry.RECIPES, name, listing)


@pytest.fixture
def settings(tmp_path, vlm):
    rows = [
        {"messages": [turn("user", f"Q{n}"), turn("assistant", "a " * n)]} for n in (1, 2, 9, 8)
    ]
    write_pictures(tmp_path)
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), rows)
    return settings | {"recipe": "hard_rows", "precompute": {"shard_rows": 2, "retries": 0}}


def test_it_plans_runs_and_retries_one_shard(tmp_path, site, settings):
    planned = steps(invoke("plan", write_config(tmp_path, settings)))
    assert list(planned) == ["prepare", "losses", "train", "evaluate"]
    assert planned["losses"]["shards"] == 2

    store = Path(settings["store"]["path"])
    job = carry_out(settings, until="prepare").recipe.step("losses").job()
    in_the_way = job.table.shard_folder(job.missing()[2:])
    in_the_way.parent.mkdir(parents=True)
    in_the_way.touch()
    with pytest.raises(RunError, match="losses/0001 failed") as failure:
        carry_out(settings)
    in_the_way.unlink()
    assert retry(store, failure.value.run, task="losses/0001").computed == {"losses": 2}
    finished = retry(store, failure.value.run)
    assert (finished.computed["losses"], finished.trained) == (0, ["train"])
    assert sorted(finished.recipe.step("train").job().examples.column("row")) == [3, 4]
    assert "text" in invoke("generate", "hard_rows@latest", "Q1", "--store", store)


@pytest.mark.parametrize("edited", ["*.dist-info/METADATA", "hard_rows/recipe.py"])
def test_a_new_version_of_it_reuses_nothing(site, settings, monkeypatch, edited):
    first = carry_out(settings)
    register(monkeypatch)
    assert carry_out(settings).trained == []
    [path] = site.glob(edited)
    path.write_text(path.read_text().replace("Version: 1.0", "Version: 1.1") + "\n")
    register(monkeypatch)
    with pytest.raises(InputError, match="the code of the recipe hard_rows is not that"):
        retry(Path(settings["store"]["path"]), first.record.run)
    second = carry_out(settings)
    assert (second.computed["losses"], second.trained) == (4, ["train"])
    assert second.record.prepared != first.record.prepared


def test_its_data_files_and_the_libraries_that_it_requires_are_in_its_keys(site, monkeypatch):
    def code():
        register(monkeypatch)
        return registry.RECIPES["hard_rows"].code["recipe.code"]

    first = code()
    (site / "hard_rows/.recipe.py.swp").write_text("an editor's")
    assert code() == first
    (site / "hard_rows/rubric.txt").write_text("Be brief.")
    assert code() != first
    [listed] = site.glob("*.dist-info/METADATA")
    required = "Requires-Dist: pytest>=1\nRequires-Dist: absent; extra == 'x'\nRequires-Dist"
    listed.write_text(listed.read_text().replace("Requires-Dist", required))
    assert code().endswith(f" pytest=={pytest.__version__}")


def test_it_has_a_form_and_a_flow(site):
    [deployment] = [found for found in deployments([]) if found.flow == "hard_rows"]
    share = deployment.form["properties"]["hard_rows"]["properties"]["share"]
    assert (share["default"], share["description"]) == (0.5, "The share of the rows to train on.")
    assert "hard_rows" in load_flow_from_entrypoint(deployment.entrypoint).parameters.properties


def test_a_new_process_finds_it_without_importing_torch(tmp_path, site, settings):
    code = "import sys, vlmflow\nconfig = vlmflow.load_config(sys.argv[1])\n"
    code += "print(config.hard_rows, 'torch' in sys.modules)"
    command = sys.executable, "-c", code, write_config(tmp_path, settings)
    assert subprocess.check_output(command, text=True) == "share=0.5 False\n"


def test_a_broken_one_is_named_and_stops_no_other(tmp_path, site, settings, monkeypatch, caplog):
    [listed] = site.glob("*.dist-info/entry_points.txt")
    listed.write_text(f"{listed.read_text()}sft = hard_rows.config:HardRowsConfig\n")
    (site / "hard_rows/config.py").write_text("import absent_module\n")
    register(monkeypatch)
    flows = {found.flow for found in deployments([])}
    assert "sft" in flows and "hard_rows" not in flows
    assert "the recipe sft of vlmflow-hard-rows is left out" in caplog.text
    error = invoke("plan", write_config(tmp_path, settings), status=2)["error"]
    assert "the recipe hard_rows of vlmflow-hard-rows cannot be imported" in error
    assert "absent_module" in error
