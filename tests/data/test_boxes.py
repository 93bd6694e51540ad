"""Boxes reach the model in its family's own convention."""

import json

import pytest

from tests.data.test_layouts import assistant, chat, user
from tests.support.reading import read_rows
from tests.support.runs import carry_out, prepared, write_rows
from tests.support.vision import picture
from vlmcore.data.images import load
from vlmcore.errors import InputError

PHOTO = {"images": ["1920x1080.png"]}
BOX = [384, 216, 1536, 864]
SMALL = {"model": {"max_pixels": 200704}}  # Qwen2.5-VL then sees 588 x 336


def located(answer, question="<image>Locate the disc", **more):
    return chat(user(question), assistant(answer), **PHOTO | more)


def answers(found):
    return [row.partition("⟦")[2].removesuffix("⟧") for row in found.shown]


def keys(found):
    return [example["key"] for example in found.examples]


def test_tags_are_filled_between_qwens_tokens_or_as_json(read):
    objects = {"ref": ["the disc"], "bbox": [BOX]}
    two = {"bbox": [[960, 540], [28, 28, 56, 112]], "image_id": [0, 1]}
    found = read(
        [
            located("<bbox>", "<image>Locate <ref-object>", objects=objects),
            located('{"bbox_2d": <bbox>, "label": "<ref-object>"}', objects=objects),
            located("<bbox>", objects={"bbox": [[0.2, 0.2, 0.8, 0.8]], "bbox_type": "norm1"}),
            located("<bbox><bbox>", "Q", objects=two, images=["1920x1080.png", "a.png"]),
        ],
        more=SMALL,
    )
    assert answers(found) == [
        "<|box_start|>(200,200),(800,800)<|box_end|>",
        '{"bbox_2d": [200, 200, 800, 800], "label": "the disc"}',
        "<|box_start|>(200,200),(800,800)<|box_end|>",
        "<|box_start|>(500,500)<|box_end|><|box_start|>(250,250),(500,1000)<|box_end|>",
    ]
    assert "Locate <|object_ref_start|>the disc<|object_ref_end|>" in found.shown[0]
    start = found.recipe.processing.tokenizer.convert_tokens_to_ids("<|box_start|>")
    assert start in found.examples[0]["input_ids"] and not found.notes


def test_qwen_2_5_gets_the_pixels_that_its_processor_makes(tmp_path, vlm):
    picture(20, 10).save(tmp_path / "tiny.png")
    rows = [
        located("<bbox>", objects={"bbox": [[0, 0, *size]]}, images=[name])
        for name, size in (("1920x1080.png", (1920, 1080)), ("tiny.png", (20, 10)))
    ]
    found = read_rows(tmp_path, vlm("own:qwen2_5_vl"), rows, more=SMALL)
    for example in found.examples:
        pixels = found.recipe.processing.pixels([load(example["images"][0])])
        _, height, width = (14 * pixels["image_grid_thw"][0]).tolist()
        assert example["answer"] == f"[0, 0, {width}, {height}]"
    assert answers(found) == ["[0, 0, 588, 336]", "[0, 0, 112, 56]"]


def test_written_boxes_are_converted_from_the_units_that_are_shown_or_set(tmp_path, vlm):
    rows = [located(f'{{"bbox_2d": {BOX}}}'), located('{"point_2d": [960, 540]} of 2, 3')]

    def read(**data):
        return read_rows(tmp_path, vlm("own:qwen2_5_vl"), rows, more=SMALL, **data)

    found, told = read(), read(boxes="pixels")
    assert answers(found) == [
        '{"bbox_2d": [118, 67, 470, 269]}',
        '{"point_2d": [294, 168]} of 2, 3',
    ]
    assert keys(found) == keys(told) and not told.notes
    assert f"from pixels, since '{BOX}' in rows.jsonl row 1 passes 1,000" in found.notes
    assert all(own.reused for own in read().recipe.prepared.values())
    assert answers(read(boxes="as_written"))[0] == '{"bbox_2d": [384, 216, 1536, 864]}'
    assert answers(read(boxes="thousandths")) == ['{"point_2d": [564, 181]} of 2, 3']


