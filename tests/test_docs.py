"""The manual and the examples say what the code does."""

import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from benchmarks import gpu_tables
from vlmcore.config.keys import flatten
from vlmcore.config.loading import build_config, load_config

ROOT = Path(__file__).parents[1]
CONFIGS = sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("vlmflow/demos/*/config.yaml")])
SCHEMA = ROOT / "docs/config.schema.json"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_config_reference_is_current_and_explains_every_key():
    page = runpy.run_path(str(ROOT / "docs/config_reference.py"))["page"]()
    assert page == (ROOT / "docs/config.md").read_text(), "run `make docs`"
    assert "|  |" not in page


def test_the_gpu_tables_are_those_of_their_file():
    page = (ROOT / "docs/performance.md").read_text()
    assert gpu_tables.tables(json.loads((ROOT / "docs/gpu.json").read_text())) in page, (
        "run `make docs`"
    )


def test_the_json_schema_is_current_and_finds_mistakes():
    page = runpy.run_path(str(ROOT / "docs/config_schema.py"))["page"]()
    assert page == SCHEMA.read_text(), "run `make docs`"
    settings = {"recipe": "sft", "model": {"path": "m"}, "data": {"train": "a"}, "train": None}
    jsonschema.validate(settings, json.loads(page))
    for mistake in ({"train": {"epoch": 1}}, {"seed": "one"}, {"monet": {}}, {"recipe": "ppo"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(settings | mistake, json.loads(page))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.relative_to(ROOT)))
def test_an_example_is_a_valid_config(path):
    config = load_config(path)
    jsonschema.validate(YAML(typ="safe").load(path), json.loads(SCHEMA.read_text()))
    if "demos" in path.parts:
        assert config.recipe == path.parent.name
        assert all(Path(file).is_file() for file in (*config.data.train, *config.data.eval))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_links_and_examples_exist(page):
    text = page.read_text()
    targets = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    targets += [ROOT / path for path in re.findall(r"(?<![\w/])examples/[\w.-]+\.yaml", text)]
    assert [target for target in targets if not target.exists()] == []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 25
    assert [x for x in named if not ((ROOT / x).exists() or (ROOT / "vlmcore" / x).exists())] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_yaml_is_a_valid_config_or_part_of_one(page):
    least = {"recipe": "sft", "model": {"path": "m"}, "data": {"train": "a"}}
    for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
        settings = YAML(typ="safe").load(block) or {}
        if "stages" in settings:
            assert build_config(settings).earlier_stages
            continue
        data = ({} if "recipe" in settings else least["data"]) | settings.get("data", {})
        config = build_config(least | settings | {"data": data or least["data"]})
        read = flatten(config.model_dump(mode="json"))
        typed = {key: x for key, x in flatten(settings).items() if isinstance(x, int | float)}
        assert {key: read[key] for key in typed} == typed
