"""The exact teacher, on-policy rounds, `retain`, and the check of a weak teacher."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.recipes.test_distill import distill_settings, first_gradient, seeing_teacher, teacher
from tests.soak import subjects
from tests.support import ranks
from tests.support.any_model import text_rows
from tests.support.nights import Nights, word_rows
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    keeping_moments,
    kto_settings,
    retry,
    starting_weights,
    write_rows,
)
from vlmcore.errors import InputError
from vlmcore.kernels.distill import divergence_terms, exact_terms, top_tokens
from vlmcore.store.files import remove
from vlmcore.store.runs import Runs

__all__ = ["seeing_teacher", "teacher"]
ONE_STEP = "train.max_steps=1", "train.max_grad_norm=0", "data.eval=null"


def stock_divergence(outcome, rows, frozen, reverse=False):
    """The mean over the rows' targets, and the student whose graph it is on."""
    recipe, terms = outcome.recipe, []
    student, frozen = (recipe.family.read_network(x, "float32") for x in (recipe.source, frozen))
    for row in rows:
        ids, places = torch.tensor([row["input_ids"]]), torch.tensor(row["target"]).nonzero()[:, 0]
        q = student(ids).logits[0, places - 1].log_softmax(-1)
        p = frozen(ids).logits[0, places - 1, : q.shape[1]].detach().log_softmax(-1)
        terms.append((q.exp() * (q - p) if reverse else p.exp() * (p - q)).sum(-1))
    return torch.cat(terms).mean(), student


@given(st.integers(0, 9), st.sampled_from([0.5, 1, 3]), st.booleans(), st.integers(0, 3))
def test_the_exact_divergence_is_the_formula(targets, temperature, reverse, padding):
    torch.manual_seed(targets)
    logits, taught = torch.randn(targets, 7 + padding), torch.randn(targets, 7)
    tokens = torch.randint(7, (targets,))
    p, q = (taught / temperature).softmax(-1), (logits / temperature).softmax(-1)[:, :7]
    q = q / q.sum(-1, keepdim=True) if reverse else q
    expected = (q * (q / p).log() if reverse else p * (p / q).log()).sum(-1)
    found = exact_terms(logits, taught, tokens, temperature, reverse)
    torch.testing.assert_close(found[:, 0], expected, atol=1e-5, rtol=1e-4)
    if not padding:
        whole = top_tokens(taught, 7, temperature)
        torch.testing.assert_close(
            divergence_terms(logits, *whole, tokens, temperature, reverse), found
        )


def test_one_exact_table_serves_any_temperature_and_a_tuned_teacher(tmp_path, tiny, teacher):
    lora = "train.lora={r: 2}"
    settings = distill_settings(tmp_path, tiny("llama"), teacher, top_k="all")
    plain = {key: x for key, x in settings.items() if key != "distill"} | {"recipe": "sft"}
    tuned = carry_out(plain, lora, f"model.path={teacher}", "data.eval=null", "train.epochs=3")
    settings["distill"]["teacher"] = tuned.record.model
    exact, warm = (carry_out(settings, f"distill.temperature={t}") for t in (1, 2))
    assert (exact.computed["teacher"], warm.computed["teacher"]) == (7, 0)
    for outcome, temperature in ((exact, 1), (warm, 2)):
        whole = carry_out(settings, f"distill.temperature={temperature}", "distill.top_k=100000")
        assert outcome.curve("kl") == pytest.approx(whole.curve("kl"), rel=1e-4)
        found, expected = (own.record.step("evaluate").metrics["kl"] for own in (outcome, whole))
        assert found == pytest.approx(expected, rel=1e-4)


