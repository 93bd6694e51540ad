"""Guarantees 1 and 2: nothing is computed twice, and nothing stale is used."""

import json
import shutil

import pytest

from tests.support.models import edit_weights
from tests.support.runs import carry_out, kto_rows, kto_settings, prepared, write_rows
from vlmcore.errors import InputError
from vlmcore.hardware import Hardware
from vlmcore.steps import planning

ROWS = kto_rows(12)


@pytest.fixture
def model(tmp_path, llada):
    return shutil.copytree(llada, tmp_path / "model")


@pytest.fixture
def again(tmp_path, model):
    """After a first run: (rows computed, whether it trained) for a second one."""
    settings = kto_settings(tmp_path, model, ROWS)
    assert carry_out(settings).computed["bref"] == 12

    def again(*overrides, rows=ROWS):
        write_rows(tmp_path / "train.jsonl", rows)
        planned = planning.plan_steps(prepared(settings, *overrides), Hardware(1, 2**36))
        outcome = carry_out(settings, *overrides)
        assert planned[1]["rows_computed"] == outcome.computed["bref"]
        assert (planned[2]["action"] == "compute") == bool(outcome.trained)
        again.why = planned[1]["why"], planned[2]["why"]
        return outcome.computed["bref"], bool(outcome.trained)

    return again


def test_changes_to_rows_cost_only_the_rows_that_changed(again):
    assert again() == (0, False)
    assert again(rows=ROWS[::-1]) == (0, False)
    assert again(rows=[row | {"label": not row["label"]} for row in ROWS]) == (0, True)
    assert again(rows=ROWS[:7]) == (0, True)
    assert again(rows=ROWS + ROWS[:3]) == (0, True)
    assert again(rows=kto_rows(14)) == (2, True)
    assert again(rows=[ROWS[0] | {"completion": "new"}, *ROWS[1:]]) == (1, True)


def test_repeated_rows_are_computed_once_and_trained_on_each_time(tmp_path, model):
    outcome = carry_out(kto_settings(tmp_path, model, ROWS[:2] * 3))
    assert outcome.computed["bref"] == 2 and len(outcome.recipe.step("train").job().examples) == 6


def test_moving_files_costs_nothing(tmp_path, model, again):
    assert again("train.lora.r=2") == (0, True)
    chats = [
        {"label": str(row["label"]), "id": n}
        | {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"]},
            ]
        }
        for n, row in enumerate(ROWS)
    ]
    moved = f"data.train={write_rows(tmp_path / 'far/chats.json', chats)}"
    moved = moved, f"model.path={model.rename(tmp_path / 'far/model')}"
    assert again(*moved) == (0, False)
    assert again(*moved, "train.lora.r=2", f"data.eval={tmp_path / 'train.jsonl'}") == (0, False)


def test_settings_cost_only_what_they_affect(again):
    for change in ("train.save_every=1", "compute.pack_tokens=64", "name=x", "data.max_length=999"):
        assert again(change) == (0, False)
    for change in ("seed=1", "elbo_kto.beta=0.2", "elbo_kto.draws=1", "train.learning_rate=1e-4"):
        assert again(change) == (0, True)
    assert again.why[1] == "the nearest stored one differs in train.learning_rate"
    for change in ("draws=3", "mask_seed=1", "mask_prng=torch_cpu", "mask_token_id=2", "pad_to=80"):
        assert again(f"elbo_kto.{change}") == (12, True)
    assert again("model.dtype=bfloat16") == (12, True)
    assert 0 < again("data.max_length=30", "data.max_rejected=1")[0] < 12


def test_a_model_changed_in_place_is_computed_again(model, again):
    edit_weights(model, lambda weights: weights["model.transformer.ln_f.weight"].mul_(1.01))
    assert again() == (12, True)
    assert again.why[0] == "the nearest stored one differs in model.weights"
    template = model / "chat_template.jinja"
    template.write_text("Hello. " + template.read_text())
    assert again() == (12, True)
    for name, edit in (
        ("config.json", lambda config: config.update(rope_theta=10.0)),
        ("tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop()),
    ):
        content = json.loads((model / name).read_text())
        edit(content)
        (model / name).write_text(json.dumps(content))
        assert again() == (12, True)
    (model / "README.md").write_text("A note.")
    assert again() == (0, False)


def test_the_weights_that_count_are_those_that_load(tmp_path, model, again):
    shutil.copy(model / "model.safetensors", model / "model-1.safetensors")
    index = {"metadata": {}, "weight_map": {"any": "model-1.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert again() == (0, False)
    edit_weights(model, lambda weights: weights["model.transformer.ln_f.weight"].mul_(1.01))
    assert again() == (12, True)
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"model\.safetensors is not a whole weights file"):
        again()


def test_a_damaged_shard_or_model_costs_only_itself(tmp_path, model):
    settings = kto_settings(tmp_path, model) | {"precompute": {"shard_rows": 4}}
    job = carry_out(settings).recipe.step("train").job()
    weights, curves = job.model_folder / "model.safetensors", job.curves.read()
    expected = weights.read_bytes()
    weights.write_bytes(expected[:-4] + b"oops")
    next(tmp_path.glob("store/tables/*/shards/*/values.arrow")).write_bytes(b"")
    assert carry_out(settings).computed["bref"] == 4
    assert weights.read_bytes() == expected and job.curves.read() == curves


def test_a_run_that_cannot_fit_the_disk_is_refused(tmp_path, model):
    recipe = prepared(kto_settings(tmp_path, model))
    steps = planning.plan_steps(recipe, Hardware(1, 2**36))
    planning.require_disk(steps, recipe.store)
    written = planning.size_of(
        carry_out(kto_settings(tmp_path, model)).recipe.step("train").job().entry.folder
    )
    assert steps[2]["disk_bytes"] == pytest.approx(written, rel=0.1)
    steps[1]["disk_bytes"] = 2**60
    with pytest.raises(InputError, match="of disk, bref most of all"):
        planning.require_disk(steps, recipe.store)
