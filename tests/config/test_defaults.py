"""The defaults that follow the method, the model and the number of rows."""

import pytest

import vlmflow
from tests.support.any_model import settings_for
from tests.support.runs import carry_out, retry
from vlmcore.config.loading import build_config
from vlmcore.config.methods import SftTrain
from vlmcore.config.registry import BUILT_IN
from vlmcore.config.train import Scale, Usual
from vlmflow.deployments.forms import as_parameters

BARE = {"model": {"path": "a/b"}, "data": {"train": "/rows.jsonl"}}
TRAINING = [name for name, own in BUILT_IN.items() if "train" in own.config_class.model_fields]
LARGE = Scale(rows=10**5, width=4096)


def stages(recipe, *overrides, scale=LARGE):
    teacher = ["distill.teacher=a/c"] * (recipe == "distill")
    config = build_config(BARE | {"recipe": recipe}, [*teacher, *overrides]).resolved(scale)
    config = build_config(config.model_dump(mode="json"))  # as a record has it
    return [*map(config.stage_settings, config.stages)] if recipe == "monet" else [config.train]


@pytest.mark.parametrize("recipe", TRAINING)
def test_the_rate_follows_the_method_and_not_the_rank(recipe):
    full, low, high = (
        stages(recipe, change)[0].learning_rate
        for change in ("train.lora=null", "train.lora.r=4", "train.lora.r=64")
    )
    assert low == high == pytest.approx(full * {"chair_dpo": 2, "dpo": 100}.get(recipe, 20))
    assert stages(recipe, "train.lora.r=4", "train.learning_rate=1e-5")[0].learning_rate == 1e-5


def test_each_of_monets_stages_has_the_rate_of_its_own_method():
    found = stages("monet", "train.lora.r=4", "monet.stage1.lora=false", "monet.vlpo={}")
    assert [stage.learning_rate for stage in found] == [1e-5, 2e-4, 2e-4, 2e-5]
    assert [stage.global_batch for stage in found] == [128, 128, 128, 16]
    assert stages("monet", "train.learning_rate=1e-3", "monet.vlpo={}")[-1].learning_rate == 1e-6


def test_a_narrow_model_gets_a_higher_rate_under_lora_alone():
    rates = [Usual().lora_rate_for(width) for width in (32, 576, 2048, 3584, 8192)]
    assert rates == [1e-3, 9e-4, 3e-4, 2e-4, 2e-4]
    assert stages("sft", scale=Scale(100, 576))[0].learning_rate == 1e-5


def test_a_part_that_trains_in_full_beside_lora_keeps_a_full_fine_tunes_rate():
    both = "train.lora.r=4", "train.parts=[vision_tower, projector, language_model]"
    [found] = stages("sft", *both, "train.part_learning_rates.projector=1e-4")
    assert found.part_learning_rates == {"vision_tower": 1e-5, "projector": 1e-4}
    assert stages("sft", *both, "train.learning_rate=1e-4")[0].part_learning_rates == {}


def test_only_dpos_own_loss_learns_the_chosen_answer_unasked():
    changes = [], ["dpo.loss=sigmoid"], ["dpo.sft_weight=0"]
    dumped = build_config(BARE | {"recipe": "dpo"}).model_dump(mode="json")
    found = [build_config(dumped, own).resolved(LARGE).dpo.sft_weight for own in changes]
    assert found == [0.2, 0, 0]


def test_the_batch_follows_few_rows():
    sizes = [stages("sft", scale=Scale(n, 576))[0].global_batch for n in (1, 399, 400, 3199, 3200)]
    assert sizes == [4, 4, 8, 32, 64]
    assert stages("sft", "train.global_batch=64", scale=Scale(32, 576))[0].global_batch == 64


def test_a_step_limit_alone_replaces_the_default_epochs():
    assert stages("sft")[0].epochs == 3 and stages("sft", "train.max_steps=5")[0].epochs is None
    assert stages("sft", "train.max_steps=5", "train.epochs=2")[0].epochs == 2


def test_a_deployments_form_leaves_those_defaults_open():
    form = as_parameters(build_config(BARE | {"recipe": "sft"}))
    form["train"] |= {"max_steps": 1000, "lora": {"r": 8}}
    train = build_config(form | {"recipe": "sft"}).resolved(LARGE).train
    assert (train.epochs, train.learning_rate) == (None, 2e-4)


def test_the_record_holds_what_was_resolved_and_a_retry_uses_it(tmp_path, tiny, monkeypatch):
    settings = settings_for(tmp_path, tiny("llama")) | {"train": {"lora": {"r": 2}}}
    record = carry_out(settings, "data.eval=[]", until="prepare").record
    found = [record.config["train"][key] for key in ("learning_rate", "global_batch", "epochs")]
    assert found == [1e-3, 4, 3]
    monkeypatch.setattr(SftTrain, "usual", Usual(batch=2, epochs=1, lora_rate=1e-6))
    job = retry(tmp_path / "store", record.run).recipe.step("train").job()
    assert job.is_finished() and job.entry.description["train.learning_rate"] == 1e-3
    assert (job.settings.global_batch, job.settings.epochs) == (4, 3)


@pytest.mark.slow
def test_overrides_of_a_dict_act_as_on_a_file(tmp_path, vlm):
    settings = settings_for(tmp_path, vlm("own:qwen3_vl")) | {"train": {"lora": {"r": 2}}}
    changes = "train.max_steps=1000", "train.lora.parts=[projector, language_model]"
    step = vlmflow.plan(settings, *changes)["steps"][1]
    assert (step["steps"], step["training"]["parts"]) == (1000, ["language_model", "projector"])
