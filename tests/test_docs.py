"""The manual and the examples say what the code does."""

import re
import runpy
from pathlib import Path

import pytest

from vlmcore.config.loading import load_config

ROOT = Path(__file__).parents[1]
CONFIGS = sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("vlmflow/demos/*/config.yaml")])
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_config_reference_is_current_and_explains_every_key():
    page = runpy.run_path(str(ROOT / "docs/config_reference.py"))["page"]()
    assert page == (ROOT / "docs/config.md").read_text(), "run `make docs`"
    assert "|  |" not in page


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.relative_to(ROOT)))
def test_an_example_is_a_valid_config(path):
    config = load_config(path)
    if "demos" in path.parts:
        assert config.recipe == path.parent.name
        assert all(Path(file).is_file() for file in (*config.data.train, *config.data.eval))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_links_and_examples_exist(page):
    text = page.read_text()
    targets = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    targets += [ROOT / path for path in re.findall(r"(?<![\w/])examples/[\w.-]+\.yaml", text)]
    assert [target for target in targets if not target.exists()] == []