def test_each_spelling_of_a_box_is_converted(read):
    spellings = [
        "[{}, {}, {}, {}]",
        "It is at ({}, {}, {}, {}).",
        "({},{}),({},{})",
        "[[{}, {}], [{}, {}]]",
        "[{} {} {} {}]",
        "From ({}, {}) to ({}, {})",
        "Top left: ({}, {}), bottom-right corner: ({}, {})",
        "<box>{} {} {} {}</box>",
        "{}, {}, {}, {}",
        '{{"box": {{"x1": {}, "y1": {}, "x2": {}, "y2": {}}}, "rgba": [9, 9, 9, 255]}}',
        '{{"xmin": {}, "ymin": {}, "xmax": {}, "ymax": {}}}',
        '{{"disc": [[{0}, {1}, {2}, {3}], [{0}, {1}, {2}, {3}]]}}',
    ]
    rows = [located(spelling.format(*BOX)) for spelling in spellings]
    rows += [
        located(str(BOX), ask) for ask in ("Where is the chart?", "Find the table", "Its bbox?")
    ]
    rows += [{"question": "Locate the disc", "answer": BOX, **PHOTO}]
    wanted = [spelling.format(200, 200, 800, 800) for spelling in spellings]
    assert answers(read(rows, more=SMALL)) == [*wanted, *["[200, 200, 800, 800]"] * 4]


def test_thousandths_and_fractions_are_told_by_the_file(tmp_path, vlm, read):
    rows = [located(box, images=["b.png"]) for box in ("[0, 0, 125, 100]", "[500, 0, 750, 500]")]
    found = read_rows(tmp_path, vlm("own:qwen2_5_vl"), rows)
    assert answers(found) == ["[0, 0, 28, 11]", "[112, 0, 168, 56]"]
    rows.append(located("[0, 0, 500, 500]", images=["a.png", "b.png"]))
    assert keys(read(rows)) == keys(read(rows, boxes="as_written"))
    rows = [located(box, images=["b.png"]) for box in ("[0.1, 0.25, .5, 1.0]", "[0, 0, 1, 1]")]
    assert answers(read(rows)) == ["[100, 250, 500, 1000]", "[0, 0, 1000, 1000]"]


def test_many_boxes_that_stop_at_a_limit_show_it(read):
    def rows(image, right, bottom, count=16):
        return [located(str([n, 0, right, bottom]), images=[image]) for n in range(count)]

    assert answers(read(rows("b.png", 224, 112)))[0] == "[0, 0, 1000, 1000]"
    assert "from thousandths" in read(rows("1920x1080.png", 950, 990), more=SMALL).notes
    for unclear in (rows("b.png", 224, 112, count=3), rows("b.png", 224, 50)):
        with pytest.raises(InputError, match="does not show what they count in"):
            read(unclear)


@pytest.mark.parametrize(
    ("boxes", "words"),
    [
        ({"1920x1080.png": [[100, 100, 400, 400]]}, r"400\]' in rows.jsonl row 1, and does not"),
        (
            {"1920x1080.png": [BOX], "a.png": [[0, 0, 900, 900]]},
            "pixels.*row 1.*thousandths.*row 2",
        ),
        ({"1920x1080.png": [BOX, [0.1, 0.1, 0.5, 0.5]]}, "do not all count in the same units"),
        ({"a.png": [[0, 0, 90, 90]] * 9 + [[0, 0, 130, 90]]}, r"130, 90\]' in rows.jsonl row 10"),
        ({"a.png": [[0, 0, 900, 900], [0, 0, 1500, 900]]}, "does not show"),
    ],
    ids=["no sign", "both", "fractions too", "one careless box", "of a larger image"],
)
def test_boxes_that_leave_their_units_open_stop_the_run(read, boxes, words):
    rows = [located(str(box), images=[name]) for name, own in boxes.items() for box in own]
    with pytest.raises(InputError, match=rf"{words}.*data\.boxes to pixels"):
        read(rows, more=SMALL)
    assert len(read(rows, more=SMALL, boxes="as_written").examples) == len(rows)


def test_boxes_that_may_be_in_the_resized_image_already_stop_the_run(tmp_path, vlm):
    more = {"model": {"max_pixels": 1_000_000}}  # 1316 x 728
    with pytest.raises(InputError, match="does not show"):
        read_rows(tmp_path, vlm("own:qwen2_5_vl"), [located("[0, 0, 1300, 700]")], more=more)