def test_a_round_is_the_reverse_divergence_on_the_students_own_answers(tmp_path, tiny, teacher):
    settings = distill_settings(tmp_path, tiny("llama"), teacher, answers="student", top_k="all")
    with keeping_moments():
        outcome = carry_out(settings, *ONE_STEP)
    job = outcome.recipe.step("train1").job()
    rows = job.examples.select(job.schedule.rows_of(1))
    drawn = outcome.recipe.step("sample1").job()
    assert drawn.source == outcome.recipe.source and outcome.computed["answers"] == 0
    for row in rows:
        assert row["input_ids"][row["prompt_length"] :] == drawn.table[row["prompt_key"]]["ids"]
    loss, student = stock_divergence(outcome, rows, outcome.recipe.teacher, reverse=True)
    loss.backward()
    assert outcome.curve("loss", "train1") == pytest.approx([loss.item()], rel=1e-5)
    expected = {name: weight.grad for name, weight in student.named_parameters()}
    assert_same_training(first_gradient(outcome, "train1"), expected, tolerance=1e-4)


@pytest.mark.parametrize("top_k", [8, "all"])
def test_a_further_round_repeats_no_earlier_one_and_its_shards_are_repaired(
    tmp_path, tiny, teacher, top_k
):
    settings = distill_settings(tmp_path, tiny("llama"), teacher, answers="student", top_k=top_k)
    settings["precompute"] = {"shard_rows": 4}
    carry_out(settings, "train.lora.r=2")
    longer = carry_out(settings, "train.lora.r=2", "distill.rounds=2")
    assert longer.trained == ["train2"] and longer.computed["sample1"] == 0
    sampled = longer.recipe.step("sample2").job()
    assert sampled.source == longer.recipe.step("train1").model()
    remove(next(sampled.table.entry.folder.glob("shards/*")))
    again = retry(tmp_path / "store", longer.record.run)
    assert 0 < again.computed["sample2"] <= 4 and again.computed["teacher2"] == 0
    assert again.record.model == longer.record.model


def test_a_teacher_that_is_no_better_stops_the_run_before_it_is_paid_for(tmp_path, terse):
    nights = Nights(tmp_path, terse, when="never")
    good = nights.night("ABCD").model
    settings = {key: x for key, x in nights.settings.items() if key != "sft"}
    settings |= {"recipe": "distill", "distill": {"answers": "teacher", "max_new_tokens": 3}}
    with pytest.raises(InputError, match=r"correct is 0.000 against 0.500 on 64 held-out") as stop:
        carry_out(settings, f"model.path={good}", f"distill.teacher={terse}")
    assert Runs(nights.store).load(stop.value.run).step("answers").state == "pending"
    outcome = carry_out(settings, f"distill.teacher={good}", until="answers")
    assert outcome.computed == {"audition": 128, "answers": 64}  # the held-out ones were there
    insisting = f"model.path={good}", f"distill.teacher={terse}", "distill.allow_weak_teacher=true"
    assert carry_out(settings, *insisting, "train.max_steps=1").trained == ["train"]


def test_retain_adds_the_divergence_from_the_start_on_its_own_answers(tmp_path, terse):
    nights = Nights(tmp_path, terse, when="never")
    nights.add("new", "AB")
    asked = [{"question": row["question"]} for row in word_rows("CD", range(5))]
    changes = f"retain.data={write_rows(tmp_path / 'kept.jsonl', asked)}", "retain.weight=3"
    two = "train.max_steps=2", "train.max_grad_norm=0", "data.eval=null", "train.schedule=constant"
    two += ("train.warmup_steps=0", "train.save_every=1")
    with keeping_moments():  # the first step is alike, since the divergence is 0 there
        plain, kept = (carry_out(nights.settings, *two, *own) for own in ((), changes))
    job, retainer = kept.recipe.step("train").job(), kept.recipe.retainer
    rows = job.retaining.rows_of(2)
    assert [retainer.processing.decode(x["input_ids"][x["prompt_length"] :]) for x in rows] == [
        "no"
    ] * 2
    student, frozen = (kept.recipe.family.read_network(job.source, "float32") for _ in "ab")
    student.load_state_dict(dict(job.checkpoints.at(1).tensors()), strict=False)
    terms = []
    for row in rows:
        ids, places = torch.tensor([row["input_ids"]]), torch.tensor(row["target"]).nonzero()[:, 0]
        q, p = (own(ids).logits[0, places - 1].log_softmax(-1) for own in (student, frozen))
        terms.append((p.exp() * (p - q)).sum(-1))
    (3 * (divergence := torch.cat(terms).mean())).backward()
    assert kept.curve("retain_kl") == pytest.approx([0, divergence.item()], rel=1e-3, abs=1e-6)
    moments = [
        dict(x.recipe.step("train").job().checkpoints.at(2).tensors("exp_avg"))
        for x in (kept, plain)
    ]
    added = {name: 10 * (moments[0][name] - moments[1][name]) for name in moments[0]}
    expected = {name: weight.grad for name, weight in student.named_parameters()}
    assert_same_training(added, expected, tolerance=2e-2)


