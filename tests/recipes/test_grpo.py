"""`grpo`, against a stock model that takes one whole answer at a time."""

import shutil
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

from tests.recipes.test_dpo import dpo_settings, model  # noqa: F401
from tests.support import ranks
from tests.support.cli import invoke, steps, write_config
from tests.support.models import WORDS
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    prepared,
    starting_weights,
    trainer,
)
from tests.support.vision import write_pictures
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError, RunError
from vlmcore.models.probe.reference import in_float32
from vlmcore.steps.reinforce.groups import Group, chunks_of
from vlmcore.steps.reinforce.rollouts import Rollouts, Sample
from vlmcore.steps.reinforce.stored import StoredRound
from vlmcore.store.tables import Table

REWARDS = """
def size(answer, row):
    return sum(answer.encode()) / 5000 * row['pays']

def is_even(answer, row):
    return (sum(answer.encode()) % 2 == 0) * row['pays']
"""


def total(answer, pays):
    return pays * (sum(answer.encode()) / 5000 - 0.5 * (sum(answer.encode()) % 2 == 0))


def grpo_settings(folder, model, code=REWARDS, **method):  # noqa: F811
    """Two rounds of two steps. The first row's groups all tie."""
    folder.mkdir(exist_ok=True)
    (folder / "own.py").write_text(code)
    write_pictures(folder)
    pictures = sorted(folder.glob("*.png"))[:3] * any(model.glob("*processor_config.json"))
    rows = [
        {"question": f"Say {word}.", "pays": int(n > 0)}
        | ({"image": pictures[n].name} if n < len(pictures) else {})
        for n, word in enumerate(WORDS[:7])
    ]
    settings = dpo_settings(folder, model, rows)
    del settings["dpo"]
    settings["train"] |= {"global_batch": 2, "weight_decay": 0, "lora": None}
    reward = [f"{folder}/own.py:size", {"metric": f"{folder}/own.py:is_even", "weight": -0.5}]
    own = {"reward": reward, "group": 3, "prompts": 4, "max_new_tokens": 5, "kl_weight": 0.3}
    return settings | {"recipe": "grpo", "grpo": own | method}


def stored_samples(job, step, row):
    return StoredRound(Table(job.entry), (step + 1) // 2, 3).samples(row)


def stock_log_probs(recipe, network, row, answer):
    ids = torch.tensor([row["prompt_ids"] + answer])
    inputs = {"input_ids": ids}
    if row["images"]:
        inputs |= in_float32(recipe.processing.collate([row["prompt_ids"]], [row["images"]]).pixels)
        inputs["mm_token_type_ids"] = (ids == recipe.processing.image_id).int()
    [logits] = network(**inputs).logits
    tempered = logits[-len(answer) - 1 : -1] / recipe.config.grpo.temperature
    return tempered.log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("own:qwen3_vl", {}),
        ("llama", {"kl_weight": 0, "top_p": 0.7, "max_new_tokens": 2, "temperature": 0.3}),
        ("lfm2", {"max_accuracy": 0.9}),
    ],
    indirect=["model"],
)
def test_its_steps_are_those_of_a_plain_loop(tmp_path, model, method):  # noqa: F811
    outcome = carry_out(grpo_settings(tmp_path, model, **method), "compute.pack_tokens=64")
    recipe, own = outcome.recipe, outcome.recipe.config.grpo
    job, networks = recipe.step("train").job(), range(3)
    policy, sampler, reference = (
        recipe.family.read_network(recipe.source, "float32") for _ in networks
    )
    trained = [x for name, x in policy.named_parameters() if name in outcome.weights()]
    optimizer, losses, rewards = torch.optim.AdamW(trained, lr=1e-3, weight_decay=0), [], []
    for step in range(1, 5):
        if step % 2:
            sampler.load_state_dict(policy.state_dict())
        terms, found = [], []
        for row in job.examples.select(job.schedule.rows_of(step)):
            samples, pays = stored_samples(job, step, row), row["row"] > 1
            found += (totals := [total(sample.text, pays) for sample in samples])
            first = fmean(pays * sum(sample.text.encode()) / 5000 for sample in samples)
            if own.max_accuracy and not 0 < first <= own.max_accuracy:
                continue
            for sample, reward in zip(samples, totals, strict=True):
                advantage = (reward - fmean(totals)) / (stdev(totals) + 1e-6)
                now, then, start = (
                    stock_log_probs(recipe, x, row, sample.ids)
                    for x in (policy, sampler, reference)
                )
                ratio, gap = (now - then.detach()).clamp(-10, 10).exp(), start.detach() - now
                loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.3))
                loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
                terms.append((loss + own.kl_weight * (gap.exp() - gap - 1).clamp(max=10)).mean())
        loss = torch.stack(terms).mean() if terms else 0 * sum(x.sum() for x in trained)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        policy.zero_grad()
        losses.append(loss.item())
        rewards.append(fmean(found))
    assert outcome.curve("loss") == pytest.approx(losses, abs=2e-3)
    assert outcome.curve("reward") == pytest.approx(rewards)
    plain = {name: x.detach() for name, x in policy.named_parameters() if name in outcome.weights()}
    assert_same_training(outcome.weights(), plain, starting_weights(recipe), 0.02)
    gaps = [gap or 0 for gap in outcome.curve("ratio_gap")]
    assert max(gaps[::2]) < 2e-4 < max(gaps[1::2]) and max(outcome.curve("idle_share")) > 0