def test_held_out_rows_and_a_limit_share_the_decision(tmp_path, read):
    unclear, clear = located("[192, 108, 960, 540]"), located(str(BOX))
    held_out = str(write_rows(tmp_path / "held.jsonl", [unclear]))
    found = read([unclear, clear], more=SMALL, eval=held_out, limit=1)
    splits = [list(own.examples.column("answer")) for own in found.recipe.prepared.values()]
    assert splits == [["[100, 100, 500, 500]"]] * 2
    write_rows(tmp_path / "held.jsonl", [located("[0, 0, 900, 900]", images=["a.png"])])
    picture(112, 112).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"rows\.jsonl row 2.*held\.jsonl row 1"):
        read([unclear, clear], more=SMALL, eval=held_out)


def test_numbers_that_are_no_boxes_stay_as_they_are(read):
    lists = {
        "List the values of the box plot": "[120, 80, 1500, 950]",
        "Find the sales in each quarter": "[10, 20, 30, 40]",
        "Find the coordinates of A and B": "(1, 2), (3, 4)",
        "Which years are shown?": "\\boxed{[2019, 2020, 2021, 2022]}",
    }
    rows = [located(answer, question) for question, answer in lists.items()]
    rows.append(chat(user("Give a bounding box"), assistant(str(BOX))))
    wanted = [*lists.values(), str(BOX)]
    assert answers(read(rows, more=SMALL)) == wanted
    assert answers(read([*rows, located(str(BOX))], more=SMALL)) == [
        *wanted,
        "[200, 200, 800, 800]",
    ]
    assert answers(read(rows[-1:], boxes="pixels")) == [str(BOX)]


def test_a_file_of_lists_that_only_look_like_boxes_stops_the_run(read):
    rows = [located(str([40, n, 90, 60]), "the disc", images=["a.png"]) for n in range(8)]
    with pytest.raises(InputError, match=r"8 rows .* look like a box.*rows\.jsonl row 1"):
        read(rows)
    assert answers(read(rows, boxes="pixels"))[0] == "[357, 0, 804, 536]"


def test_nothing_is_asked_where_the_units_do_not_matter(tmp_path, vlm, read):
    picture(8, 8).resize((1000, 1000)).save(tmp_path / "square.png")
    box = "[10, 10, 50, 50]"
    assert answers(read([located(box, images=["square.png"])], more=SMALL)) == [box]
    found = read_rows(tmp_path, vlm("llava"), [located(box, images=["a.png"])])
    assert [example["answer"] for example in found.examples] == [box]


def test_both_answers_of_a_pair_are_converted(read):
    pair = {"prompt": "Locate it", "chosen": "[0, 0, 960, 540]", "rejected": str(BOX), **PHOTO}
    [example] = read([pair], "dpo", more=SMALL).examples
    assert example["answers"] == ["[0, 0, 500, 500]", "[200, 200, 800, 800]"]


def test_a_reward_that_reads_the_files_boxes_stops_the_run(tmp_path, read):
    (tmp_path / "own.py").write_text("def score(answer, row):\n    return 1.0\n")
    rows, own = [located(str(BOX))], {"grpo": {"reward": f"{tmp_path}/own.py:score"}}
    with pytest.raises(InputError, match=r"count in pixels.*your own reward"):
        read(rows, "grpo", more=SMALL | own)
    [example] = read(rows, "grpo", more=SMALL | {"grpo": {"reward": "iou"}}).examples
    assert example["answer"] == "[200, 200, 800, 800]"


def test_several_right_boxes_reject_their_row(read):
    row = {"question": "Locate it", "answers": [str(BOX), "[0, 0, 960, 540]"], **PHOTO}
    assert "several right answers with boxes" in read([row], more=SMALL).reasons[0]


def test_evaluate_converts_its_reference_and_predict_needs_none(tmp_path, vlm):
    picture(224, 112).save(tmp_path / "b.png")

    def reference(box, recipe, **own):
        rows = write_rows(tmp_path / "rows.jsonl", [located(box, images=["b.png"])])
        settings = {"recipe": recipe, recipe: own, "data": {"eval": str(rows)}}
        settings |= {"model": {"path": str(vlm("own:qwen3_vl"))}}
        found = prepared(settings | {"store": {"path": str(tmp_path / "store")}})
        return found.prepared["eval"].examples[0]["answer"]

    assert reference("[0, 0, 0.5, 0.25]", "evaluate", metric="iou") == "[0, 0, 500, 250]"
    with pytest.raises(InputError, match="does not show"):
        reference("[0, 0, 9, 9]", "evaluate", metric="iou")
    assert reference("[0, 0, 9, 9]", "predict", out=str(tmp_path / "out.csv")) == "[0, 0, 9, 9]"


