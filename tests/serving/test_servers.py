"""A server in a model's place."""

import json

import pytest

from tests.support.chat_server import moody_server
from tests.support.cli import invoke
from tests.support.nights import Nights, word_rows
from tests.support.runs import carry_out, prepared, write_rows
from tests.support.vision import picture
from vlmcore.config.loading import build_config
from vlmcore.config.server import Server
from vlmcore.errors import InputError, RunError
from vlmflow.tasks.runs.allowed import named_by


@pytest.fixture
def server(monkeypatch):
    """It knows the letters of A, B and C."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    with moody_server() as running:
        running.says = lambda text: text[-1].lower() * 2 if text[-1] in "ABC" else "no"
        running.name = f"{running.url}#large"
        yield running


def evaluation(nights, first, *others, **own):
    settings = {"recipe": "evaluate", "model": {"path": first}, "store": nights.settings["store"]}
    settings["data"] = {"eval": nights.settings["data"]["eval"]}
    return settings | {"evaluate": {"models": [*others], **own}}


def test_what_was_trained_is_set_against_what_is_served(tmp_path, terse, server):
    nights = Nights(tmp_path, terse)
    nights.night("AB")
    with moody_server() as other:  # which has the same name for other weights
        settings = evaluation(nights, "nightly@champion", server.name, f"{other.url}#large")
        step = carry_out(settings).record.scoring
    assert [model["score"] for model in step.scores["models"]][:2] == [0.25, 0.375]
    assert step.scores["models"][2]["score"] != 0.375
    assert step.scores["differences"][0]["rows_better"] == 8
    assert {authorization for _, authorization, _ in server.asked} == {"Bearer none"}
    assert "max_tokens" not in server.asked[0][2]
    assert named_by(build_config(settings))["evaluate.models[0]"] == server.url


def test_a_servers_boxes_have_the_units_of_the_model_beside_it(tmp_path, vlm, server):
    picture(224, 112).save(tmp_path / "b.png")
    row = {"image": "b.png", "question": "Where?", "answer": "[0, 0, 112, 28]"}
    settings = {"recipe": "evaluate", "model": {"path": server.name}}
    settings["data"] = {"eval": str(write_rows(tmp_path / "rows.jsonl", [row])), "boxes": "pixels"}
    settings["evaluate"] = {"models": str(vlm("own:qwen3_vl")), "metric": "iou"}
    [found] = prepared(settings).prepared["eval"].examples
    assert found["answer"] == found["answer_1"] == "[0, 0, 500, 250]"


@pytest.mark.parametrize("key", ["teacher", "server"])
def test_a_server_that_is_named_by_its_address_takes_more_settings(key):
    settings = {"recipe": "distill", "model": {"path": "a/b"}, "data": {"train": "a.csv"}}
    settings["distill"] = {key: "http://gpu-1/v1#large"}
    found = build_config(settings, ["distill.server.concurrency=2"]).distill.server
    assert (found.url, found.model, found.concurrency) == ("http://gpu-1/v1", "large", 2)


def test_a_server_alone_predicts_and_generates(tmp_path, server):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "1 A"}, {"question": "2 H"}])
    settings = {"recipe": "predict", "model": {"path": server.name, "system_prompt": "Hi"}}
    settings |= {"data": {"eval": str(rows)}, "predict": {"out": str(tmp_path / "out.jsonl")}}
    carry_out(settings)
    written = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["prediction"] for row in written] == ["aa", "no"]
    assert server.asked[0][2]["messages"][0] == {"role": "system", "content": "Hi"}
    assert invoke("generate", server.name, "3 C", "--temperature=0.5")["text"] == "cc"
    assert server.asked[-1][2]["temperature"] == 0.5

    (schema := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with pytest.raises(RunError, match=r"does not fit the schema.*may not obey response_format"):
        carry_out(settings, f"predict.schema={schema}", "precompute.retries=0")
    assert server.asked[-1][2]["response_format"]["json_schema"]["schema"] == {"type": "integer"}


def test_a_guard_may_hold_the_model_to_a_servers_score(tmp_path, terse, server):
    guard = write_rows(tmp_path / "skill.jsonl", word_rows("C", range(80, 96)))
    nights = Nights(tmp_path, terse, guards=[{"data": str(guard), "baseline": server.name}])
    assert f"worse than {server.name}" in nights.night("AB").promotion["reason"]
    assert nights.night("C").promotion["promoted"]


def test_dpo_ranks_a_servers_samples_and_distill_takes_its_name(tmp_path, terse, server):
    nights, said = Nights(tmp_path, terse, when="never"), iter(["aa", "no"] * 100)
    nights.add("few", "A", range(10, 14))
    settings = {key: x for key, x in nights.settings.items() if key != "sft"}
    few = "train.max_steps=1", "data.eval=null"
    taught = carry_out(settings | {"recipe": "distill", "distill": {"teacher": server.name}}, *few)
    assert taught.computed["answers"] == 4
    server.says, server.asked = lambda _: next(said), []
    own = {"reward": "exact", "answers": 2, "server": server.name}
    one = "dpo.server={url: " + server.url + ", model: large, concurrency: 1}"
    outcome = carry_out(settings | {"recipe": "dpo", "dpo": own}, *few, one)
    assert len({asked["seed"] for *_, asked in server.asked}) == 8
    for row in outcome.recipe.step("train").job().examples:
        assert [*map(outcome.recipe.processing.decode, row["answer_ids"])] == ["aa", "no"]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "sk-openai"),
        ("http://api.openai.com/v1", ""),
        ("http://GPU-1:8000/v1", "a=b"),
        ("http://gpu-1:8001/v1", ""),
        ("http://gpu-1/v1", ""),
        ("https://llm.example:443/x/v1", "c"),
    ],
)
def test_a_key_goes_only_to_its_own_server(monkeypatch, url, key):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    monkeypatch.setenv("VLMFLOW_KEYS", "http://gpu-1:8000/v1=a=b, https://llm.example=c")
    assert Server(url=url, model="m").key == key


@pytest.mark.parametrize(
    ("recipe", "path", "message"),
    [
        ("evaluate", "http://127.0.0.1:1/v1", "should end in the server's name"),
        ("evaluate", "http://me:secret@127.0.0.1:1/v1#m", "Put the key in VLMFLOW_KEYS"),
        ("sft", "http://127.0.0.1:1/v1#m", "can only answer"),
    ],
)
def test_a_server_that_cannot_serve_is_refused(tmp_path, recipe, path, message):
    rows = {
        "eval" if recipe == "evaluate" else "train": str(write_rows(tmp_path / "a.jsonl", [{}]))
    }
    with pytest.raises(InputError, match=message) as refused:
        carry_out({"recipe": recipe, "model": {"path": path}, "data": rows})
    assert "secret" not in str(refused.value)
