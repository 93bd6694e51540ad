"""`distill`, against stock models that give all their logits."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.survey.building import write_text_model
from tests.support import ranks
from tests.support.any_model import TEXT_MODELS, settings_for, stock_answer, text_rows
from tests.support.cli import invoke, steps, write_config
from tests.support.models import edit_weights
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    keeping_moments,
    prepared,
    starting_weights,
    write_rows,
)
from tests.support.vision import write_own_qwen
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError
from vlmcore.kernels.distill import divergence_terms, top_tokens
from vlmcore.kernels.logprobs import Finish
from vlmcore.kernels.reduction import Reduction, reduce_logits
from vlmcore.store.files import size_of


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the students, with their tokens, and a head that is padded beyond those."""
    folder = tmp_path_factory.mktemp("teacher")
    write_text_model(folder, "llama", **TEXT_MODELS["llama"] | {"hidden_size": 128})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"vocab_size": config["vocab_size"] + 4})
    )

    def pad(weights):
        for name in (name for name in weights if "embed" in name or "head" in name):
            weights[name] = 3 * torch.cat([weights[name], torch.zeros(4, weights[name].shape[1])])

    edit_weights(folder, pad)
    return folder


@pytest.fixture(scope="module")
def seeing_teacher(tmp_path_factory):
    return write_own_qwen(tmp_path_factory.mktemp("seeing_teacher"), width=64)


def distill_settings(folder, student, teacher, **method):
    settings = settings_for(folder, student)
    settings.pop("sft", None)
    train = {"global_batch": 4, "epochs": 1, "learning_rate": 1e-3, "warmup_steps": 0}
    own = {"teacher": teacher and str(teacher), "max_new_tokens": 4, "top_k": 8}
    own |= {"allow_weak_teacher": True} | method
    return settings | {"recipe": "distill", "train": train, "distill": own}


def first_gradient(outcome, step="train"):
    moments = outcome.recipe.step(step).job().checkpoints.at(1).tensors("exp_avg")
    return {name: 10 * moment for name, moment in moments}


