"""Every command in the manual is run, unless its block says that it needs a GPU or llama.cpp."""

import csv
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.main import get_command
from typer.testing import CliRunner

from tests.support.cli import invoke, report, vlmflow
from tests.support.packages import EXAMPLE, install_example
from tests.support.runs import carry_out, write_rows
from tests.support.serving import Serving
from tests.support.vision import write_pictures
from tests.test_docs import PAGES, ROOT
from vlmcore.config.loading import load_config
from vlmflow.cli.main import app
from vlmflow.cli.run import DEMOS

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"


def commands(pages=PAGES):
    """In the order of the pages, each once."""
    found = []
    for page in pages:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            if not re.match(r"# needs .*(GPU|llama.cpp)", block):
                found += [tuple(shlex.split(line, comments=True)) for line in block.splitlines()]
    return list(dict.fromkeys(filter(None, found)))


def of(program, pages=tuple(page for page in PAGES if page != TUTORIAL)):
    return [words[1:] for words in commands(pages) if words[0] == program]


def copy_config(page, path, model):
    """The page's first config, with a small model."""
    settings = YAML(typ="safe").load(
        re.search(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)[1]
    )
    YAML(typ="safe").dump(settings | {"model": {"path": str(model)}}, path)


def carry_out_command(words):
    if words[0] in ("run", "retry", "sweep", "predict", "evaluate"):
        assert vlmflow(*words).stdout
        if words[0] == "run" and (name := load_config(words[1]).name):  # a few rows win no gate
            invoke("promote", f"{name}@latest", "--force")
    elif words[0] != "serve":  # in this process, which has its imports already
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0 and done.stdout, done.output


def write_readme_folder(folder, model):
    """The README's `run.yaml`, and the files that the commands name."""
    copy_config(README, folder / "run.yaml", model)
    write_pictures(folder)
    (folder / "photo.jpg").write_bytes((folder / "0.png").read_bytes())
    rows = [{"image": f"{n}.png", "question": "What is it?", "answer": f"a {n}"} for n in range(3)]
    for name in ("train.csv", "test.csv"):
        with (folder / name).open("w") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    write_rows(folder / "more.jsonl", rows)
    write_rows(folder / "captions.jsonl", [{"caption": "A cat.", "objects": ["cat"]}])
    (folder / "synonyms.txt").write_text("cat, kitten\n")


def test_no_command_is_of_a_kind_that_is_not_run():
    assert {words[0] for words in commands()} == {
        "make",
        "source",
        "pip",
        "python",
        "mv",
        "vlmflow",
    }
    assert [ROOT / path for _, path in of("pip")] == [EXAMPLE]
    assert of("source") == [(".venv/bin/activate",)]
    for targets in of("make"):  # `make test` is what runs this, and test_install.py the demo
        subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_commands_and_flags_in_a_pages_text_exist(page):
    for mention in re.findall(r"(?m)(?:`|^)vlmflow ([a-z]+(?: [^`#\n]*)?)(?:`|$)", code_of(page)):
        command, words = get_command(app), mention.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", mention)) <= flags, mention


def code_of(page):
    return "\n".join(re.findall(r"```sh\n.*?```|`vlmflow [^`]+`", page.read_text(), re.DOTALL))


@pytest.mark.slow
def test_the_benchmark_command_runs():
    for arguments in of("python"):
        line = [sys.executable, *arguments, "--rounds=1"]
        assert b'"ratio"' in subprocess.check_output(line, cwd=ROOT)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_vlmflow_commands_run(tmp_path, vlm, llada, monkeypatch, used_home):
    write_readme_folder(tmp_path, vlm("own:qwen3_vl"))
    monkeypatch.chdir(tmp_path)
    site = install_example(tmp_path)
    [serve] = [words for words in of("vlmflow") if words[0] == "serve"]
    with Serving(tmp_path, *serve[1:]):
        run = report("demo", f"model.path={llada}", "train.max_steps=2")["run"]
        for words in of("vlmflow"):
            with monkeypatch.context() as changed:
                if "recipe=hard_rows" in words:
                    changed.setenv("PYTHONPATH", str(site), prepend=":")
                carry_out_command([run if word == "RUN" else word for word in words])
    runs = invoke("status")["runs"]
    assert {run["state"] for run in runs} == {"completed"}
    assert {"elbo_kto", "sft", "hard_rows", "predict", "evaluate"} <= {r["recipe"] for r in runs}
    for words in of("vlmflow"):
        written = [words[2]] if words[0] == "export" else []
        written += [name for flag, name in pairwise(words) if flag in ("--out", "--plot")]
        assert all(Path(name).exists() for name in written), words


@pytest.mark.slow
def test_the_tutorial_runs_on_a_small_model(tmp_path, vlm, monkeypatch, prefect_api):
    monkeypatch.chdir(tmp_path)
    [(script, folder)] = of("python", [TUTORIAL])
    subprocess.run([sys.executable, ROOT / script, folder], check=True)
    copy_config(TUTORIAL, tmp_path / folder / "run.yaml", vlm("own:qwen3_vl"))
    for block in re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        for program, *words in (shlex.split(line, comments=True) for line in block.splitlines()):
            if program == "mv":
                shutil.move(*words)
            elif program == "vlmflow":
                carry_out_command([*words, "train.max_steps=1"] if words[0] == "run" else words)
    assert (tmp_path / folder / "served/README.md").is_file()
    assert invoke("status", "bins@latest")["rows"]["train"] == 106


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "monet", "chair_dpo", "dpo", "distill", "grpo"])
def test_a_demos_steps_run_on_a_small_model(recipe, vlm):
    changes = [f"model.path={vlm('idefics3')}", "train.max_steps=1", f"{recipe}.max_new_tokens=2"]
    changes += ["chair_dpo.keep_ties=true"] * (recipe == "chair_dpo")
    changes += [f"distill.teacher.path={vlm('idefics3')}"] * (recipe == "distill")
    config = load_config(DEMOS / recipe / "config.yaml", changes)
    outcome = carry_out(config.model_dump(mode="json"))
    assert outcome.trained and outcome.recipe.step("evaluate").results().metrics
