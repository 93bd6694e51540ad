"""`dpo`, against stock models that take one whole conversation at a time."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests.support import ranks
from tests.support.any_model import settings_for
from tests.support.cli import invoke
from tests.support.models import WORDS
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    prepared,
    retry,
    start,
    starting_weights,
    write_rows,
)
from tests.support.vision import write_pictures
from vlmcore.errors import InputError, RunError
from vlmcore.evaluation.evaluator import Trial
from vlmcore.evaluation.own_metric import OwnMetric
from vlmcore.models.probe.reference import in_float32
from vlmflow.tasks import executor

USER, CHOSEN, REJECTED = (
    {"role": r, "content": c}
    for r, c in (("user", "Say it."), ("assistant", "red cat"), ("assistant", "blue"))
)
BYTES = "def reward(answer, row):\n    return sum(answer.encode()) - 10000 * row['weight_of_row']\n"


def bytes_sum(answer):
    return sum(answer.encode())


def pairs(count=7, pictures=()):
    return [
        {"prompt": f"Say {word}.", "chosen": f"{word} cat", "rejected": " ".join(WORDS[: n + 2])}
        | ({"image": pictures[n]} if n < len(pictures) else {})
        for n, word in enumerate(WORDS[:count])
    ]


def dpo_settings(folder, model, rows=None, **method):
    settings = settings_for(folder, model)
    if rows is None:
        sees = any(model.glob("*processor_config.json"))
        write_pictures(folder)
        rows = pairs(pictures=sorted(path.name for path in folder.glob("*.png"))[:3] * sees)
    file = str(write_rows(folder / "pairs.jsonl", rows))
    settings.pop("sft", None)
    train = {"global_batch": 4, "learning_rate": 1e-3, "warmup_steps": 0}
    own = {"recipe": "dpo", "data": {"train": file, "eval": file}, "train": train}
    return settings | own | {"dpo": {"max_new_tokens": 5} | method}


def with_reward(folder, model, code=BYTES, count=6, **method):
    (folder / "own.py").write_text(code)
    rows = [
        {"question": f"Say {word}.", "weight_of_row": n} for n, word in enumerate(WORDS[:count])
    ]
    return dpo_settings(folder, model, rows, reward=f"{folder}/own.py:reward", **method)


@pytest.fixture
def model(request, tiny, vlm):
    return (vlm if ":" in request.param else tiny)(request.param)


def stock_log_probs(recipe, network, row):
    """The chosen answer's and the rejected's."""
    found = []
    for answer in row["answer_ids"]:
        ids = torch.tensor([row["prompt_ids"] + answer])
        inputs = {"input_ids": ids}
        if row["images"]:
            pixels = recipe.processing.collate(ids.tolist(), [row["images"]]).pixels
            inputs |= in_float32(pixels) | {
                "mm_token_type_ids": (ids == recipe.processing.image_id).int()
            }
        [logits] = network(**inputs).logits
        own = logits[-len(answer) - 1 : -1].log_softmax(-1)
        found.append(own[range(len(answer)), answer].sum())
    return torch.stack(found)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("own:qwen3_vl", {}),
        ("llama", {"loss": "ipo", "beta": 0.3}),
        ("lfm2", {"loss": "sigmoid", "sft_weight": 0.5}),
    ],
    indirect=["model"],
)
def test_its_steps_are_those_of_a_plain_loop(tmp_path, model, method):
    settings = dpo_settings(tmp_path, model, **method)
    outcome = carry_out(
        settings, "train.schedule=constant", "train.weight_decay=0", "train.epochs=2"
    )
    recipe, own = outcome.recipe, outcome.recipe.config.dpo.resolved()
    job = recipe.step("train").job()
    policy, reference = (recipe.family.read_network(recipe.source, "float32") for _ in range(2))
    trained = [x for name, x in policy.named_parameters() if name in outcome.weights()]
    optimizer, losses = torch.optim.AdamW(trained, lr=1e-3, weight_decay=0), []
    for step in range(1, job.schedule.steps + 1):
        terms = []
        for row in job.examples.select(job.schedule.rows_of(step)):
            found, lengths = (
                stock_log_probs(recipe, policy, row),
                torch.tensor([*map(len, row["answer_ids"])]),
            )
            d = found - stock_log_probs(recipe, reference, row).detach()
            fall = (-d[0]).clamp(min=0) if own.loss == "dpop" else 0
            loss = -logsigmoid(own.beta * (d[0] - d[1] - 5 * fall))
            if own.loss == "ipo":
                loss = ((d / lengths).diff()[0].neg() - 1 / (2 * own.beta)) ** 2
            terms.append(loss - own.sft_weight * found[0] / lengths[0])
        (loss := torch.stack(terms).mean()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        policy.zero_grad()
        losses.append(loss.item())
    assert outcome.curve("loss") == pytest.approx(losses, rel=2e-3)
    assert outcome.curve("margin_abs")[0] < 1e-4
    evaluated = outcome.record.step("evaluate")
    assert evaluated.metrics["reward_accuracy"] == 1


def test_pairs_show_a_gain_unless_the_chosen_answers_collapse(tmp_path, tiny):
    rows = [
        {
            "prompt": f"{one} {other}",
            "chosen": "the red tall green red tall cat",
            "rejected": "the red tall green red tall dog",
        }
        for one in WORDS[:8]
        for other in WORDS[:3]
    ]
    settings = dpo_settings(tmp_path, tiny("llama"), rows[:12])
    settings["data"]["eval"] = str(write_rows(tmp_path / "new.jsonl", rows[12:]))
    recipe = carry_out(settings, "train.epochs=4", "train.learning_rate=1e-2").recipe
    step = recipe.step("evaluate")
    assert (
        step.results()
        .scores["verdict"]
        .startswith("preference_accuracy on 12 held-out rows: 0.000 before, 1.000 after. A gain")
    )
    [(held_out, values)] = step.trials().values()
    lowered = [{"log_probs": [x - 1000 for x in value["log_probs"]]} for value in values]
    scores = step.evaluator().judge({"after": Trial(held_out, lowered)}).scores
    assert (scores["models"][1]["score"], scores["differences"][0]["outcome"]) == (1, "form")
    assert "became less likely too" in scores["verdict"]


@pytest.mark.parametrize(
    ("rejected", "metric"), [("dog", "correct"), ("It is a cat.", "preference_accuracy")]
)
def test_own_answers_give_the_verdict_if_a_metric_tells_a_pair_apart(
    tmp_path, tiny, rejected, metric
):
    rows = [{"prompt": word, "chosen": "cat", "rejected": rejected} for word in WORDS[:4]]
    settings = dpo_settings(tmp_path, tiny("llama"), rows)
    assert carry_out(settings).record.step("evaluate").scores["metric"] == metric


def test_other_trainers_forms_give_the_same_pair(tmp_path, tiny):
    human, gpt = (
        {"from": who, "value": x["content"]} for who, x in (("human", USER), ("gpt", CHOSEN))
    )
    forms = [
        {"prompt": "Say it.", "chosen": "red cat", "rejected": "blue"},
        {"prompt": [USER], "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"chosen": [USER, CHOSEN], "rejected": [USER, REJECTED]},
        {"instruction": "Say it.", "input": "", "chosen": "red cat", "rejected": "blue"},
        {"conversations": [human], "chosen": gpt, "rejected": {"from": "gpt", "value": "blue"}},
        {"messages": [USER, CHOSEN], "rejected_response": "blue"},
    ]
    recipe = prepared(dpo_settings(tmp_path, tiny("llama"), forms))
    rows = recipe.rows()["train"]
    assert len(rows) == len(forms) and len(set(rows.column("identity"))) == 1
    said = [recipe.processing.tokenizer.decode(ids) for ids in rows[0]["answer_ids"]]
    assert said == ["red cat<|eos_token|>", "blue<|eos_token|>"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Say it.", "answer": "red"}, "no rejected answer. Give chosen and rejected"),
        ({"prompt": "Say it.", "chosen": "red", "rejected": "red"}, "answers are the same"),
        (
            {"prompt": "a", "chosen": "b" * 90 + "c", "rejected": "b" * 91},
            "the same in the 44 tokens",
        ),
        ({"prompt": "a" * 99, "chosen": "b", "rejected": "c"}, "no part of an answer fits"),
    ],
)
def test_a_row_that_is_no_pair_is_rejected_by_name(tmp_path, tiny, row, cause):
    with pytest.raises(InputError, match=cause):
        prepared(dpo_settings(tmp_path, tiny("llama"), [row]), "data.max_length=64")


@pytest.mark.parametrize("model", ["llama", "lfm2"], indirect=True)
def test_a_reward_makes_pairs_of_the_best_and_worst_samples(tmp_path, model):
    settings = with_reward(tmp_path, model)
    outcome = carry_out(settings, "train.eval_every=1")
    assert outcome.computed == {"sample": 6, "score": 6, "reference": 6, "evaluate": 12}
    samples = outcome.recipe.step("sample").job().table
    for row in outcome.recipe.step("train").job().examples:
        drawn = samples[row["prompt_key"]]["answers"]
        assert len(set(drawn)) == 4 and row["answers"] == [
            max(drawn, key=bytes_sum),
            min(drawn, key=bytes_sum),
        ]
    scored, evaluated = (outcome.record.step(name) for name in ("score", "evaluate"))
    assert -100 > scored.metrics["score_chosen"] > scored.metrics["score_rejected"]
    lengths = [bytes_sum(own["after"]) for own in evaluated.samples]
    assert evaluated.metrics["score"] == pytest.approx(sum(lengths) / 6 - 25000)
    assert {"score_before", "reward_accuracy"} < evaluated.metrics.keys()

    alone = with_reward(tmp_path / "..", model, count=2) | {"store": {"path": str(tmp_path / "b")}}
    job = carry_out(alone, until="sample").recipe.step("sample").job()
    assert all(job.table[key] == samples[key] for key in job.examples.column("key"))
    assert (
        invoke("generate", "dpo@latest", "Say it.", "--store", settings["store"]["path"])["text"]
        is not None
    )


def test_only_what_a_change_affects_is_computed(tmp_path, tiny):
    settings = with_reward(tmp_path, tiny("llama"))
    carry_out(settings, until="reference")
    nothing = {"sample": 0, "score": 0, "reference": 0}
    assert (
        carry_out(settings, "dpo.beta=0.5", "dpo.loss=ipo", until="reference").computed == nothing
    )
    carry_out(settings, until="train")
    (tmp_path / "own.py").write_text(BYTES.replace("return", "return answer[0] and 2 *"))
    rescaled = carry_out(settings, until="train")
    assert (rescaled.computed, rescaled.trained) == (nothing | {"score": 6}, [])
    assert carry_out(settings, "dpo.answers=2", until="score").computed == {"sample": 0, "score": 6}


def test_rows_that_tie_are_left_out_and_counted(tmp_path, tiny):
    code = (
        "def reward(answer, row):\n    return sum(answer.encode()) * (row['weight_of_row'] > 1)\n"
    )
    outcome = carry_out(with_reward(tmp_path, tiny("llama"), code), until="train")
    metrics = outcome.record.step("score").metrics
    assert (metrics["rows_kept"], metrics["tie_share"]) == (4, pytest.approx(1 / 3))
    held_out = write_rows(tmp_path / "tied.jsonl", [{"question": "Hi.", "weight_of_row": 0}])
    changes = f"data.eval={held_out}", "train.eval_every=epoch"
    with pytest.raises(InputError, match="tie in all held-out rows"):
        carry_out(with_reward(tmp_path, tiny("llama"), code), *changes)
    rows = [{"question": word, "answer": "never said"} for word in WORDS[:3]]
    with pytest.raises(InputError, match=r"tie in all 3 rows.*dpo.answers"):
        carry_out(dpo_settings(tmp_path, tiny("llama"), rows, reward="contains"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero, at line 5"),
        ("__import__('re').match('(a+)+b', 'a' * 99)", "it did not return in 1 s"),
        ("os._exit(3)", "its process ended, with status 3"),
        ("return float('nan')", "it returned 'nan', and not a finite number"),
    ],
)
def test_a_rewards_fault_names_its_row_and_fails_that_shard_alone(tmp_path, tiny, fault, cause):
    code = (
        "import os\ndef reward(answer, row):\n    print(answer)\n"
        f"    if row['weight_of_row'] == 3 and not os.path.exists({str(tmp_path / 'mended')!r}):\n"
        f"        {fault}\n    return sum(answer.encode())\n"
    )
    changes = "precompute.shard_rows=2", "precompute.retries=0", "compute.function_seconds=1"
    run = start(settings := with_reward(tmp_path, tiny("llama"), code), *changes, until="score")
    with pytest.raises(
        RunError, match=f"score/0001 failed: .*pairs.jsonl row 4: dpo.reward failed: {cause}"
    ):
        executor.carry_out(run)
    states = [x["state"] for name, x in run.runs.tasks(run.record).items() if "score" in name]
    assert states == ["completed", "failed", "completed"]
    (tmp_path / "mended").touch()
    assert retry(run.store.root, run.record.run, task="score/0001").computed["score"] == 1
    assert carry_out(settings, until="score").computed["score"] == 0


def test_a_row_that_a_reward_fails_on_may_be_left_out(tmp_path, tiny):
    code = (
        "def reward(answer, row):\n    return sum(answer.encode()) / (row['weight_of_row'] - 3)\n"
    )
    outcome = carry_out(
        with_reward(tmp_path, tiny("llama"), code), "precompute.max_failed_rows=1", "data.eval=null"
    )
    assert sorted(outcome.recipe.step("train").job().examples.column("row")) == [1, 2, 3, 5, 6]


def test_a_function_may_give_any_librarys_number():
    code = b"import numpy\ndef f(answer, row):\n    return eval(answer)\n"
    own = OwnMetric("dpo.reward", "own.py", "f", code, 60, is_share=False)
    given = [
        "numpy.bool_(1)",
        "numpy.float32(0.5)",
        "True",
        "__import__('fractions').Fraction(1, 4)",
    ]
    assert [own(answer, {})[0] for answer in given] == [1, 0.5, 1, 0.25]


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("model", "strategy"),
    [("own:qwen3_vl", "zero3"), ("own:qwen3_vl", "ddp"), ("llama", "zero2"), ("lfm2", "fsdp")],
    indirect=["model"],
)
def test_two_ranks_equal_one_process(tmp_path, two_ranks, model, strategy):
    changes = "train.global_batch=3", "train.eval_every=3", "dpo.sft_weight=0.2"
    expected = carry_out(dpo_settings(tmp_path / "one", model), *changes, until="train")
    settings = dpo_settings(tmp_path / "two", model)
    recipe = carry_out(settings, *changes, until="reference").recipe
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}")
    assert curve(recipe, "loss") == pytest.approx(expected.curve("loss"), rel=2e-3)
    assert curve(recipe, "dpo_loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    held_out = (
        own.step("train").job().curves.read()[-1]["eval"] for own in (recipe, expected.recipe)
    )
    assert next(held_out) == pytest.approx(next(held_out), abs=2e-3)
    assert_same_training(final_weights(recipe), expected.weights(), starting_weights(recipe), 0.02)
