"""A name is looked up once, when its run starts. Workers, ranks and retries read the record."""

import shutil
from datetime import UTC, datetime
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from safetensors.torch import load_file, save_file

from tests.support.chair import chair_settings, detecting, write_detector
from tests.support.monet import monet_settings
from tests.support.runs import prepared
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
from vlmcore.steps.opening import pin_for_retry, recipe_of, run_identity
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs

STAGE1 = "monet.stage1.model=x@latest"


def started(recipe, run="run"):
    """The record that a run of `recipe` begins with, as the store gives it back."""
    identity = run_identity(recipe, find_files(recipe.config.data))
    record = RunRecord(run=run, identity=identity, **recipe.record_fields())
    record.prepared = {
        split: str(rows.folder.relative_to(recipe.store.root))
        for split, rows in recipe.prepared.items()
    }
    Runs(recipe.store).save(record)
    return Runs(recipe.store).load(run)


def shift_weights(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: x + 1 for name, x in weights.items()}, folder / "model.safetensors")


def finish_as_x(settings, model, key):
    """A finished run named x, whose model lies in the store's entry `key`."""
    recipe = prepared(settings, "name=x")
    record = started(recipe, f"x-{key}")
    folder = shutil.copytree(model, recipe.store.root / "models" / key / "model")
    record.model, record.state, record.made = str(folder), "completed", datetime.now(UTC)
    Runs(recipe.store).save(record)
    return folder


@pytest.fixture
def model(vlm):
    return vlm("own:qwen3_vl")


def test_a_run_that_finishes_meanwhile_does_not_change_a_stages_model(tmp_path, model):
    settings = monet_settings(tmp_path, model)
    first = finish_as_x(settings, model, "first")
    record = started(prepared(settings, STAGE1))
    shift_weights(second := finish_as_x(settings, model, "second"))

    with Store(tmp_path / "store") as ranks_store:
        assert recipe_of(record, ranks_store).step("stage2").job().source.folder == first
        assert {"models/first", "models/second"} & {*ranks_store.in_use} == {"models/first"}
    later = prepared(settings, STAGE1)
    assert later.step("stage2").job().source.folder == second
    assert started(later, "later").identity != record.identity


def test_a_retry_refuses_a_named_model_that_has_changed(tmp_path, model):
    detector = write_detector(tmp_path / "detector")
    recipe = prepared(chair_settings(tmp_path, model), *detecting(detector))
    pin_for_retry(record := started(recipe), recipe.store)
    shift_weights(detector)
    with pytest.raises(InputError, match="detector has changed or is gone since run began"):
        pin_for_retry(record, recipe.store)


def test_a_record_without_pins_gets_them_at_its_first_retry(tmp_path, model):
    settings = monet_settings(tmp_path, model)
    first = finish_as_x(settings, model, "first")
    recipe = prepared(settings, STAGE1)
    record = RunRecord(**started(recipe).model_dump(exclude={"pins"}))
    pin_for_retry(record, recipe.store)
    finish_as_x(settings, model, "second")
    assert recipe_of(record, recipe.store).step("stage2").job().source.folder == first


def test_each_run_keeps_the_vocabulary_that_it_downloaded(tmp_path, model):
    settings = chair_settings(tmp_path, model)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        Thread(target=web.serve_forever, daemon=True).start()
        address = f"chair_dpo.vocabulary=http://127.0.0.1:{web.server_port}/letters.txt"
        try:
            first = started(prepared(settings, address), "first")
            (tmp_path / "letters.txt").write_text("cat, kitten", "utf-16")
            second = started(prepared(settings, address), "second")
            with pytest.raises(InputError, match=r"cannot be read: .*404"):
                prepared(settings, f"{address}x")
        finally:
            web.shutdown()
    store = Store(tmp_path / "store")
    assert set(recipe_of(first, store).vocabulary.classes.values()) == {"cat", "dog", "bird"}
    assert recipe_of(second, store).vocabulary.classes == {("cat",): "cat", ("kitten",): "cat"}
    assert first.identity != second.identity