def test_an_answer_that_a_group_repeats_passes_once_with_all_its_shares(tmp_path, tiny):
    step = prepared(grpo_settings(tmp_path, tiny("llama"))).step("train")
    rollouts, row = step.rollouts(), step.rows()["train"][0]
    samples = [Sample("", ids, False) for ids in ([5, 6], [7], [5, 6])]
    group = Group(row, samples, np.zeros((3, 2)), [1.0, -2.0, 1.0], is_kept=True)
    [chunk] = chunks_of([group], rollouts, pack_tokens=512)
    assert [sample.ids for sample in chunk["samples"]] == [[5, 6], [7]]
    assert chunk["credit"] == {(5, 6): (1.0, 2 / 3), (7,): (-2.0, 1 / 3)}


def test_a_run_shows_its_groups_and_each_reward_before_and_after(tmp_path, tiny):
    settings = grpo_settings(tmp_path, tiny("llama"))
    outcome = carry_out(
        settings, "train.lora={r: 2}", "train.keep_best=reward", "train.eval_every=2"
    )
    trained, evaluated = (outcome.record.step(name) for name in ("train", "evaluate"))
    watched = {"reward/size", "reward/is_even", "answer_tokens", "cut_share", "idle_share"}
    assert watched | {"entropy", "kl", "clipped_share"} < trained.last.keys()
    assert trained.first["kl"] < 1e-9 < outcome.curve("kl")[2]
    assert [own["step"] for own in trained.samples] == [1, 1, 1, 3, 3, 3]
    best = trained.samples[0]
    assert best["reward"] == pytest.approx(total(best["answer"], 1)) and best["advantage"] > 0
    found = evaluated.metrics
    assert trained.best["figure"] == "reward" and "reward_before" in found
    assert found["reward"] == pytest.approx(found["score"] - 0.5 * found["reward/is_even"])
    store = settings["store"]["path"]
    assert "text" in invoke("generate", "grpo@latest", "Say it.", "--store", store)
    samples = outcome.recipe.step("train").job().entry.folder / "shards"
    outcome.recipe.store.close()
    for command in (("verify",), ("rm", "grpo@latest", "--checkpoints")):
        assert samples.exists() and not invoke("store", *command, "--store", store).get("damaged")
    assert not samples.exists() and carry_out(outcome.record.config).trained == []


