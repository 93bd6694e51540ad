import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.runs import write_rows
from tests.support.shared import shared
from vlmcore.errors import InputError
from vlmcore.recipes.chair_dpo.captions import score_captions
from vlmcore.recipes.chair_dpo.chair import Verdict
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary
from vlmflow.cli.main import app

BUILT_IN = Vocabulary.read(None)
CAPTIONS = [
    {"caption": "A man, a dog and another dog.", "objects": ["person", "car", "car"]},
    {"caption": "A cat.", "objects": ["cat"]},
    {"caption": "Nothing at all.", "objects": []},
]
FIGURES = {"chair_s": 1 / 3, "chair_i": 2 / 4, "recall": 2 / 3}
FIGURES |= {"chair_i_mean": 2 / 9, "recall_mean": 1.5 / 3, "answer_words": 4}


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("Two MEN, a woman's dogs and children", ["person", "person", "dog", "person"]),
        ("knives, mice, buses, TVs, skis", ["knife", "mouse", "bus", "tv", "skis"]),
        ("wine glasses, hot-dogs, teddy bears", ["wine glass", "hot dog", "teddy bear"]),
        ("It is hot. Dogs pant.", ["dog"]),
        ("a baby elephant, adult geese, a baby animal", ["elephant", "bird"]),
        ("a baby; dogs", ["person", "dog"]),
        ("a passenger jet, passenger trains, a passenger", ["airplane", "train", "person"]),
        ("train tracks near home plate", []),
        ("a bow tie", ["tie"]),
        ("a seat", ["chair"]),
        ("the seat of a toilet, by a chair", ["toilet", "chair"]),
        ("seated, trained, tied, skiing and sunk", []),
        ("a catalogue of carpets", []),
    ],
)
def test_mentions(text, classes):
    assert [mention.name for mention in BUILT_IN.mentions(text)] == classes


def test_a_mention_knows_its_place():
    text = "İİ: two Hot Dogs!"
    assert [text[start:end] for start, end, _ in BUILT_IN.mentions(text)] == ["Hot Dogs"]


def test_an_accent_matches_however_it_is_composed():
    composed, apart = "canap\u00e9", "canape\u0301"
    for name, text in ((composed, apart), (apart, composed)):
        assert Vocabulary.parse(f"couch, {name}".encode(), "v").mentions(text)[0].name == "couch"


def test_the_score_weighs_both_shares_and_equal_fractions_tie():
    assert Verdict.of(["cat", "dog", "dog", "cat"], ["cat", "bed"]).score(2, 0.5) == 0.75
    assert Verdict(10, 3, 10, 1).score(1, 1) == Verdict(10, 4, 10, 2).score(1, 1)


def test_the_published_vocabulary_gives_nearly_the_published_figures():
    vocabulary = Vocabulary.read(str(shared("data/chair/synonyms.txt")))
    found = score_captions(shared("data/chair/scored_captions.jsonl"), vocabulary)
    assert found["chair_s"] == pytest.approx(0.446, abs=0.01)
    assert found["chair_i"] == pytest.approx(0.1270, abs=0.003)
    assert found["recall"] == pytest.approx(0.7919, abs=0.01)
    assert set(BUILT_IN.classes.values()) == set(vocabulary.classes.values())


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfcat,  Kitten ,\r\n\r\n# mine\r\nhot dog\r\n",
        '"cat";"kitten"\n"hot  dog";\n'.encode("utf-16"),
    ],
)
def test_a_vocabulary_is_read_however_it_was_saved(content):
    assert Vocabulary.parse(content, "v").classes == {
        ("cat",): "cat", ("kitten",): "cat", ("hot", "dog"): "hot dog"
    }  # fmt: skip


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat, pet\ndog, pets", "v line 2: 'pets' already stands for 'cat'"),
        (b"<!DOCTYPE html>", "v line 1: .* is not a name"),
        (b"\n", "has no classes"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_vocabulary_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        Vocabulary.parse(content, "v")


def test_the_command_scores_json_lines_and_tables_alike(tmp_path):
    (tmp_path / "c.csv").write_text(
        'Caption;Objects\nA man, a dog and another dog.;"person, car, hat"\n'
        'A cat.;"[""cat""]"\nNothing at all.;\n'
    )
    for path in (write_rows(tmp_path / "c.jsonl", CAPTIONS), tmp_path / "c.csv"):
        found = json.loads(CliRunner().invoke(app, ["chair", str(path), "--json"]).stdout)
        assert {name: found[name] for name in FIGURES} == pytest.approx(FIGURES)
    assert (found["vocabulary"], found["unknown_objects"]) == ("built-in", ["hat"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"caption": "A cat."}, "row 1: it has no objects"),
        ({"caption": "A cat.", "objects": [17]}, "row 1: its objects are not a list of class"),
        ({"caption": "A cat.", "objects": ["Katze"]}, "'Katze', and none is a class"),
    ],
)
def test_a_bad_caption_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"c\.jsonl .*{message}"):
        score_captions(write_rows(tmp_path / "c.jsonl", [row]), BUILT_IN)


def test_the_command_does_not_import_torch(tmp_path):
    code = "import sys; from vlmflow.cli.main import app; app(standalone_mode=False); "
    code += "assert 'torch' not in sys.modules"
    captions = write_rows(tmp_path / "c.jsonl", CAPTIONS)
    assert b"0.3333" in subprocess.check_output([sys.executable, "-c", code, "chair", captions])
