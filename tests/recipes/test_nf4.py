"""`model.quantize: nf4`, with the real bitsandbytes."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import ranks
from tests.support.any_model import exported, settings_for
from tests.support.runs import (
    assert_same_training,
    carry_out,
    final_weights,
    kto_settings,
    prepared,
    starting_weights,
    trainer,
)
from vlmcore.errors import InputError
from vlmcore.hardware import Hardware
from vlmcore.steps.imitation.objective import SftPack, score

NF4 = "model.quantize=nf4"
QLORA = (NF4, "train.lora={r: 2}", "train.learning_rate=2e-2")


def entropy(recipe, source, merge=True):
    model = recipe.family.load(source, "float32", merge).to("cpu")
    return score(model, SftPack.of(recipe.processing, list(recipe.rows()["train"])))[0]


def stock_entropy(recipe, network):
    found = []
    for row in recipe.rows()["train"]:
        ids, target = torch.tensor([row["input_ids"]]), torch.tensor(row["target"])
        found.append(network(ids, labels=ids.masked_fill(~target, -100)).loss * target.sum())
    return torch.stack(found)


@torch.no_grad()
def test_it_is_transformers_own_qlora_and_so_is_its_export(tmp_path, tiny):
    with torch.enable_grad():
        outcome = carry_out(settings_for(tmp_path, tiny("llama")), *QLORA)
    recipe, trained = outcome.recipe, outcome.recipe.step("train").model()
    own = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    small = AutoModelForCausalLM.from_pretrained(tiny("llama"), quantization_config=own).train()
    expected = stock_entropy(recipe, PeftModel.from_pretrained(small, outcome.record.model).train())
    for merge in (True, False):
        torch.testing.assert_close(entropy(recipe, trained, merge), expected, atol=1e-3, rtol=1e-4)
    whole = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny("llama")), outcome.record.model
    )
    assert (stock_entropy(recipe, whole) - expected).abs().max() > 0.05
    export = AutoModelForCausalLM.from_pretrained(exported(outcome, tmp_path / "export"))
    torch.testing.assert_close(stock_entropy(recipe, export), expected, atol=1e-3, rtol=1e-4)


def test_a_reference_is_quantised_as_its_policy_is_and_has_its_own_table(tmp_path, llada):
    settings = kto_settings(tmp_path, llada)
    plain, small = carry_out(settings, *QLORA[1:]), carry_out(settings, *QLORA)
    assert small.computed["bref"] == plain.computed["bref"] == 12
    assert small.curve("margin_abs")[0] < 1e-4 and small.curve("margin_abs")[-1] > 1e-2
    assert carry_out(settings, *QLORA[1:], "model.quantize=none").trained == []


def test_a_run_from_an_adapter_keeps_its_quantisation_unless_told(tmp_path, tiny):
    settings = settings_for(tmp_path, tiny("llama"))
    first = carry_out(settings, *QLORA, "train.epochs=2")
    onward = (f"model.path={first.record.model}", *QLORA[1:])
    second = carry_out(settings, *onward).record.steps[-1].metrics
    assert second["loss_before"] == pytest.approx(first.record.steps[-1].metrics["loss"], abs=1e-4)
    assert not prepared(settings, *onward, "model.quantize=none").source.is_quantised


def test_a_projector_trains_through_a_quantised_language_model(tmp_path, vlm):
    outcome = carry_out(settings_for(tmp_path, vlm("own:qwen3_vl")), NF4, "train.parts=projector")
    assert outcome.recipe.step("train").model().is_quantised
    metrics = outcome.record.steps[-1].metrics
    assert metrics["loss"] < metrics["loss_before"]


def test_it_resumes_bit_for_bit_and_holds_what_plan_counts(tmp_path, tiny):
    changes = (*QLORA, "train.epochs=2", "train.save_every=2", "data.eval=[]")
    whole = carry_out(settings_for(tmp_path / "a", tiny("llama")), *changes)
    recipe = prepared(settings_for(tmp_path / "b", tiny("llama")), *changes)
    trainer(recipe).train(until=2)
    (running := trainer(recipe)).train()
    torch.testing.assert_close(final_weights(recipe), whole.weights(), atol=0, rtol=0)
    held = sum(weight.nbytes for weight in running.engine.model.parameters())
    assert recipe.step("train").footprint().weight_bytes == pytest.approx(held, rel=0.01)


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path, tiny, two_ranks, strategy):
    alone = carry_out(settings_for(tmp_path / "a", tiny("llama")), *QLORA)
    settings = settings_for(tmp_path / "b", tiny("llama"))
    two_ranks.run(ranks.train, settings, *QLORA, f"compute.strategy={strategy}")
    found = final_weights(prepared(settings, *QLORA))
    assert_same_training(found, alone.weights(), starting_weights(alone.recipe))


def test_what_cannot_take_it_is_refused_by_name(tmp_path, tiny):
    settings = settings_for(tmp_path, tiny("llama"))
    with pytest.raises(InputError, match=r"4-bit weights cannot train\. Set train\.lora"):
        prepared(settings, NF4)
    for strategy in ("zero3", "fsdp"):
        step = prepared(settings, *QLORA, f"compute.strategy={strategy}").step("train")
        with pytest.raises(InputError, match=f"{strategy} cannot shard .* model.quantize"):
            step.choose_compute(Hardware(2, 2**36))
