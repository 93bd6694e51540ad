"""The teacher's answers from a server."""

from itertools import repeat

import pytest

from tests.recipes.test_distill import distill_settings
from tests.support.any_model import stock_answer, text_rows
from tests.support.chat_server import moody_server, transformers_serve
from tests.support.runs import carry_out, retry, write_rows
from tests.support.servers import free_ports
from vlmcore.config.loading import build_config
from vlmcore.errors import RunError
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.repeats import unchanged_since

KEY = "sk-very-secret"
QUESTIONS = [row["question"] for row in text_rows()]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with moody_server() as running:
        yield running


@pytest.fixture
def settings(tmp_path, tiny, server):
    own = {"url": server.url, "model": "large", "concurrency": 3, "retries": 2}
    found = distill_settings(tmp_path, tiny("llama"), None, server=own, top_k=0)
    return found | {"precompute": {"retries": 0}}


def test_answers_are_asked_for_a_few_at_once_tried_again_and_stored(settings, server, tiny):
    server.faults = {QUESTIONS[1]: iter([429]), QUESTIONS[2]: iter([503, 500])}
    settings["distill"]["server"]["revision"] = "v1"
    outcome = carry_out(settings, "model.system_prompt=Be brief.")
    assert len(server.asked) == 7 + 3 and server.busiest == 3
    first, second = (at for at, _, x in server.asked if x["messages"][1]["content"] == QUESTIONS[1])
    assert second - first >= 0.7
    _, authorization, asked = server.asked[0]
    assert authorization == f"Bearer {KEY}" and asked["messages"][0]["content"] == "Be brief."
    assert (asked["model"], asked["max_tokens"], asked["temperature"]) == ("large", 4, 0)
    for row in outcome.recipe.step("train").job().examples:
        learned = outcome.recipe.processing.decode(row["input_ids"][row["prompt_length"] :])
        assert learned == row["question"].upper()
    assert {own["teacher"] for own in outcome.record.step("evaluate").samples} == {
        *map(str.upper, QUESTIONS)
    }
    other = (
        "model.system_prompt=Be brief.",
        f"model.path={tiny('gpt2')}",
        f"distill.server.url={server.url.replace('v1', 'other/v1')}",
    )
    assert carry_out(settings, *other, until="answers").computed == {"answers": 0}
    other = *other, "distill.server.revision=v2"
    assert carry_out(settings, *other, until="answers").computed == {"answers": 7}


def learned(outcome):
    """Each question's answer, and whether it has an end token."""
    processing = outcome.recipe.processing
    answers = {
        row["question"]: row["input_ids"][row["prompt_length"] :]
        for row in outcome.recipe.step("train").job().examples
    }
    return {x: (processing.decode(y), processing.format.end_id in y) for x, y in answers.items()}


def test_without_a_revision_only_the_run_itself_reuses_its_answers(settings, server, tmp_path):
    first = carry_out(settings)
    assert retry(tmp_path / "store", first.record.run).computed["answers"] == 0
    assert unchanged_since(RunInputs.of(build_config(settings))) is None
    server.says = str.lower
    second = carry_out(settings, until="answers")
    assert learned(second) == {x: (x.lower(), True) for x in QUESTIONS}

    del first.record.pins["session"]  # as an earlier release wrote it
    Runs(Store(tmp_path / "store")).save(first.record)
    asked = [retry(tmp_path / "store", first.record.run).computed["answers"] for _ in range(2)]
    assert asked == [7, 0]


def test_only_an_answer_that_stopped_is_learned_with_an_end(settings, server):
    endings = ["abort"], [None, "error"], ["length"], repeat("abort"), ["tool_calls"]
    server.endings = dict(zip(QUESTIONS, map(iter, [*endings, ["content_filter"]]), strict=False))
    changes = "precompute.max_failed_rows=3", "distill.server.revision=v1"
    outcome = carry_out(settings, *changes, until="answers")
    whole = {x: (x.upper(), True) for x in (*QUESTIONS[:2], QUESTIONS[6])}
    assert learned(outcome) == whole | {QUESTIONS[2]: ("SAY", False)}
    assert len(server.asked) == 7 + 1 + 2 + 2
    assert "never finished" in str(outcome.record.step("answers").failed_rows)
    server.endings = {}
    assert carry_out(settings, *changes, until="answers").computed == {"answers": 3}


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (400, r"eval.jsonl row 4: the server refused it|train.jsonl row 4: the server refused it"),
        (401, "Set OPENAI_API_KEY to its key"),
        (404, "Check distill.server: its address"),
        (503, "gave no answer .*503"),
        ("page", "serves OpenAI's API"),
    ],
)
def test_a_failure_says_why_keeps_what_was_paid_for_and_never_shows_the_key(
    settings, server, tmp_path, caplog, capfd, status, cause
):
    server.faults = {QUESTIONS[3]: repeat(status)}
    with pytest.raises(RunError, match=cause) as failure:
        carry_out(settings, "distill.server.concurrency=1")
    stored = (path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(KEY.encode() in content for content in stored)
    assert KEY not in f"{failure.value} {caplog.text} {capfd.readouterr()}"
    server.faults, server.asked = {}, []
    assert carry_out(settings, until="answers").computed == {"answers": 4}
    assert {asked["messages"][0]["content"] for *_, asked in server.asked} == {*QUESTIONS[3:]}


def test_a_server_that_is_not_there_is_named(settings):
    url = f"http://127.0.0.1:{free_ports(1)[0]}/v1"
    with pytest.raises(RunError, match=f"{url} gave no answer .*Check that it is up"):
        carry_out(settings, f"distill.server.url={url}", "distill.server.retries=0")


@pytest.mark.slow
def test_a_real_server_sees_the_images_and_its_weights_give_the_rest(tmp_path, vlm, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    teacher = vlm("own:qwen3_vl")
    settings = distill_settings(tmp_path, vlm("own:qwen2_5_vl"), teacher, max_new_tokens=6)
    rows = [{"image": f"{n}.png", "question": "What is it?"} for n in range(3)]
    settings["data"] = {"train": str(write_rows(tmp_path / "asked.jsonl", rows))}
    with transformers_serve(teacher, tmp_path / "server.log") as url:
        settings["distill"]["server"] = {"url": url, "model": str(teacher)}
        outcome = carry_out(settings)
    table, rows = outcome.recipe.step("answers").job().table, outcome.recipe.rows()["train"]
    found = [table[key] for key in rows.column("prompt_key")]
    expected = [
        stock_answer(teacher, "What is it?", 6, image=tmp_path / f"{n}.png") for n in range(3)
    ]
    assert found == [{"answer": text, "cut": True} for text in expected] and len({*expected}) > 1
    assert outcome.computed["teacher"] == 3 and outcome.trained == ["train"]
