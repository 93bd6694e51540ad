"""What production loads: the export's folder and MLflow's registry, under kills and outages."""

import shutil
from contextlib import suppress
from itertools import count
from threading import Event, Thread

import mlflow
import pytest
from transformers import AutoModelForCausalLM

from tests.store.test_histories import killed_at
from tests.support.any_model import stock_answer
from tests.support.cli import invoke, wait_for
from tests.support.nights import Nights
from tests.support.runs import retry
from tests.support.servers import free_ports
from vlmcore.errors import InputError
from vlmcore.models.loading import layout
from vlmcore.models.source import export_notes
from vlmcore.store.moving import entry_of
from vlmcore.store.swapping import SwappedFolder
from vlmflow.tasks.reporting import publishing
from vlmflow.tasks.runs.notes import abandoned_notes


@pytest.fixture
def nights(tmp_path, terse):
    return Nights(tmp_path, terse, export=str(tmp_path / "served"))


def entry_served(nights):
    AutoModelForCausalLM.from_pretrained(nights.folder / "served")
    return export_notes(nights.folder / "served")["trained_as"][-1]


def test_a_kill_at_any_write_of_the_gate_leaves_one_whole_champion(nights):
    first = nights.night("AB")
    second = nights.night("CD", "promote.when=never")
    entries = {own.run: entry_of(own.model) for own in (first, second)}
    seen = set()
    for write in count(1):
        killed_at(write, lambda: publishing.force(nights.store, second.run))
        seen.add((nights.champion, entry_served(nights)))
        publishing.catch_up(nights.store, "nightly")  # as `serve` does for the note that is left
        assert entry_served(nights) == entries[nights.champion]
        if (second.run, entries[second.run]) in seen:
            break
        if nights.champion == second.run:
            publishing.roll_back(nights.store, "nightly")
        for version in nights.folder.glob(f".served.versions/{second.run}-*"):
            shutil.rmtree(version)  # so that each try has the same writes
    assert (second.run, entries[first.run]) in seen  # between the history and the swap
    assert (first.run, entries[second.run]) not in seen
    assert not [*nights.folder.glob(".served.versions/.tmp-*")]
    assert any(note.read().get("champion") == "nightly" for note in abandoned_notes())


def test_a_run_that_dies_just_after_its_promotion_is_not_promoted_twice(nights, monkeypatch):
    with monkeypatch.context() as changed, suppress(KeyboardInterrupt):
        changed.setattr(SwappedFolder, "show", lambda *_: exec("raise KeyboardInterrupt"))
        nights.night("AB")
    assert not (nights.folder / "served").exists()
    record = retry(nights.store.root, nights.champion).record
    assert record.promotion["promoted"] and len(nights.title.history) == 1
    assert entry_served(nights) == entry_of(record.model)


def test_a_reader_always_finds_a_whole_version(tmp_path):
    folder, done, read = SwappedFolder(tmp_path / "served", "a@champion"), Event(), []
    folder.path.mkdir()
    folder.claim()

    def show(name):
        folder.version(name).mkdir()
        (folder.version(name) / "file").write_text(name)
        folder.show(name)

    def reader():
        while not done.is_set():
            read.append((folder.path / "file").is_file())

    show("0")
    (thread := Thread(target=reader)).start()
    for number in range(1, 100):
        show(str(number))
        wanted = len(read) + 2  # one read may span a swap, but not two
        wait_for(lambda wanted=wanted: len(read) >= wanted, every=0.001)
    done.set()
    thread.join()
    assert read and all(read) and len([*tmp_path.glob(".served.versions/[0-9]*")]) == 2
    with pytest.raises(InputError, match="holds a@champion"):
        SwappedFolder(folder.path, "b@champion").claim()


def test_two_champions_share_no_shards_name(nights, monkeypatch):
    monkeypatch.setattr(layout, "FILE_BYTES", 100_000)
    names = []
    for words in ("AB", "CD"):
        nights.night(words)
        names.append({path.name for path in nights.folder.glob("served/*.safetensors")})
    assert len(names[0]) > 1 and not names[0] & names[1]
    assert stock_answer(nights.folder / "served", "90 D", 3) == "dd"


@pytest.mark.slow
def test_the_registry_follows_the_champion_after_an_outage_too(nights, used_home, monkeypatch):
    from vlmflow.tasks.reporting.registry import register_champions

    first, second = nights.night("AB"), nights.night("CD")
    store = f"--store={nights.store.root}"
    with monkeypatch.context() as changed:
        changed.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
        changed.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert invoke("rollback", "nightly", store)["promotion"]["champion"] == first.run
        assert any(abandoned_notes())
    register_champions(nights.store, "nightly")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{used_home}/mlflow.db")
    client = mlflow.MlflowClient()

    def versions():
        found = client.search_model_versions("name = 'nightly'")
        return {int(own.version): own.tags["vlmflow.run"] for own in found}

    def answer():
        return mlflow.pyfunc.load_model("models:/nightly@champion").predict(["90 B", "90 D"])

    assert versions() == {1: first.run, 2: second.run} and answer()[0] == "bb" != answer()[1]
    assert answer()[1] != "dd"
    invoke("promote", second.run, "--force", store)
    assert len(versions()) == 2 and answer() == ["bb", "dd"]
    folder = mlflow.artifacts.download_artifacts(
        "models:/nightly@champion", dst_path=used_home / "x"
    )
    assert stock_answer(type(used_home)(folder), "90 D", 3) == "dd"
    invoke("store", "rm", first.run, store)
    shutil.rmtree(first.model, ignore_errors=True)
    register_champions(nights.store, "nightly")
    assert versions() == {2: second.run}
    assert len([*used_home.glob("mlflow-artifacts/*/artifacts/champion")]) == 1
