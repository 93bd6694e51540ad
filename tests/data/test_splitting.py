"""`data.eval_share`, source weights, and rows that are in both splits."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import invoke, write_config
from tests.support.runs import carry_out, kto_rows, kto_settings, prepared, retry, write_rows
from tests.support.vision import picture, sft_settings
from vlmcore.config.loading import build_config
from vlmcore.config.train import TrainSettings
from vlmcore.data.schedule import Schedule
from vlmcore.errors import InputError


def sides(settings, *overrides):
    found = prepared(settings, "data.eval_share=0.3", *overrides).rows()
    return {split: set(rows.column("key")) for split, rows in found.items()}


def test_no_row_moves_when_rows_are_added_or_the_seed_changes(tmp_path, bert):
    few = sides(kto_settings(tmp_path, bert, kto_rows(100)))
    many = sides(kto_settings(tmp_path, bert, kto_rows(400)[::-1]), "seed=7")
    assert few["train"] < many["train"] and few["eval"] < many["eval"]
    assert not many["train"] & many["eval"] and 90 < len(many["eval"]) < 150


def test_rows_of_one_image_or_prompt_stay_together(tmp_path, vlm):
    for n in range(24):  # the same bytes under two names
        picture(64, 64, seed=n // 2).save(tmp_path / f"p{n}.png")
    rows = [{"image": f"p{n}.png", "question": f"{n}?", "answer": "a"} for n in range(24)]
    rows += [{"question": ["Cat", "cat "][n % 2] + f" {n // 2}", "answer": n} for n in range(24)]
    recipe = prepared(sft_settings(tmp_path, vlm("own:qwen3_vl"), rows), "data.eval_share=0.5")
    held_out = Counter((recipe.rows()["eval"].column("row") - 1) // 2)
    assert set(held_out.values()) == {2} and min(held_out) < 12 <= max(held_out)


def test_a_share_that_leaves_a_side_empty_says_why(tmp_path, bert):
    rows = [row | {"prompt": "one"} for row in kto_rows(9)]
    with pytest.raises(InputError, match="stay together, and these have 1"):
        sides(kto_settings(tmp_path, bert, rows))


def test_a_run_and_its_retry_train_on_one_side_and_score_the_other(tmp_path, bert):
    outcome = carry_out(kto_settings(tmp_path, bert, kto_rows(30)), "data.eval_share=0.3")
    counts = outcome.record.data_report["rows"]
    again = retry(tmp_path / "store", outcome.record.run)
    assert (again.trained, again.computed) == ([], {"bref": 0, "evaluate": 0})
    assert len(again.recipe.step("train").job().examples) == counts["train"] == 30 - counts["eval"]
    assert again.record.step("evaluate").scores["rows"] == counts["eval"]


def test_plan_names_an_image_that_is_in_both_splits(tmp_path, vlm):
    row = {"image": "0.png", "question": "What?", "answer": "a"}
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), [row])
    held_out = [row | {"image": "1.png"}, row | {"question": "Which?"}]
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", held_out))
    found = invoke("plan", write_config(tmp_path, settings))["overlap"]
    assert found == {"rows": 0, "images": 1, "first": "eval.jsonl row 2"}


def test_a_sources_weight_is_how_often_its_rows_occur_in_an_epoch(tmp_path, bert):
    settings, rows = kto_settings(tmp_path, bert), kto_rows(18)
    paths = [str(write_rows(tmp_path / f"{n}.jsonl", rows[n::3])) for n in range(3)]
    plain = prepared(settings, f"data.train=[{', '.join(paths)}]").step("train").job()
    settings["data"]["train"] = [
        *({"path": paths[0], "weight": 2}, paths[1], {"path": paths[2], "weight": 0.5})
    ]
    job = prepared(settings).step("train").job()
    epoch = np.concatenate([job.schedule.rows_of(n + 1) for n in range(job.schedule.steps)])
    assert Counter(job.examples.column("file")[epoch]) == {
        "0.jsonl": 12,
        "1.jsonl": 6,
        "2.jsonl": 3,
    }
    assert job.entry.key != plain.entry.key


@given(
    st.lists(st.sampled_from([0.25, 0.5, 1, 1.5, 3]), min_size=1, max_size=30), st.integers(1, 9)
)
def test_rows_of_one_weight_take_turns(weights, batch):
    schedule = Schedule(
        TrainSettings(global_batch=batch, epochs=5), len(weights), 0, np.array(weights)
    )
    taken = np.concatenate([schedule.rows_of(step + 1) for step in range(schedule.steps)])
    counts = np.bincount(taken, minlength=len(weights))
    for weight in set(weights):
        own = counts[np.array(weights) == weight]
        assert np.ptp(own) <= 1 and own.sum() == 5 * max(1, round(weight * len(own)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": [{"path": "a", "weight": 0}]}, "greater than 0"),
        ({"train": [{"path": "a", "wieght": 2}]}, "as in {path: a.jsonl, weight: 2}"),
        ({"train": "a", "eval": "b", "eval_share": 0.1}, "not both"),
        ({"train": "a", "eval_share": 10}, "less than 1"),
    ],
)
def test_a_bad_split_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        build_config({"recipe": "sft", "model": {"path": "m"}, "data": data})
