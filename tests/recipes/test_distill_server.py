"""The teacher's answers from a server."""

import json
from itertools import repeat

import numpy as np
import pytest
from PIL import Image

from tests.recipes.test_distill import distill_settings
from tests.support.any_model import stock_answer, text_rows
from tests.support.chat_server import moody_server, transformers_serve
from tests.support.runs import carry_out, retry, write_rows
from tests.support.servers import free_ports
from vlmcore.config.loading import build_config
from vlmcore.data.images import ImageReader
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Image as Picture
from vlmcore.data.rows import Row, Turn
from vlmcore.data.sources import DataFile
from vlmcore.errors import RunError
from vlmcore.steps.server import _image
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.repeats import unchanged_since

KEY = "sk-very-secret"
QUESTIONS = [row["question"] for row in text_rows()]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with moody_server() as running:
        monkeypatch.setenv("VLMFLOW_KEYS", f"http://other=no, {running.url}={KEY}\n")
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
        (401, "Give its key as VLMFLOW_KEYS=http://127.0.0.1:.*=KEY"),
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
    paid = {asked["messages"][0]["content"] for *_, asked in server.asked} - {QUESTIONS[3]}
    server.faults, server.asked = {}, []
    carry_out(settings, until="answers")
    assert {asked["messages"][0]["content"] for *_, asked in server.asked} == {*QUESTIONS} - paid


def test_one_failed_request_loses_no_answer_that_came_after_it(settings, server):
    server.faults, server.pauses = {QUESTIONS[0]: repeat(401)}, {QUESTIONS[0]: 0.5}
    with pytest.raises(RunError):
        carry_out(settings)
    server.faults = {}
    assert carry_out(settings, until="answers").computed == {"answers": 1}


def test_a_rate_limit_is_waited_out(settings, server, monkeypatch):
    waits = []
    monkeypatch.setattr("vlmcore.steps.server.sleep_using_event", lambda _: waits.append)
    del settings["distill"]["server"]["retries"]
    for retry_after, faults in ((None, [429] * 6), ("180", [429])):
        server.retry_after, server.faults = retry_after, {QUESTIONS[0]: iter(faults)}
        assert carry_out(settings, until="answers").computed == {"answers": 7}
    assert waits == [2, 4, 8, 16, 32, 60, 180]


def test_thinking_is_learned_and_a_limit_in_mid_thought_names_its_remedy(settings, server):
    server.thought = "Hm."
    thought = "<think>\nHm.\n</think>\n\n"
    assert learned(carry_out(settings, until="answers")) == {
        x: (thought + x.upper(), True) for x in QUESTIONS
    }
    server.says, server.endings = lambda _: "", {QUESTIONS[0]: repeat("length")}
    with pytest.raises(RunError, match=r"still thinking after 4 tokens. Raise distill.max_new"):
        carry_out(settings)
    off, server.says = {"chat_template_kwargs": {"enable_thinking": False}}, str.upper
    carry_out(settings, f"distill.server.extra_body={json.dumps(off)}", until="answers")
    assert server.asked[-1][2].items() >= off.items()


def test_sampling_is_spelled_out_and_what_a_server_refuses_is_left_out(settings, server):
    carry_out(settings, "distill.answer_temperature=1", until="answers")
    plain = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert server.asked[-1][2].items() >= plain.items()
    server.refuses = {name: f"Unknown parameter: '{name}'." for name in plain}
    server.refuses["max_tokens"] = "'max_tokens' is not supported. Use 'max_completion_tokens'."
    assert carry_out(settings, until="answers").computed == {"answers": 7}
    assert server.asked[-1][2].keys() == {"model", "messages", "seed", "max_completion_tokens"}


def test_a_photo_is_sent_as_a_jpeg_and_a_drawing_without_loss(tmp_path):
    noise = np.random.default_rng(0).normal(128, 6, (1500, 2000, 3)).astype(np.uint8)
    for picture, kind in (
        (Image.fromarray(noise), "jpeg"),
        (Image.new("RGB", (2000, 1500)), "png"),
    ):
        picture.save(tmp_path / "a.png", compress_level=1)
        row = Row((Turn("user", (Picture(str(tmp_path / "a.png")),)),))
        [image] = ImageReader(None, False, 1, ()).read_all(row, Place(DataFile(tmp_path, ""), 1))
        address = _image(image)["image_url"]["url"]
        assert address.startswith(f"data:image/{kind};") and len(address) < 1.3 * 3_000_000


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