def test_retain_keeps_a_skill_that_a_narrow_fine_tune_loses(tmp_path, terse):
    nights = Nights(tmp_path, terse, when="never")
    skilled = nights.night("CD").model
    (tmp_path / "inbox/CD.jsonl").unlink()
    kept = write_rows(tmp_path / "kept.jsonl", word_rows("CD", [*range(30, 46), 80]))
    plain = nights.night("AB", f"model.path={skilled}").scoring.scores
    found = nights.run(
        f"model.path={skilled}", f"retain.data={kept}", "retain.share=1"
    ).scoring.scores
    assert (plain["models"][-1]["score"], plain["left_out"]) == (0.25, 0)
    assert (found["models"][-1]["score"], found["left_out"]) == (pytest.approx(30 / 62), 2)


@pytest.mark.parametrize("recipe", ["monet", "chair_dpo", "distill", "dpo", "grpo"])
def test_any_recipe_for_a_causal_model_takes_retain(tmp_path, vlm, recipe):
    settings = getattr(subjects, recipe)(tmp_path, vlm) | {"store": {"path": str(tmp_path / "s")}}
    settings["train"] |= {"max_steps": 2, "warmup_steps": 0}
    rows = [{"question": "Say a."}, {"question": "And this?", "image": "0.png"}]
    settings["retain"] = {
        "data": str(write_rows(tmp_path / "kept.jsonl", rows)),
        "max_new_tokens": 3,
    }
    outcome = carry_out(settings, "data.eval=null", "compute.loader_workers=0")
    assert outcome.computed["retain.answers"] == 2
    assert all(outcome.curve("retain_kl", stage)[-1] > 0 for stage in outcome.trained)


def test_retains_bad_rows_and_a_masked_model_are_refused(tmp_path, terse, llada):
    kept = write_rows(tmp_path / "kept.jsonl", [{"question": ""}])
    with pytest.raises(InputError, match=r"retain.*\n.*kept.jsonl row 1"):
        Nights(tmp_path, terse).night("A", f"retain.data={kept}")
    with pytest.raises(InputError, match="retain needs a causal model"):
        carry_out(kto_settings(tmp_path, llada), f"retain.data={kept}")


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_on_two_ranks_the_exact_table_equals_an_online_teacher_in_one(
    tmp_path, vlm, seeing_teacher, two_ranks, strategy
):
    kept = write_rows(tmp_path / "kept.jsonl", text_rows()[:3])

    def settings(name):
        found = distill_settings(tmp_path / name, vlm("own:qwen3_vl"), seeing_teacher)
        return found | {"retain": {"data": str(kept), "max_new_tokens": 3}}

    changes = "train.global_batch=3", "data.eval=null"
    expected = carry_out(settings("one"), *changes, "distill.top_k=100000", "distill.online=true")
    changes += ("distill.top_k=all",)
    recipe = carry_out(settings("two"), *changes, until="teacher").recipe
    two_ranks.run(ranks.train, settings("two"), *changes, f"compute.strategy={strategy}")
    for name in ("loss", "retain_kl"):
        assert curve(recipe, name) == pytest.approx(expected.curve(name), rel=2e-3, abs=1e-5)
    assert_same_training(final_weights(recipe), expected.weights(), starting_weights(recipe), 0.02)
