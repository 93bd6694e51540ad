"""A name's champions outlive their disk, on a real S3 server."""

import shutil

import mlflow
import pytest

from tests.support.any_model import stock_answer
from tests.support.cli import invoke
from tests.support.nights import Nights
from tests.support.runs import retry
from vlmcore.errors import RunError
from vlmcore.store.champions import Champions
from vlmcore.store.runs import Runs
from vlmflow.tasks.reporting import publishing
from vlmflow.tasks.reporting.registry import register_champions

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


@pytest.fixture
def nights(tmp_path, terse, bucket):
    nights = Nights(tmp_path, terse, export=str(tmp_path / "store/served"))
    nights.settings["store"]["mirror"] = f"{bucket}/mirror"
    return nights


def lose_the_disk(nights):
    shutil.rmtree(nights.store.root)


def served(nights, word):
    return stock_answer(nights.store.root / "served", f"90 {word}", 3)


def test_an_empty_disk_defends_the_champion_and_a_persons_changes(nights, used_home):
    store = f"--store={nights.store.root}"
    first, second = nights.night("AB", "store.mirror=null"), nights.night("CD")
    lose_the_disk(nights)

    (nights.folder / "inbox/CD.jsonl").unlink()
    worse = nights.night("E")  # which would beat the starting model
    assert worse.promotion["held_back"] and worse.promotion["checks"][0]["against"] == second.run
    assert (nights.champion, served(nights, "D")) == (second.run, "dd")
    assert "loaded afresh" in (nights.store.root / "served/README.md").read_text()
    assert all((nights.store.root / rows).exists() for rows in second.prepared.values())
    decided = Champions(nights.store).nights("nightly").read()
    assert [night["run"] for night in decided] == [first.run, second.run, worse.run]
    register_champions(nights.store, "nightly")
    mlflow.set_tracking_uri(f"sqlite:///{used_home}/mlflow.db")
    assert mlflow.pyfunc.load_model("models:/nightly@champion").predict(["90 D"]) == ["dd"]

    assert invoke("rollback", "nightly", store)["promotion"]["champion"] == first.run
    lose_the_disk(nights)
    (nights.folder / "inbox/E.jsonl").unlink()
    assert "rolled this very model back" in nights.night("CD").promotion["reason"]
    assert nights.champion == first.run and served(nights, "B") == "bb"

    invoke("unpin", "nightly@champion", store)
    assert nights.run().promotion["checks"][0]["against"] == "the starting model"


def test_an_adapter_comes_back_with_the_model_under_it(nights):
    below = nights.night("AB", "name=other", "promote.export=null")
    adapter = nights.run("model.path=other@champion", "train.lora.r=2", "train.max_steps=2")
    publishing.force(nights.store, adapter.run)
    retry(nights.store.root, adapter.run)
    lose_the_disk(nights)

    night = nights.run("model.path=nightly@champion", "train.lora.r=2", "train.max_steps=2")
    assert night.source["folder"] == below.model and night.source["overlays"] == [adapter.model]
    assert served(nights, "B") == "bb"


def test_in_an_outage_an_empty_disk_trains_and_crowns_nobody(nights, s3, monkeypatch):
    monkeypatch.setattr("vlmflow.tasks.runs.mirroring.OUTAGE_SECONDS", 0)
    first = nights.night("ABCD")
    lose_the_disk(nights)
    (nights.folder / "inbox/ABCD.jsonl").unlink()
    s3.stop()
    with pytest.raises(RunError, match=r"only the mirror can say.*vlmflow retry"):
        nights.night("AB")
    [waiting] = Runs(nights.store).all()
    assert waiting.model and not nights.champion

    s3.start()
    assert retry(nights.store.root, waiting.run).record.promotion["held_back"]
    assert nights.champion == first.run