def test_runs_without_held_out_rows_are_ranked_by_their_reward(tmp_path, tiny):
    settings = grpo_settings(tmp_path, tiny("llama"))
    del settings["data"]["eval"]
    runs = [carry_out(settings, f"train.learning_rate={rate}") for rate in (1e-2, 1e-6)]
    best = max(runs, key=lambda own: own.curve("reward")[-1]).record.run
    found = invoke(
        "compare", *(own.record.run for own in runs), "--store", settings["store"]["path"]
    )
    assert (found["by"], found["runs"][0]["run"]) == ("train/reward", best)


@pytest.mark.parametrize("lost", ["nothing", "the last round", "every round"])
def test_a_resumed_run_samples_only_what_is_not_stored(tmp_path, tiny, monkeypatch, lost):
    changes = "train.max_steps=6", "train.epochs=null", "train.save_every=1"
    expected = carry_out(grpo_settings(tmp_path / "a", tiny("llama")), *changes, until="train")
    settings, drawn, draw = grpo_settings(tmp_path / "b", tiny("llama")), [], Rollouts.draw
    trainer(recipe := prepared(settings, *changes)).train(until=2)
    job = recipe.step("train").job()
    earlier = set(job.entry.folder.glob("shards/*"))
    trainer(recipe).train(until=3)
    shards = set(job.entry.folder.glob("shards/*"))
    for shard in {"nothing": (), "the last round": shards - earlier, "every round": shards}[lost]:
        shutil.rmtree(shard)
    monkeypatch.setattr(Rollouts, "draw", lambda *args: drawn.append(args) or draw(*args))
    resumed = carry_out(settings, *changes, until="train")
    assert resumed.record.step("train").resumed_from == (3 if lost == "nothing" else 2)
    assert len(drawn) == (1 if lost == "nothing" else 2)
    assert all(torch.equal(x, expected.weights()[name]) for name, x in resumed.weights().items())


def test_samples_that_are_not_finite_are_drawn_once_more(tmp_path, tiny, monkeypatch):
    def faulty(*args):
        groups = draw(*args)
        if faults:
            groups[0][0].sampled[0] = faults.pop()
        return groups

    def trained(name):
        return carry_out(grpo_settings(tmp_path / name, tiny("llama")), until="train").weights()

    draw, faults = Rollouts.draw, []
    monkeypatch.setattr(Rollouts, "draw", faulty)
    expected = trained("sound")
    faults.append(float("nan"))
    torch.testing.assert_close(trained("once"), expected, atol=0, rtol=0)
    faults += [float("nan")] * 2
    with pytest.raises(RunError, match=r"row \d: .* in round 1 is not finite.*learning_rate"):
        trained("lasting")


