"""Settings declare whether they affect values, and keys follow what they declare."""

import pytest
from pydantic import create_model

from tests.support.runs import kto_settings
from vlmcore.config.frozen import FROZEN
from vlmcore.config.keys import Inert, Keyed, effect_of, keyed, lasting
from vlmcore.config.loading import build_config, recorded_config
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import ModelSettings
from vlmcore.config.train import Scale, TrainSettings
from vlmcore.config.typed import section_of
from vlmcore.data.sources import find_files
from vlmcore.hashing import digest
from vlmcore.models.source import resolve_model
from vlmcore.steps.opening import open_recipe, run_identity
from vlmcore.store.root import Store

BARE = {"model": {"path": "a/b", "dtype": "float32"}, "data": {"train": "/rows.jsonl"}}
# What the first release gives for `BARE`: the keys' training settings, and the identity's settings.
FIRST_RELEASE = {
    "elbo_kto": ("b074a644e7ee0bdbc9c7d9315f2faf3a", "b0bcc57db81441abc18f46c6a2ad4917"),
    "sft": ("a06ef340e0cce1e364a400a940dd847a", "96356e0aa58789c3fe7f92bf99fb66b2"),
    "monet": ("57f25c9017e34774ffec1091d47752b3", "8548b85d7ab34169679ccc2f780efb75"),
    "chair_dpo": ("2975540a62825c8b3e707e7e364237c0", "abaa1ee861bc7a5220ac720a14f034eb"),
}
FIRST_DEFAULTS = {
    "elbo_kto": (8, 1e-6, 1),
    "sft": (64, 1e-5, 3),
    "monet": (128, 1e-5, None),
    "chair_dpo": (64, 2e-6, 1),
}


def undeclared(section, prefix=""):
    for name, field in section.model_fields.items():
        if not effect_of(section, name):
            inner = section_of(field.annotation)
            yield from undeclared(inner, f"{prefix}{name}.") if inner else [prefix + name]


def with_more(section, **fields):
    """`section`, as a later release has it."""
    return create_model("Later", __base__=section, **fields)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_setting_declares_whether_it_affects_values(recipe):
    assert list(undeclared(RECIPES[recipe].config_class)) == []


def test_a_setting_that_declares_nothing_is_found():
    config = with_more(
        RECIPES["sft"].config_class, train=(with_more(TrainSettings, noise=(float, 0)), ...)
    )
    assert list(undeclared(config)) == ["train.noise"]


@pytest.mark.parametrize("recipe", FIRST_RELEASE)
def test_the_first_releases_settings_hash_as_they_did(recipe):
    names = "global_batch", "learning_rate", "epochs"
    given = dict(zip(names, FIRST_DEFAULTS[recipe], strict=True))
    match = {"sft": ["sft.match=exact"], "monet": ["monet.match=boxed"]}.get(recipe, [])
    shuffled = ["train.group_by_image=false"] * (recipe == "sft")
    config = build_config(BARE | {"recipe": recipe, "train": given}, [*match, *shuffled])
    fixed = lasting(config)
    for section in ("compute", "precompute", "schedule", "notify", "promote"):
        fixed.pop(section, None)
    config = build_config(BARE | {"recipe": recipe}, shuffled).resolved(
        Scale(rows=10**4, width=4096)
    )
    train = config.stage_settings("stage2") if recipe == "monet" else config.train
    found = digest(train.maths() | keyed(getattr(config, recipe), f"{recipe}.")), digest(fixed)
    assert found == FIRST_RELEASE[recipe]


def test_a_key_leaves_a_setting_out_at_its_frozen_value_whatever_its_default():
    later = with_more(TrainSettings, min_lr_ratio=(float, 0.1))
    assert later().maths() == TrainSettings(min_lr_ratio=0.1).maths() != TrainSettings().maths()
    assert later(min_lr_ratio=0).maths() == TrainSettings().maths()
    assert "train.min_lr_ratio" not in TrainSettings().maths()


def test_a_record_that_lacks_a_setting_is_read_with_its_frozen_value(monkeypatch):
    monkeypatch.setitem(FROZEN["TrainSettings"], "min_lr_ratio", 0.5)
    monkeypatch.setitem(FROZEN["Dpo"], "beta", 0.7)
    record = BARE | {"recipe": "dpo", "train": {"epochs": 2}}
    config = recorded_config(record)
    assert (config.train.min_lr_ratio, config.dpo.beta, config.train.epochs) == (0.5, 0.7, 2)
    assert recorded_config(record | {"dpo": {"beta": 0.3}}).dpo.beta == 0.3


def test_an_installed_recipes_setting_enters_keys_once_it_leaves_its_default():
    later = with_more(TrainSettings, noise=(Keyed[float], 0.0), note=(Inert[int], 1))
    assert later(note=2).maths() == TrainSettings().maths()
    assert later(noise=0.1).maths() == TrainSettings().maths() | {"train.noise": 0.1}


def test_a_later_setting_of_every_model_enters_its_fingerprints(tmp_path, llada, monkeypatch):
    later = with_more(ModelSettings, quantize=(Keyed[str | None], None))
    monkeypatch.setattr("vlmcore.models.source._COMMON_SETTINGS", later.model_fields)
    plain, idle, quantized = (
        resolve_model(settings, Store(tmp_path)).fingerprints
        for path in [str(llada)]
        for settings in (
            ModelSettings(path=path),
            later(path=path),
            later(path=path, quantize="nf4"),
        )
    )
    assert idle == plain and quantized == plain | {"model.quantize": "nf4"}


def test_a_later_setting_changes_a_runs_identity_only_once_it_is_set(tmp_path, llada):
    config = build_config(kto_settings(tmp_path, llada))
    later = with_more(type(config), comment=(Inert[str], ""))
    first, idle, changed = (
        run_identity(open_recipe(own, Store(tmp_path / "store")), find_files(config.data))
        for own in (config, later(**config.model_dump()), later(**config.model_dump(), comment="x"))
    )
    assert first == idle != changed
