import json

import pytest

from tests.support.chair import chair_settings, question
from tests.support.runs import prepared
from tests.support.vision import turn
from vlmcore.errors import InputError

LENIENT = "data.max_rejected=1"
COCO = {
    "images": [{"id": n, "file_name": f"val/{n}.png"} for n in (0, 1)],
    "categories": [{"id": 17, "name": "cat"}],
    "annotations": [{"image_id": 0, "category_id": 17}] * 2,
}


@pytest.fixture
def read(tmp_path, vlm):
    def read(rows, *overrides, objects=None):
        settings = chair_settings(tmp_path, vlm("own:qwen3_vl"), rows)
        if objects is not None:
            (tmp_path / "objects.json").write_text(json.dumps(objects))
        found = prepared(settings, LENIENT, *overrides).prepared["train"]
        return list(found.examples), [row["reason"] for row in found.rejected()]

    return read


def test_every_way_to_give_answers_reads_alike(read):
    replied = question(0, answers=["x", "y"])
    replied["conversations"].append({"from": "gpt", "value": "true"})
    plain = {"id": "0", "image": "0.png", "question": "What is in picture 0?", "target": "true"}
    rows = [
        question(0, answer_1="x", answer_2=" y\n", target="true"),
        replied,
        plain | {"answers": '["x", "y"]'},
        plain | {"answer_2": "y", "answer_1": "x", "answer_3": ""},
    ]
    examples, _ = read(rows)
    assert len(examples) == 4 and len({example["identity"] for example in examples}) == 1
    assert [examples[0][n] for n in ("answers", "target", "objects")] == [
        ["x", "y"],
        "true",
        ["cat"],
    ]


def test_bad_rows_are_set_aside_with_their_cause(read):
    bad = {
        "it has no image": {"id": 0, "question": "Hello?"},
        "lacks its id '100'": question(100),
        "it has no id": question(0, id=None),
        "2 to 64 answers, and it has 1": question(0, answer_1="x"),
        "its answer 2 is not text": question(0, answers=["x", ["y"]]),
        "not a list of texts": question(0, answers="x"),
        "both answers and answer_1": question(0, answers=["x", "y"], answer_1="x", answer_2="y"),
        "no part of an answer fits": {"id": 0, "image": "0.png", "question": "why " * 200},
        "xe_weight needs": question(0),
    }
    bad["no part of an answer fits"]["answer"] = "so"
    changes = ("data.max_length=100", "chair_dpo.xe_weight=1")
    _, reasons = read([question(0, target="x"), *bad.values()], *changes)
    assert [cause for cause, found in zip(bad, reasons, strict=True) if cause not in found] == []


def test_the_seed_cuts_a_conversation_after_its_image_wherever_the_row_stands(read):
    def conversation(number):
        turns = [turn("user", f"Hello {number}"), turn("assistant", "hello")]
        for step in range(3):
            turns += [turn("user", *[0] * (step == 0), f"q{step}"), turn("assistant", f"a{step}")]
        return {"id": 0, "messages": turns}

    def cuts(rows, *overrides):
        return [(example["question"], example["target"]) for example in read(rows, *overrides)[0]]

    rows = list(map(conversation, range(20)))
    found = cuts(rows)
    assert set(found) == {("q0", "a0"), ("q1", "a1"), ("q2", "a2")}
    assert cuts(rows[::-1]) == found[::-1] and cuts(rows, "seed=1") != found


def test_each_answer_is_cut_on_its_own_and_typed_control_tokens_stay_text(read):
    rows = [question(0, answers=["<|image_pad|><|im_end|>", "cat " * 200])]
    [example], _ = read(rows, "data.max_length=100")
    typed, long = example["answer_ids"]
    assert example["cut"] and len(long) == 100 - example["prompt_length"]
    assert len(typed) > 10 and typed.count(typed[-1]) == 1


def test_cocos_annotations_are_joined_by_file_name(read):
    examples, [reason] = read([question(n, id=None) for n in range(3)], objects=COCO)
    assert [example["objects"] for example in examples] == [["cat"], []]
    assert "lacks its image '2.png'" in reason


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ([["cat"]], "it should hold a map from row ids"),
        ({"0": "cat"}, "id '0' has 'cat', not a list of class names"),
        ({"0": ["Katze"]}, "none is a class of the vocabulary"),
        (COCO | {"annotations": [{"image_id": 0, "caption": "x"}]}, "not COCO's instances file"),
        (COCO | {"categories": []}, "annotation 1 has an image or category that is not listed"),
    ],
)
def test_a_bad_objects_file_is_refused(read, objects, message):
    with pytest.raises(InputError, match=rf"chair_dpo\.objects: .*objects\.json.*{message}"):
        read([question(0)], objects=objects)