@given(st.integers(0, 9), st.integers(1, 12), st.sampled_from([0.5, 1, 3]), st.integers(1, 130))
def test_the_chunked_divergence_is_the_formula(targets, k, temperature, chunk_logits):
    torch.manual_seed(targets)
    own = [torch.randn(shape, requires_grad=True) for shape in ((targets, 5), (12, 5), (12,))]
    taught, tokens, finish = (
        4 * torch.randn(targets, 12),
        torch.randint(12, [targets]),
        Finish(2, 5),
    )
    ids, log_probs = top_tokens(taught, k, temperature)
    function = lambda *columns: divergence_terms(*columns, temperature)  # noqa: E731
    found = reduce_logits(*own, Reduction(function, (ids, log_probs, tokens)), chunk_logits, finish)

    logits = finish(torch.nn.functional.linear(*own)).double()
    p, q = ((x.double() / temperature).softmax(-1) for x in (taught, logits))
    is_top = torch.zeros_like(p).scatter(1, ids, 1)
    kl = (is_top * p * (p / q).log()).sum(1)
    if k < 12:
        rests = [(x * (1 - is_top)).sum(1) for x in (p, q)]
        kl = kl + rests[0] * (rests[0] / rests[1]).log()
    plain = torch.stack([kl, -logits.log_softmax(-1)[range(targets), tokens]], 1).float()
    torch.testing.assert_close(found[:, :2], plain, atol=1e-4, rtol=1e-4)
    slopes = (
        torch.autograd.grad((x * torch.tensor([1, 0.3])).sum(), own) for x in (found[:, :2], plain)
    )
    torch.testing.assert_close(*slopes, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("student", ["llama", "lfm2"])
@pytest.mark.parametrize("whole", ["distill.top_k=100000", "distill.top_k=all"])
@keeping_moments()
def test_with_the_whole_vocabulary_stored_online_and_stock_agree(
    tmp_path, tiny, teacher, student, whole
):
    changes = whole, "distill.temperature=2", "distill.ce_weight=0.25", "train.max_steps=1"
    changes += "train.max_grad_norm=0", "data.eval=null"
    stored, online = (
        carry_out(
            distill_settings(tmp_path / own, tiny(student), teacher),
            *changes,
            f"distill.online={own}",
        )
        for own in ("false", "true")
    )
    assert (stored.computed["teacher"], online.computed["teacher"]) == (7, 0)
    recipe, job = stored.recipe, stored.recipe.step("train").job()
    network, frozen = (recipe.family.read_network(x, "float32") for x in recipe.language_models)
    total, count = 0, 0
    for row in job.examples.select(job.schedule.rows_of(1)):
        ids, places = torch.tensor([row["input_ids"]]), torch.tensor(row["target"]).nonzero()[:, 0]
        logits = network(ids).logits[0, places - 1]
        p = (frozen(ids).logits[0, places - 1, : logits.shape[1]].detach() / 2).softmax(-1)
        total += 4 * (p * (p.log() - (logits / 2).log_softmax(-1))).sum()
        total += 0.25 * torch.nn.functional.cross_entropy(logits, ids[0, places], reduction="sum")
        count += len(places)
    (total / count).backward()
    expected = {name: weight.grad for name, weight in network.named_parameters()}
    for outcome in (stored, online):
        assert outcome.curve("loss") == pytest.approx([total.item() / count], rel=1e-5)
        assert outcome.curve("top_k_mass") == [1]
        assert_same_training(first_gradient(outcome), expected, tolerance=1e-4)


def test_each_model_reads_the_images_its_own_way_and_the_student_nears_it(
    tmp_path, vlm, seeing_teacher
):
    settings = distill_settings(tmp_path, vlm("own:qwen3_vl"), seeing_teacher)
    outcome = carry_out(
        settings, "distill.teacher.max_pixels=4096", "train.epochs=6", "train.learning_rate=1e-2"
    )
    rows = outcome.recipe.rows()["train"]
    assert (rows.column("teacher_tokens") < rows.column("tokens")).any()
    evaluated = outcome.record.step("evaluate")
    assert evaluated.metrics["kl"] < 0.7 * evaluated.metrics["kl_before"]
    assert 0 < evaluated.metrics["top_k_mass"] < 1 and "correct/teacher" in evaluated.metrics
    assert [own["model"] for own in evaluated.scores["models"]] == ["before", "teacher", "after"]
    store = ("--store", settings["store"]["path"])
    assert "text" in invoke("generate", "distill@latest", "Hello", "--max-new-tokens=2", *store)
    assert invoke("export", "distill@latest", tmp_path / "out", *store)["model"]


def test_a_second_student_or_rate_computes_no_teacher_row(tmp_path, tiny, teacher):
    settings = distill_settings(tmp_path, tiny("llama"), teacher, top_k=32)
    plan = steps(invoke("plan", write_config(tmp_path, settings)))["teacher"]
    first = carry_out(settings)
    table = first.recipe.step("teacher").job().table
    assert first.computed["teacher"] == plan["rows_computed"] == 7
    assert size_of(table.entry.folder) == pytest.approx(plan["disk_bytes"], rel=0.2)
    for change in ("train.learning_rate=0.01", f"model.path={tiny('gpt2')}", "distill.ce_weight=1"):
        again = carry_out(settings, change)
        assert (again.computed["teacher"], again.trained) == (0, ["train"])
        assert again.computed["evaluate"] == (
            14 if "model" in change else 7
        )  # none is the teacher's
    other = shutil.copytree(teacher, tmp_path / "other")
    edit_weights(other, lambda weights: weights["model.norm.weight"].mul_(2))
    for change in (f"distill.teacher={other}", "distill.temperature=2", "distill.top_k=4"):
        changed = carry_out(settings, change, until="train")
        assert (changed.computed["teacher"], changed.trained) == (7, ["train"])


def test_under_bfloat16_a_token_takes_200_bytes(tmp_path, tiny, teacher):
    settings = distill_settings(tmp_path, tiny("llama"), teacher, top_k=32)
    job = carry_out(settings, "model.dtype=bfloat16").recipe.step("teacher").job()
    value = job.table[job.examples[0]["key"]]
    assert sum(x.nbytes for x in value.values()) == 194 * sum(job.examples[0]["target"])


@pytest.mark.parametrize("limited", ["model", "distill.teacher"])
def test_a_row_that_one_model_cuts_sooner_is_learned_that_far(tmp_path, tiny, teacher, limited):
    settings = distill_settings(tmp_path, tiny("llama"), teacher)
    write_rows(tmp_path / "long.jsonl", [{"question": "Say.", "answer": "a" * 50}])
    changes = f"data.train={tmp_path}/long.jsonl", "data.eval=null", "data.max_length=60"
    changes += ("distill.teacher.system_prompt=''",)
    outcome = carry_out(settings, *changes, f"{limited}.system_prompt=Be brief.")
    [row] = outcome.recipe.rows()["train"]
    counts = sum(row["target"]), sum(row["teacher_target"])
    assert outcome.curve("target_tokens") == [min(counts)] and 10 < counts[0] <= counts[1] < 50
    assert (counts[0] < counts[1]) == (limited == "model")


@pytest.mark.parametrize("top_k", [8, 0])
def test_the_teacher_writes_the_answers_of_rows_that_have_none(tmp_path, tiny, teacher, top_k):
    settings = distill_settings(tmp_path, tiny("llama"), teacher, answers="teacher", top_k=top_k)
    asked = str(
        write_rows(tmp_path / "asked.jsonl", [{"question": x["question"]} for x in text_rows()])
    )
    settings["data"] = {"train": asked, "eval": asked}
    planned = steps(invoke("plan", write_config(tmp_path, settings)))["teacher"]
    assert planned.get("most_disk_bytes", 0) == (14 * 4 * 68 if top_k else 0)
    outcome = carry_out(settings)
    assert (outcome.computed["answers"], outcome.computed["teacher"]) == (7, 7 if top_k else 0)
    answers = outcome.recipe.step("answers").job().table
    invoke("export", teacher, tmp_path / "stock")
    for row in outcome.recipe.step("train").job().examples.select(slice(2)):
        said = stock_answer(tmp_path / "stock", row["question"], 4)
        assert answers[row["prompt_key"]].items() > {"answer": said, "cut": True}.items()
        assert outcome.recipe.processing.decode(row["input_ids"][row["prompt_length"] :]) == said
    assert outcome.record.step("evaluate").scores["metric"] == ("kl" if top_k else "loss")
    with pytest.raises(
        InputError, match=r"asked.jsonl row 1 is held out, and has no answer to score"
    ):
        carry_out(settings, "evaluate.metric=exact")


def test_a_row_whose_written_answer_is_empty_is_left_out_by_name(tmp_path, tiny, teacher, caplog):
    settings = distill_settings(tmp_path, tiny("llama"), teacher, answers="teacher")
    job = prepared(settings).step("answers").job()
    empty = {"answer": "", "cut": False, "ids": [257]}
    job.table.write({job.examples[2]["key"]: empty}, job.computation.schema)
    outcome = carry_out(settings)
    assert outcome.record.step("answers").metrics["rows_kept"] == 6
    assert "train.jsonl row 3: it is empty" in caplog.text
    assert outcome.record.step("evaluate").scores["left_out"] == 6


def test_another_tokenizer_is_refused_and_its_text_is_learned(tmp_path, tiny, vlm):
    settings = distill_settings(tmp_path, tiny("llama"), vlm("own:qwen3_vl"))
    with pytest.raises(
        InputError, match=r"not the student's.*answers: teacher and distill.top_k: 0"
    ):
        prepared(settings)
    outcome = carry_out(settings, "distill.answers=teacher", "distill.top_k=0")
    assert (
        outcome.trained == ["train"]
        and "correct/teacher" in outcome.record.step("evaluate").metrics
    )


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ({}, "set teacher, or a server"),
        ({"teacher": "a/b", "top_k": 0}, "needs answers: teacher"),
        (
            {"server": {"url": "http://h/v1", "model": "m"}, "top_k": 4},
            "needs the teacher's weights",
        ),
        ({"server": {"url": "h:8000", "model": "m"}}, "should be an address"),
        (
            {"server": {"url": "http://me:secret@h/v1", "model": "m"}},
            "Put the key in VLMFLOW_KEYS",
        ),
        ({"teacher": {"path": "a/b", "max_pixel": 1}}, "Did you mean distill.teacher.max_pixels"),
    ],
)
def test_settings_that_cannot_work_are_refused(method, cause):
    settings = {"recipe": "distill", "model": {"path": "m"}, "data": {"train": "a"}}
    with pytest.raises(InputError, match=cause) as refused:
        build_config(settings | {"distill": method})
    assert "secret" not in str(refused.value)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("strategy", "online"),
    [("ddp", "false"), ("zero2", "true"), ("zero3", "true"), ("fsdp", "false")],
)
def test_two_ranks_equal_one_process(tmp_path, vlm, seeing_teacher, two_ranks, strategy, online):
    def settings(name):
        return distill_settings(tmp_path / name, vlm("own:qwen3_vl"), seeing_teacher)

    changes = "train.global_batch=3", "train.eval_every=epoch"
    expected = carry_out(settings("one"), *changes)
    changes += (f"distill.online={online}",)
    recipe = carry_out(settings("two"), *changes, until="teacher").recipe
    two_ranks.run(ranks.train, settings("two"), *changes, f"compute.strategy={strategy}")
    assert curve(recipe, "loss") == pytest.approx(expected.curve("loss"), rel=2e-3)
    held_out = recipe.step("train").job().curves.read()[-1]["eval"]
    assert held_out["kl"] == pytest.approx(expected.record.step("evaluate").metrics["kl"], rel=2e-3)
    assert_same_training(final_weights(recipe), expected.weights(), starting_weights(recipe), 0.02)
