"""Which held-out rows were trained on, and which go together."""

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from PIL import ImageDraw, ImageFont

from tests.support.runs import kto_settings, prepared, write_rows
from tests.support.vision import picture, sft_settings, turn
from vlmcore.data.examples import Examples
from vlmcore.data.likeness import SIDE, lookalikes
from vlmcore.data.overlap import Overlap


@pytest.fixture
def compare(tmp_path, vlm):
    def compare(train, held_out, settings=None):
        settings = settings or sft_settings(tmp_path, vlm("own:qwen3_vl"), train)
        settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", held_out))
        rows = prepared(settings).rows()
        return Overlap.of(rows["eval"], [rows["train"]])

    return compare


def asks(question, answer="a", **more):
    return {"question": question, "answer": answer, **more}


def chat(*texts, system=None):
    turns = [turn(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    return {"messages": [turn("system", system)] * bool(system) + turns}


def form(total):
    sheet, font = PIL.Image.new("RGB", (300, 380), "white"), ImageFont.load_default(11)
    draw = ImageDraw.Draw(sheet)
    for n, line in enumerate(["INVOICE", "Name: ACME", "Date: 2024-01-02", f"Total: {total}"]):
        draw.text((20, 20 + 33 * n), line, "black", font)
        draw.line((10, 14 + 33 * n, 290, 14 + 33 * n), "black")
    return sheet


def test_a_row_is_trained_on_by_its_prompt_whatever_its_answer(compare):
    train = [asks("Who won?"), asks("Why?", image="0.png"), chat("One", "1", "More", "2")]
    same = [asks("who  won", "b."), asks("Why?", "c", image="0.png"), asks("One")]
    others = [asks("Why?"), asks("Why?", image="1.png"), chat("Two", "2", "More", "2")]
    found = compare(train, [*same, *others, asks("How?", image="0.png")])
    assert found.is_trained.tolist() == [True] * 3 + [False] * 4
    assert found.shares_image.tolist() == [False] * 6 + [True]


def test_a_system_turn_counts_where_it_holds_the_content(compare):
    instructed = [chat(text, "a", system="Be brief.") for text in ("One", "Two")]
    assert compare(instructed, [asks("One"), asks("Six")]).is_trained.tolist() == [True, False]
    train, held_out = ([chat("Sum up.", "a", system=x) for x in texts] for texts in ("AB", "BCD"))
    found = compare(train, held_out)
    assert found.is_trained.tolist() == [True, False, False] and len(set(found.groups)) == 3


def test_the_completion_counts_where_it_is_judged_or_all_rows_have_one_prompt(
    compare, tmp_path, bert
):
    poems = [asks("Write a poem.", text) for text in ("one", "two", "Two.", "six", "six")]
    found = compare(poems[:2], poems[2:])
    assert found.is_trained.tolist() == [True, False, False] and len(set(found.groups)) == 2
    rows = [{"prompt": p, "completion": c, "label": True} for p, c in ("ax", "by", "ay", "ax")]
    found = compare(None, rows[2:], kto_settings(tmp_path, bert, rows[:2]))
    assert found.is_trained.tolist() == [False, True]


@pytest.mark.parametrize(
    ("suffix", "scale", "way"),
    [("bmp", 1, 3), ("jpg", 1, 3), ("jpg", 0.6, 3), ("webp", 1.5, 1), ("png", 0.9, 0)],
)
def test_a_picture_is_found_again_in_another_file(compare, tmp_path, suffix, scale, way):
    originals = [picture(64, 64, 10), picture(96, 64, 11), *(form(100 + 7 * n) for n in range(20))]
    for n, own in enumerate(originals):
        own.save(tmp_path / f"a{n}.png")
        size = round(own.width * scale), round(own.height * scale)
        own.resize(size, way).save(tmp_path / f"b{n}.{suffix}")
    train, held_out = (
        [asks("Total?", image=name.format(n)) for n in range(len(originals))]
        for name in ("a{}.png", f"b{{}}.{suffix}")
    )
    assert np.flatnonzero(~compare(train, held_out).is_trained).tolist() == []


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pictures_that_differ_in_a_figure_or_a_shade_stay_apart(compare, tmp_path, suffix):
    shades = (PIL.Image.new("RGB", (64, 64), (200, 40, blue)) for blue in (40, 50))
    pictures = [*map(form, ("160.00", "180.00", "105", "106", "123.45", "128.45")), *shades]
    for n, own in enumerate(pictures):
        own.save(tmp_path / f"a{n}.{suffix}")
    rows = [asks("Total?", image=f"a{n}.{suffix}") for n in range(len(pictures))]
    found = compare(rows[::2], rows[1::2])
    assert not found.is_trained.any() and not found.shares_image.any()
    assert len(set(compare([asks("?")], rows).groups)) == len(rows)


def test_rows_that_share_a_picture_or_are_the_same_are_one_group(compare, tmp_path):
    picture(200, 128, 1).save(tmp_path / "again.jpg")
    rows = [
        asks("a", image="0.png"),
        {"messages": [turn("user", 1, 0, "b"), turn("assistant", "a")]},
    ]
    rows += [asks("c", image="again.jpg"), asks("a", image="2.png")]
    rows += [asks("d", answer) for answer in "xy"] + [asks("e")]
    groups = compare([asks("z")], rows).groups.tolist()
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 4, 4, 6]


def test_an_example_picture_that_every_row_has_joins_none(compare, tmp_path):
    for n in range(3, 6):
        picture(64, 64, n).save(tmp_path / f"{n}.png")
    rows = [
        {"messages": [turn("user", 0, n, "Alike?"), turn("assistant", "a")]} for n in range(1, 6)
    ]
    found = compare(rows[:2], rows[2:])
    assert len(set(found.groups)) == 3 and not (found.is_trained | found.shares_image).any()


def test_rows_of_an_earlier_release_are_compared_by_key():
    train, held_out = (Examples.of(pa.table({"key": list(keys)})) for keys in ("ab", "bcd"))
    found = Overlap.of(held_out, [train])
    assert found.is_trained.tolist() == [True, False, False] and len(set(found.groups)) == 3


def test_a_look_is_found_among_more_than_are_compared_at_once():
    random = np.random.default_rng(0)
    others = random.integers(100, 156, (10_000, SIDE * SIDE), dtype=np.uint8)
    wanted = random.permutation(len(others))[:300]
    looks = others[wanted] + random.integers(0, 3, (300, SIDE * SIDE), dtype=np.uint8)
    assert set(lookalikes(looks, others)) >= set(enumerate(wanted.tolist()))
