"""Data sets from a hub. `datasets` reads the hub's address at import, so a child does the work."""

import json
import os
import subprocess
import sys

import datasets
import pytest

from tests.support.hub_sets import hub_with
from tests.support.vision import picture
from vlmcore.config.benchmarks import benchmark_at
from vlmcore.data.hub_sets import hub_files
from vlmcore.errors import InputError

READ = """
import sys, pyarrow
from vlmcore.config.data import Data
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
for source in sys.argv[1:]:
    try:
        [file] = find_files(Data(train=source))["train"]
        print(pyarrow.ipc.open_stream(file.path).read_all()["prompt"][0])
    except InputError as error:
        print(repr(str(error)))
"""


@pytest.mark.slow
def test_only_the_named_split_of_the_named_revision_is_fetched_and_kept(tmp_path):
    def read(*sources, **environment):
        own = {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        own |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", **environment}
        line = [sys.executable, "-c", READ, *sources]
        return subprocess.check_output(line, env=os.environ | own, text=True).splitlines()

    def files(revision):
        names = ("train", "test", "validation")
        return {f"{x}.jsonl": json.dumps({"prompt": f"{revision} {x}"}) for x in names}

    sources = "owner/rows", "owner/rows@v1:test", "owner/rows@v2"
    with hub_with({"main": files("main"), "v1": files("v1")}) as hub:
        *found, absent = read(*sources)
    assert found == ["main train", "v1 test"] and "'v2'" in absent
    assert set(hub.fetched) == {"main/train.jsonl", "v1/test.jsonl"}
    *found, absent = read(*sources, HF_HUB_OFFLINE="1")
    assert found == ["main train", "v1 test"] and "from the hub failed" in absent


def test_a_benchmark_is_known_at_any_revision():
    assert benchmark_at("openai/gsm8k@e53f048:main:test").name == "gsm8k"


def test_a_split_of_one_class_keeps_its_label_and_an_absent_one_is_named(tmp_path, monkeypatch):
    for name in ("train/cat", "train/dog", "test/dog"):
        (folder := tmp_path / "owner/pets" / name).mkdir(parents=True)
        picture(8, 8).save(folder / "0.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    [path] = hub_files("owner/pets:test", "eval", max)
    rows = datasets.Dataset.from_file(str(path))
    assert rows.features["label"].int2str(rows["label"][0]) == "dog"
    with pytest.raises(InputError, match="has the splits train, test, not other"):
        hub_files("owner/pets:other", "eval", max)
