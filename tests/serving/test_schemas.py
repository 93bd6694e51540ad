"""Answers under a JSON Schema, and folders of images without questions."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import invoke
from tests.support.runs import carry_out, write_rows
from tests.support.vision import write_pictures
from vlmcore.errors import InputError
from vlmcore.models.decoding.constraints import made_valid

ITEM = {"type": "object", "properties": {"name": {"type": "string", "minLength": 2}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["bill", "receipt"]},
        "items": {"type": "array", "items": ITEM | {"required": ["name"]}, "minItems": 1},
        "total": {"type": "integer", "minimum": 10},
    },
    "required": ["kind", "items", "total"],
    "additionalProperties": False,
}


def predicted(folder, model, data, *overrides):
    settings = {"recipe": "predict", "model": {"path": str(model)}, "data": {"eval": str(data)}}
    carry_out(settings | {"predict": {"out": str(folder / "out.jsonl")}}, *overrides)
    return [*map(json.loads, (folder / "out.jsonl").read_text().splitlines())]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "own:qwen3_vl"])
def test_every_answer_of_a_random_model_is_valid(tmp_path, tiny, vlm, kind):
    model = vlm(kind) if ":" in kind else tiny(kind)
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?"} for n in range(12)])
    free = predicted(tmp_path, model, rows, "predict.max_new_tokens=60")
    found = predicted(
        tmp_path, model, rows, "predict.max_new_tokens=60", f"predict.schema={schema}"
    )
    for row in found:
        jsonschema.validate(json.loads(row["prediction"]), SCHEMA)
    assert len(found) == 12 and not any('"kind"' in row["prediction"] for row in free)
    alone = invoke("generate", model, "3?", f"--schema={schema}", "--max-new-tokens=60")
    assert alone["text"] == found[3]["prediction"]

    schema.write_text('{"enum": ["a", "b"]}')
    short = predicted(tmp_path, model, rows, f"predict.schema={schema}")
    assert all(x["prediction"] in ('"a"', '"b"') and "prediction_cut" not in x for x in short)


@given(st.integers(0, 90))
def test_an_answer_that_is_cut_anywhere_is_closed(length):
    whole = '{"kind": "receipt", "items": [{"name": "é\\"x", "more": [1.5e3]}], "total": 125}'
    closed = made_valid(json.dumps(SCHEMA), whole[:length], is_cut=True)
    assert closed.startswith(whole[:length]) and len(closed) <= max(length, len(whole)) + 40
    jsonschema.validate(json.loads(closed), SCHEMA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"type": "object",}', "is not JSON"),
        ("[]", "should hold one object"),
        ('{"type": "text"}', r"is no JSON Schema at \$.type"),
        ('{"type": "array", "uniqueItems": true}', "cannot be enforced.*uniqueItems"),
        ('{"$ref": "other.json"}', "cannot be enforced"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "cannot be enforced"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_the_model(tmp_path, text, message):
    (schema := tmp_path / "schema.json").write_text(text)
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "?"}])
    with pytest.raises(InputError, match=f"predict.schema: .*{message}"):
        predicted(tmp_path, tmp_path / "no-such-model", rows, f"predict.schema={schema}")


def test_a_masked_model_takes_no_schema(tmp_path, llada):
    (schema := tmp_path / "schema.json").write_text("{}")
    assert "masked" in invoke("generate", llada, "?", f"--schema={schema}", status=2)["error"]


def test_a_model_asks_a_folder_of_images_the_one_question_that_it_learned(tmp_path, vlm):
    write_pictures(tmp_path)
    (new := tmp_path / "new/monday").mkdir(parents=True)
    for name, number in (("a.png", 0), ("a.PNG", 1), ("b.png", 2)):
        (new / name).write_bytes((tmp_path / f"{number}.png").read_bytes())
    (new / "Thumbs.db").write_text("x")
    question, model = "Fill in {total}.", vlm("own:qwen3_vl")
    rows = [{"image": f"{n}.png", "question": question, "answer": "a"} for n in range(3)]
    data = {"train": str(write_rows(tmp_path / "train.jsonl", rows))}
    settings = {"recipe": "sft", "model": {"path": str(model)}, "data": data}
    run = carry_out(settings, "train.max_steps=1").record.run
    invoke("export", run, tmp_path / "exported")
    assert f"    {question}" in (tmp_path / "exported/README.md").read_text()

    short = "predict.max_new_tokens=4"
    expected = [x["prediction"] for x in predicted(tmp_path, run, data["train"], short)]
    for name in (run, tmp_path / "exported"):
        found = {x["image"]: x["prediction"] for x in predicted(tmp_path, name, new.parent, short)}
        assert [found[str(new / name)] for name in ("a.png", "a.PNG", "b.png")] == expected
    said = invoke("generate", run, "--image", new / "b.png", "--max-new-tokens=4")["text"]
    assert said == expected[2]
    with pytest.raises(InputError, match=r"Give it as data\.prompt"):
        predicted(tmp_path, model, new)
    assert len(predicted(tmp_path, model, new, short, "data.prompt=What?")) == 3