def test_predicted_boxes_are_not_scored_against_references_in_other_units(tmp_path, vlm):
    picture(224, 112).save(tmp_path / "b.png")
    rows = write_rows(tmp_path / "rows.jsonl", [located("[0, 0, 112, 28]", images=["b.png"])])
    out, store = tmp_path / "out.jsonl", {"store": {"path": str(tmp_path / "store")}}
    settings = {"recipe": "predict", "predict": {"out": str(out)}, "data": {"eval": str(rows)}}
    settings |= {"model": {"path": str(vlm("own:qwen3_vl"))}} | store
    [job] = prepared(settings).step("predict").tables().values()
    right = {"answer": "[0, 0, 500, 250]", "cut": False}
    job.table.write({job.examples[0]["key"]: right}, job.computation.schema)
    carry_out(settings)
    assert json.loads(out.read_text())["prediction_units"] == "model"

    def score(*changes):
        own = {"recipe": "evaluate", "evaluate": {"metric": "iou"}, "data": {"eval": str(out)}}
        return carry_out(own | store, *changes).record.step("evaluate").metrics["iou"]

    with pytest.raises(InputError, match="count in its model's units"):
        score()
    assert score(f"model.path={vlm('own:qwen3_vl')}", "data.boxes=pixels") == 1
    assert score("data.boxes=as_written") == 0


def test_a_box_in_a_tool_call_is_rescaled_too(read):
    call = {"name": "zoom", "arguments": {"bbox_2d": BOX}}
    found = read(
        [chat(user("Q"), assistant(None, tool_calls=[call]), **PHOTO)], more=SMALL, boxes="pixels"
    )
    assert answers(found) == ['<call>zoom{"bbox_2d": [200, 200, 800, 800]}</call>']


def test_a_box_that_cannot_be_placed_rejects_its_row(read):
    bad = {
        "lies outside its image of 1920 x 1080": {"bbox": [[0, 0, 2500, 10]]},
        "Give [x1, y1, x2, y2], not a width": {"bbox": [[100, 100, 20, 20]]},
        "1 <bbox> tags and 2 of objects.bbox": {"bbox": [BOX, BOX]},
        "is not [x1, y1, x2, y2] or [x, y]": {"bbox": [[1, 2, 3]]},
        "is in image 1": {"bbox": [BOX], "image_id": [1]},
    }
    reasons = read([located("<bbox>", objects=x) for x in bad.values()], more=SMALL).reasons
    assert [words for words, reason in zip(bad, reasons, strict=True) if words not in reason] == []


def test_a_family_without_a_convention_rejects_the_row(tmp_path, vlm):
    rows = [located("<bbox>", objects={"bbox": [[22, 22, 90, 90]]}, images=["a.png"])]
    assert "has no convention" in read_rows(tmp_path, vlm("llava"), rows).reasons[0]


def test_special_tokens_are_spelled_out_and_counted_unless_they_are_kept(read):
    rows = [chat(user("Q"), assistant("<|box_start|>(22,22),(90,90)<|box_end|><|im_end|>"))] * 2
    spelled, kept = read(rows), read(rows, keep_tokens=["<|box_start|>", "<|box_end|>"])
    start = kept.recipe.processing.tokenizer.convert_tokens_to_ids("<|box_start|>")
    assert start in kept.examples[0]["input_ids"] and start not in spelled.examples[0]["input_ids"]
    assert [note["rows"] for note in spelled.report["notes"]] == [2, 2, 2]
    assert "data.keep_tokens: ['<|box_start|>']" in spelled.notes and "box" not in kept.notes
    for token, why in (("<|im_end|>", "own format"), ("<|image_pad|>", "own"), ("<b>", "has no")):
        with pytest.raises(InputError, match=rf"data\.keep_tokens: .*{why}"):
            read(rows, keep_tokens=token)