def test_a_reward_that_fails_names_its_row_and_costs_nothing_finished(tmp_path, tiny, monkeypatch):
    fault = f"    assert row['pays'] or __import__('os').path.exists('{tmp_path}/mended')\n"
    fault += f"    print(row['question'], answer.encode(), file=open('{tmp_path}/scored', 'a'))\n"
    code = REWARDS.replace("    return (", f"{fault}    return (")
    settings, drawn, draw = grpo_settings(tmp_path, tiny("llama"), code), [], Rollouts.draw
    del settings["data"]["eval"]  # whose greedy answers may equal a sample
    rows = (tmp_path / "pairs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "pairs.jsonl").write_text("".join(reversed(rows)))
    monkeypatch.setattr(Rollouts, "draw", lambda *args: drawn.append(args) or draw(*args))
    with pytest.raises(RunError, match=r"pairs.jsonl row 7: grpo.reward: is_even failed: Assert"):
        carry_out(settings)
    (tmp_path / "mended").touch()
    assert carry_out(settings).trained == ["train"] and len(drawn) == 2
    scored = [x for x in (tmp_path / "scored").read_text().splitlines() if "an answer." not in x]
    assert len(scored) == len(set(scored)) == 7 * 3


def test_what_a_reward_reads_is_in_the_models_key(tmp_path, tiny):
    def key(*changes, code=REWARDS, edit=str):
        settings = grpo_settings(tmp_path, tiny("llama"), code)
        (rows := tmp_path / "pairs.jsonl").write_text(edit(rows.read_text()))
        return prepared(settings, *changes).step("train").job().entry.key

    same = {key(), key("compute.answers_at_once=2", "evaluate.metric=has_boxed")}
    others = {key(code=REWARDS + "#"), key(edit=lambda x: x.replace('"pays": 0', '"pays": 2'))}
    assert len(same) == 1 and len(same | others | {key("grpo.top_p=0.5"), key("seed=1")}) == 5


def test_rounds_that_teach_nothing_stop_it_with_advice(tmp_path, tiny, caplog):
    settings = grpo_settings(tmp_path, tiny("llama"), reward="has_boxed", idle_rounds=2)
    with pytest.raises(RunError, match=r"no group taught anything in 2 rounds.*max_new_tokens"):
        carry_out(settings)
    code = "calls = []\ndef f(answer, row):\n    calls.append(1)\n    return min(len(calls), 9)\n"
    settings = grpo_settings(tmp_path, tiny("llama"), code, reward=f"{tmp_path}/own.py:f")
    outcome = carry_out(settings, "grpo.idle_rounds=2", "train.epochs=5")
    assert len(outcome.curve("reward")) == 6 and outcome.record.step("evaluate").scores
    assert "train ended, as no group had taught anything for 2 rounds" in caplog.text
    again = steps(invoke("plan", write_config(tmp_path, outcome.record.config)))
    assert again["train"]["action"] == "reuse"


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"reward": ["exact", "exact"]}, "the same name"),
        ({"reward": "exact", "reward_weights": [1, 2]}, "one number for each of 1"),
        ({"reward": [{"name": "exact"}]}, "metric: NAME"),
        ({"reward": [{"metric": "exact", "weight": 0}]}, "all 0"),
        ({"reward": []}, "grpo.reward"),
        ({"reward": ["exact", "rihgt"]}, "or file.py:function"),
        ({"group": 1}, "grpo.group"),
    ],
)
def test_settings_that_cannot_work_are_refused(own, cause):
    settings = {"recipe": "grpo", "model": {"path": "a/b"}, "data": {"train": "a.csv"}}
    assert build_config(settings).grpo.weights == [0.9, 0.1]
    with pytest.raises(InputError, match=cause):
        build_config(settings | {"grpo": own})


def test_a_built_in_reward_needs_each_rows_answer(tmp_path, tiny):
    with pytest.raises(InputError, match="answer"):
        prepared(grpo_settings(tmp_path, tiny("llama"), reward="exact"))


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("model", "strategy", "lora"),
    [
        ("own:qwen3_vl", "zero3", "null"),
        ("own:qwen3_vl", "ddp", "{r: 2}"),
        ("llama", "zero2", "null"),
        ("lfm2", "fsdp", "{r: 2}"),
    ],
    indirect=["model"],
)
def test_two_ranks_equal_one_process(tmp_path, two_ranks, model, strategy, lora):  # noqa: F811
    changes = f"train.lora={lora}", "train.eval_every=3", "data.limit=5", "train.save_every=1"
    expected = carry_out(grpo_settings(tmp_path / "one", model), *changes, until="train")
    recipe = prepared(settings := grpo_settings(tmp_path / "two", model), *changes)
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}", until=1)
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}")
    for name in ("reward", "grad_norm", "kl"):
        assert curve(recipe, name) == pytest.approx(expected.curve(name), rel=5e-3, abs=1e-6)
    assert_same_training(final_weights(recipe), expected.weights(), starting_weights(recipe), 0.02)
    held_out = (x.step("train").job().curves.read()[-1]["eval"] for x in (recipe, expected.recipe))
    assert next(held_out) == pytest.approx(next(held_out))
