import gzip
import json

import pytest

from vlmcore.errors import InputError
from vlmcore.recipes.chair_dpo.captions import score_captions
from vlmcore.recipes.chair_dpo.objects import read_objects
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary
from vlmcore.store.root import Store

OBJECTS = json.dumps({"12": ["canapé"]}, ensure_ascii=False, indent=1)


@pytest.mark.parametrize(
    "text",
    [
        'cat,"kitten, kitty"\ndog,\n',
        "My objects,,\n\nClass,Synonym 1,Synonym 2\ncat,kitten,kitty\ndog,,\n",
        "sep=;\ncat;kitten;kitty\n;;\ndog;;\n",
        "```\ncat | kitten | kitty\n\ufeffdog\n```\n",
    ],
)
def test_a_vocabulary_from_a_spreadsheet_or_a_chat(text):
    expected = Vocabulary.parse(b"cat, kitten, kitty\ndog", "v")
    assert Vocabulary.parse(text.encode(), "v") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.json", OBJECTS.encode("utf-16")), ("a.json.gz", gzip.compress(OBJECTS.encode()))],
    ids=["utf-16", "gzip"],
)
def test_an_objects_file_is_joined_however_the_id_is_spelled(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    found = read_objects(tmp_path / name, Store(tmp_path / "store"))
    assert [found.of(row_id, []) for row_id in (12, " 12", 12.0, "12.0")] == [["canapé"]] * 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (OBJECTS.encode("cp1252"), "line 3 is not UTF-8"),
        (b'{"12": [],\n}', "a comma before the } at line 2"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=["encoding", "comma", "depth"],
)
def test_a_bad_objects_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=rf"chair_dpo\.objects: .*a\.json: .*{cause}"):
        read_objects(tmp_path / "a.json", Store(tmp_path / "store"))


def test_captions_in_another_encoding_are_not_scored(tmp_path):
    (tmp_path / "a.csv").write_text("caption,objects\nA cat.,cat\nA canapé.,couch\n", "cp1252")
    with pytest.raises(InputError, match=r"a\.csv row 2: its text is not UTF-8 after 'A canap'"):
        score_captions(tmp_path / "a.csv", Vocabulary.read(None))
