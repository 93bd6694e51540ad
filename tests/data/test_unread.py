"""Nothing in a row is dropped in silence: it is read, or the row is rejected, or it is named."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.data.test_layouts import GOOD_ROWS, QA, assistant, chat, corrected, user
from tests.support.runs import kto_settings
from vlmcore.config.data import Data
from vlmcore.data.shapes import Shapes
from vlmcore.errors import RowError
from vlmflow.cli.main import app
from vlmflow.tasks.reporting.data_summary import data_summary

SHAPES = Shapes(Data(train=["rows.jsonl"]), images=True)
BOXED = chat(user("<image><ref-object>"), assistant("<bbox>"), images=[{"path": "a.png"}])
ROWS = [*GOOD_ROWS, BOXED | {"objects": {"ref": ["a"], "bbox": [[1, 2, 3, 4]]}}]
KNOWN = """messages prompt completion question answer answers input output history system tools
    image images image_1 choices options chosen rejected role from content value text type loss
    weight name id reasoning tool_calls arguments url path user bbox label a b context"""
KEYS = st.sampled_from(KNOWN.split()) | st.from_regex(r"[a-z][a-z_]{0,8}", fullmatch=True)
VALUES = st.sampled_from(["zebra", "zebra.png", 77, ["zebra", "okapi"], {"zebra": "okapi"}])


def objects_in(value, path=()):
    """Each object at any depth, with the keys that lead to it."""
    if isinstance(value, dict):
        yield path, value
        for key, inner in value.items():
            yield from objects_in(inner, (*path, key.lower()))
    elif isinstance(value, list):
        for inner in value:
            yield from objects_in(inner, path)


def seen(row):
    return row.turns, row.references, row.rejected, row.objects


@settings(max_examples=500)
@given(st.sampled_from(ROWS), st.integers(0, 50), KEYS, VALUES)
def test_a_new_key_at_any_depth_is_read_rejected_or_named(good, where, key, value):
    record = copy.deepcopy(good)
    places = list(objects_in(record))
    path, owner = places[where % len(places)]
    if key in map(str.lower, owner):
        return
    owner[key] = value
    try:
        row = SHAPES.parse(record)
    except RowError:
        return
    names = {".".join((*path, key)[:end]) for end in range(1, len(path) + 2)}
    assert names & row.fields.unread() or seen(row) != seen(SHAPES.parse(good))


def test_unread_keys_are_counted_by_row_in_rows_turns_and_parts(read):
    image = {"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}
    rows = [
        chat(
            user([image, {"text": "Q", "lang": "en"}], name="Al"), assistant("A", name="Bo"), id=1
        ),
        QA | {"id": 2, "notes": "", "extra": None, "Answer ": "A too"},
        {"id": 3},
    ]
    assert read(rows).report["unread_keys"] == {
        "id": 2,
        "answer": 1,
        "messages.name": 1,
        "messages.content.lang": 1,
        "messages.content.image_url.detail": 1,
    }


def test_keys_that_differ_in_every_row_do_not_flood_the_report(read):
    unread = read([QA | {f"key{n}": 1} for n in range(300)]).report["unread_keys"]
    assert len(unread) == 201 and unread["(others)"] == 100


CONTENT = [
    (QA | {"context": "A passage."}, "context", 'data.prompt: "{context}\\n{question}"'),
    (QA | {"choices": "x or y"}, "choices", 'data.prompt: "{question}\\n{choices}"'),
    (QA | {"input": "More."}, "input", "data.prompt"),
    (QA | {"photo": "a.png"}, "photo", "data.columns.image: photo"),
    (QA | {"img_id": 7}, "img_id", 'data.image_path: "images/{img_id}.jpg"'),
    (QA | {"images": ["a.png"], "image": "b.png"}, "image", "one more image"),
    (QA | {"label": False}, "label", "undesirable"),
    (QA | {"weight": 0}, "weight", "not learned"),
    (corrected() | {"options": ["x", "y"]}, "options", "Put it in a turn"),
    (corrected(skip_loss=True), "messages.skip_loss", "loss: false"),
    (corrected(weight=0.5), "messages.weight", "use 1 or 0"),
    (corrected(scan="a.png"), "messages.scan", "holds an image"),
]


def test_unread_content_rejects_the_row_and_its_advice_to_ignore_works(read):
    rows, keys, advice = zip(*CONTENT, strict=True)
    for reason, key, words in zip(read(list(rows)).reasons, keys, advice, strict=True):
        assert words in reason and reason.endswith(f"data.ignore_keys: [{key}]")
    found = read(list(rows), ignore_keys=list(keys))
    assert (found.reasons, set(found.report["unread_keys"])) == ([], set(keys))


def test_content_that_the_turns_already_hold_is_only_named(read):
    rows = [
        {"question": "Cats purr. Who purrs?", "context": "Cats purr.", "answer": "Cats"},
        QA | {"image": "a.png", "image_id": 7, "file_name": "a.png"},
    ]
    found = read(rows)
    assert found.report["unread_keys"] == {"context": 1, "file_name": 1, "image_id": 1}


@pytest.fixture
def plan(tmp_path, llada):
    rows = [
        {"prompt": "one", "completion": "cat [MASK]", "label": True, "source": "web"},
        {"prompt": "two", "completion": "dog " * 200 + "bird", "label": False, "source": "web"},
        corrected() | {"label": True},
        {"prompt": "four", "completion": "fish", "label": "maybe"},
    ]
    (tmp_path / "run.yaml").write_text(json.dumps(kto_settings(tmp_path, llada, rows)))
    return lambda *more: CliRunner().invoke(
        app, ["plan", str(tmp_path / "run.yaml"), "data.max_rejected=0.5", *more]
    )


def test_plan_and_the_runs_page_name_unread_keys_and_plan_shows_each_layout(plan):
    shown = plan().stdout
    assert "Keys that were not read: source (2 rows)" in shown
    assert "Note (1 row, first train.jsonl row 1): the special token [MASK] is spelled out" in shown
    assert re.findall(r"row (\d) \((.*): (\d) rows\)", shown) == [
        ("1", "prompt and completion", "2"),
        ("3", "messages", "1"),
    ]
    report = json.loads(plan("--json").stdout)
    assert report["unread_keys"] == {"source": 2}
    page = "\n".join(data_summary(report))
    assert re.search(r"\| source +\| 2 ", page) and "is spelled out" in page


def test_plan_shows_any_row(plan):
    assert f"⟦{'dog ' * 200}bird⟧" in plan("--row", "2").stdout
    preview = json.loads(plan("--row", "train.jsonl:3", "--json").stdout)["preview"]
    assert [part["text"] for part in preview if part["target"]] == ["4"]
    assert "Rejected: its label is 'maybe'" in plan("--row", "4").stdout
    for wrong, words in (("5", "has no row 5"), ("x", "give a number"), ("a:1", "none of the")):
        done = plan("--row", wrong, "--json")
        assert done.exit_code == 2 and words in json.loads(done.stdout)["error"]
