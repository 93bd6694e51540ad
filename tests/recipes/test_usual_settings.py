"""What people set, against stock transformers, PEFT and torch."""

import pytest
import torch
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from benchmarks.survey.building import write_text_model
from tests.support import ranks
from tests.support.any_model import exported, settings_for, stock_answer
from tests.support.cli import invoke
from tests.support.runs import (
    assert_same_training,
    carry_out,
    final_weights,
    keeping_moments,
    kto_settings,
    prepared,
    starting_weights,
    trainer,
    write_rows,
)
from vlmcore.config.train import TrainSettings
from vlmcore.data.schedule import Schedule
from vlmcore.errors import InputError
from vlmcore.models.families.registry import family_of

LORA = ("train.lora.r=2", "train.learning_rate=3e-3")
SYSTEM = 'Be "brief" {{ 1 + 1 }} %} \\n é\nand kind.'
OWN_TEMPLATE = """
{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
IDS = torch.arange(40, 60)[None]


@pytest.fixture
def settings(tmp_path, tiny):
    return settings_for(tmp_path, tiny("llama"))


def with_system(settings):
    return settings | {"model": settings["model"] | {"system_prompt": SYSTEM}}


def shown(recipe, row=0):
    return "".join(text for text, _ in recipe.preview(recipe.rows()["train"][row]))


def logits_of(source):
    return family_of(source).read_with_overlays(source, "float32")(IDS).logits


@pytest.mark.parametrize("tuning", [LORA, ()])
def test_an_export_carries_the_system_prompt_and_the_template(tmp_path, tiny, settings, tuning):
    (template := tmp_path / "own.jinja").write_bytes(
        OWN_TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")
    )
    outcome = carry_out(with_system(settings), f"model.chat_template={template}", *tuning)
    template.unlink()
    asked = [{"role": "user", "content": "Say the."}]
    expected = AutoTokenizer.from_pretrained(tiny("llama")).apply_chat_template(
        [{"role": "system", "content": SYSTEM}, *asked],
        **{"chat_template": OWN_TEMPLATE, "add_generation_prompt": True, "tokenize": False},
    )
    assert shown(outcome.recipe).startswith(expected)
    store = "--store", tmp_path / "store"
    invoke("export", outcome.record.run, export := tmp_path / "export", *store)
    stock = AutoTokenizer.from_pretrained(export)
    assert stock.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) == expected
    own = invoke("generate", outcome.record.run, "Say the.", "--max-new-tokens=6", *store)["text"]
    assert own == stock_answer(export, "Say the.")
    for prompt, count in (("Other.", 1), ("", 0)):
        again = shown(prepared(settings, f"model.path={export}", f"model.system_prompt='{prompt}'"))
        assert again.count("[system]") == again.count("Other.") == count and "brief" not in again


def test_a_rows_own_system_prompt_stays_under_a_real_template(tmp_path, vlm):
    outcome = carry_out(
        with_system(settings_for(tmp_path, vlm("qwen2_5_vl"))), "data.eval=[]", *LORA
    )
    assert shown(outcome.recipe).startswith(f"<|im_start|>system\n{SYSTEM}<|im_end|>")
    assert "Be brief." in shown(outcome.recipe, 3) and SYSTEM not in shown(outcome.recipe, 3)
    asked = [{"role": "user", "content": [{"type": "text", "text": "Say a colour."}]}]
    text = AutoProcessor.from_pretrained(
        exported(outcome, tmp_path / "export")
    ).apply_chat_template(asked)
    assert SYSTEM in text and shown(outcome.recipe).startswith(text)


def test_a_masked_model_takes_a_system_prompt_too(tmp_path, llada):
    outcome = carry_out(with_system(kto_settings(tmp_path, llada)))
    stock = AutoTokenizer.from_pretrained(
        exported(outcome, tmp_path / "export"),
        config=family_of(outcome.recipe.source).read_config(outcome.recipe.source),
    )
    assert SYSTEM in shown(outcome.recipe)
    assert SYSTEM in stock.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{% for m in messages %}\n{{ m.content }", "line 2"),
        (b"chatml", "should be a Jinja template"),
        (b"{{ messages }}\xff", "not UTF-8"),
        (
            b"{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
            "model.system_prompt: the model's chat template leaves it out",
        ),
    ],
)
def test_a_template_that_cannot_work_says_why(tmp_path, settings, content, message):
    (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepared(with_system(settings), f"model.chat_template={tmp_path / 'own.jinja'}")


def test_only_the_last_answer_is_learned_if_asked(tmp_path, vlm):
    settings = settings_for(tmp_path, vlm("own:qwen3_vl"))
    whole, last = prepared(settings), prepared(settings, "data.learn=last_answer")
    targets = [text for text, is_target in last.preview(last.rows()["train"][2]) if is_target]
    assert targets == ["a tall tree<|im_end|>"] and shown(last, 2) == shown(whole, 2)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "internvl"])
def test_new_tokens_train_under_lora_and_load_in_peft(tmp_path, tiny, kind):
    scaled = {
        "hidden_size": 32,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "final_logit_softcapping": 5.0,
    }
    is_gemma = kind == "gemma3_text"
    model = write_text_model(tmp_path / "model", kind, **scaled) if is_gemma else tiny(kind)
    if is_gemma:  # the builder's cap is too low to learn under
        config = (model / "config.json").read_text()
        (model / "config.json").write_text(config.replace('softcapping": 2.0', 'softcapping": 9.0'))
    rows = write_rows(
        tmp_path / "x.jsonl", [{"question": f"<ask>{n}", "answer": "<yes>"} for n in range(3)]
    )
    changes = f"data.train={rows}", f"data.eval={rows}", "sft.new_tokens=['<ask>', '<yes>']"
    outcome = carry_out(
        settings_for(tmp_path, model),
        *changes,
        *LORA,
        "train.epochs=60",
        "train.lora.alpha=2",
        "train.learning_rate=2e-2",
    )
    assert outcome.record.steps[-1].metrics["correct"] == 1
    row = outcome.recipe.rows()["train"][0]
    assert sum(row["target"]) == 2
    start = starting_weights(outcome.recipe)
    moved = [x != start[name] for name, x in outcome.weights().items() if "token_rows" in name]
    assert moved and all(rows.any(1).all() for rows in moved)
    assert stock_answer(exported(outcome, tmp_path / "export"), "<ask>1") == "<yes>"
    ids = torch.tensor([row["input_ids"]])
    expected = outcome.recipe.family.auto_class.from_pretrained(tmp_path / "export")(ids).logits
    found = AutoPeftModel.from_pretrained(outcome.record.model)(ids).logits
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert outcome.curve("loss")[0] == pytest.approx(
        outcome.record.steps[-1].metrics["loss_before"], abs=1e-4
    )


def peft_steps(recipe, model, steps):
    """A plain loop over the same rows."""
    job = recipe.step("train").job()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0)
    for step in range(1, steps + 1):
        rows = list(job.examples.select(job.schedule.rows_of(step)))
        for row in rows:
            ids, target = torch.tensor([row["input_ids"]]), torch.tensor(row["target"])
            loss = model(ids, labels=ids.masked_fill(~target, -100)).loss * target.sum()
            (loss / sum(sum(row["target"]) for row in rows)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.param_groups[0]["lr"] = 3e-3 * job.schedule.rate_factor(step)
        optimizer.step()
        optimizer.zero_grad()
    return model(IDS).logits


@pytest.mark.parametrize("variant", ["dora", "rslora"])
def test_a_variant_trains_and_goes_on_as_in_peft(tmp_path, tiny, settings, variant):
    changes = *LORA, "train.weight_decay=0", "data.eval=[]"
    first = carry_out(settings, *changes, f"train.lora.{variant}=true")
    config = LoraConfig(r=2, lora_alpha=32, target_modules="all-linear", **{f"use_{variant}": True})
    plain = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("llama")), config)
    start = starting_weights(first.recipe)
    for name, weight in plain.named_parameters():
        if "lora_A" in name:
            weight.data = start[name.removeprefix("base_model.model.").replace(".default", "")]
    close = {"atol": 2e-3, "rtol": 0}
    torch.testing.assert_close(
        logits_of(first.recipe.step("train").model()), peft_steps(first.recipe, plain, 3), **close
    )
    plain.save_pretrained(tmp_path / "theirs")
    for adapter in (first.record.model, tmp_path / "theirs"):
        second = carry_out(
            settings, *changes, f"model.path={adapter}", "train.lora.same_adapter=true"
        )
        base = AutoModelForCausalLM.from_pretrained(tiny("llama"))
        expected = peft_steps(
            second.recipe, PeftModel.from_pretrained(base, adapter, is_trainable=True), 3
        )
        torch.testing.assert_close(
            logits_of(second.recipe.step("train").model()), expected, **close
        )
        torch.testing.assert_close(
            AutoPeftModel.from_pretrained(second.record.model)(IDS).logits, expected, **close
        )
        assert (
            load_file(f"{second.record.model}/adapter_model.safetensors").keys()
            == load_file(tmp_path / "theirs/adapter_model.safetensors").keys()
        )
        assert LoraConfig.from_pretrained(second.record.model).r == 2


def test_the_same_adapter_must_exist_and_keep_its_shape(settings):
    with pytest.raises(InputError, match="names no LoRA adapter"):
        prepared(settings, "train.lora.same_adapter=true")
    onward = f"model.path={carry_out(settings, *LORA).record.model}", "train.lora.same_adapter=true"
    with pytest.raises(InputError, match=r"train\.lora\.r: the same adapter goes on with 2"):
        prepared(settings, *onward, "train.lora.r=8")
    with pytest.raises(InputError, match="dora needs the whole weights"):
        prepared(settings, "train.lora.dora=true", "model.quantize=nf4")
    dora = carry_out(settings, "train.lora.dora=true").record.model
    with pytest.raises(InputError, match="is DoRA, which takes no"):
        prepared(settings, *LORA, f"model.path={dora}", "model.quantize=nf4")


def test_the_same_adapters_reference_rounds_as_it_does_and_its_biases_go_on(tmp_path, bert):
    settings = kto_settings(tmp_path, bert)
    changes = *LORA, "model.dtype=bfloat16", "train.lora.bias=lora_only", "compute.pack_tokens=1"
    first = carry_out(settings, *changes)
    second = carry_out(
        settings, *changes, f"model.path={first.record.model}", "train.lora.same_adapter=true"
    )
    assert (
        second.curve("margin_abs")[0] < 1e-4 and second.weights().keys() == first.weights().keys()
    )


def test_the_floor_is_that_of_transformers():
    schedule = Schedule(
        TrainSettings(max_steps=10, warmup_steps=0, min_lr_ratio=0.2), rows=1, seed=0
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    [stock] = get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, 0, 10, min_lr_rate=0.2
    ).lr_lambdas
    assert [schedule.rate_factor(n + 1) for n in range(10)] == pytest.approx(
        [*map(stock, range(10))]
    )


@keeping_moments()
def test_rmsprop_is_torchs_adamw_without_momentum_and_keeps_less(settings):
    small, whole = (
        carry_out(settings, "train.optimizer=rmsprop"),
        carry_out(settings, "train.betas=[0, 0.999]"),
    )
    assert_same_training(small.weights(), whole.weights(), starting_weights(whole.recipe), 1e-4)
    steps = [outcome.recipe.step("train") for outcome in (small, whole)]
    assert [len(step.job().checkpoints.all()[-1].manifest["files"]) for step in steps] == [2, 3]
    needs = [step.footprint().state_bytes("single", 1, False) for step in steps]
    assert needs[1] - needs[0] == 4 * steps[0].footprint().trained


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
@pytest.mark.slow
def test_they_hold_under_each_strategy_and_across_a_resume(tmp_path, tiny, two_ranks, strategy):
    usual = *LORA, "data.eval=[]", "sft.new_tokens=[Say]"
    adapter = carry_out(
        settings_for(tmp_path, tiny("llama")), *usual, "train.lora.dora=true"
    ).record.model
    changes = *usual, f"model.path={adapter}", "train.lora.same_adapter=true", "train.epochs=2"
    changes += "train.optimizer=rmsprop", "train.min_lr_ratio=0.5", "train.save_every=2"
    changes += "model.system_prompt=Hi", "data.learn=last_answer"
    whole = carry_out(settings_for(tmp_path / "a", tiny("llama")), *changes)
    settings = settings_for(tmp_path / "b", tiny("llama"))
    for until in (2, 4):
        two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}", until=until)
    trainer(recipe := prepared(settings, *changes)).train()
    assert any("token_rows" in name for name in whole.weights())
    start = starting_weights(recipe)
    assert_same_training(final_weights(recipe), whole.weights(), start, 1e-2)
