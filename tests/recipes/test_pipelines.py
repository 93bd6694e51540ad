"""`stages`: recipes in a chain, as one run."""

import pytest
from ruamel.yaml import YAML

from tests.promotion.test_gate import is_unchanged
from tests.support.cli import invoke, steps, write_config
from tests.support.nights import Nights, word_rows
from tests.support.runs import carry_out, retry, write_rows
from vlmcore.config.grid import load_sweep
from vlmcore.config.loading import build_config, load_config, stages_of
from vlmcore.errors import InputError, RunError
from vlmcore.store.runs import Runs
from vlmflow.deployments.forms import as_parameters
from vlmflow.tasks.runs.allowed import named_by

BARE = {"model": {"path": "a/b"}, "data": {"train": "a.csv"}}
PREDICT = {"recipe": "predict", "data": {"eval": "b.csv"}, "predict": {"out": "a.csv"}}


@pytest.fixture
def nights(tmp_path, terse):
    """A teacher that learns four words, and a student that has only their prompts."""
    found = Nights(tmp_path, terse)
    found.add("labels", "ABCD")
    asked = [{"question": row["question"]} for row in word_rows("ABCD", range(30, 46))]
    method = {"teacher": "@teacher", "answers": "teacher", "max_new_tokens": 3, "top_k": "all"}
    student = {"data": {"train": str(write_rows(tmp_path / "asked.jsonl", asked))}}
    found.alone = dict(found.settings)
    found.settings["stages"] = [
        {"name": "teacher"},
        student | {"recipe": "distill", "distill": method},
    ]
    return found


def test_a_teacher_and_its_student_are_one_run_and_a_late_change_repeats_nothing(nights):
    config = write_config(nights.folder, nights.settings)
    planned = steps(invoke("plan", config))
    assert planned["teacher.train"]["steps"] == 100 and "@teacher" in planned["answers"]["why"]
    first = carry_out(nights.settings)
    assert first.trained == ["teacher.train", "train"] and nights.champion == first.record.run
    report = invoke("status", "nightly@champion", f"--store={nights.store.root}")
    assert (report["recipe"], report["result"]["after"]) == ("distill", 0.5)
    assert report["model"] == steps(report)["train"]["output"]
    assert report["other_rows"]["teacher"]["rows"]["train"] == 64
    assert {own["action"] for own in invoke("plan", config)["steps"]} == {"reuse"}
    assert is_unchanged(nights)

    late = carry_out(nights.settings, "stages.distill.train.max_steps=1")
    assert late.trained == ["train"] and sum(late.computed.values()) == late.computed["evaluate"]
    assert late.record.is_held_back
    alone = carry_out(nights.alone, "name=other")
    assert alone.trained == [] and alone.record.model == first.record.step("teacher.train").output
    carry_out(nights.settings)
    nights.add("more", "E")  # which only the first stage reads
    assert not is_unchanged(nights)


def test_bad_input_in_the_last_stage_fails_before_the_first_trains(nights):
    write_rows(nights.folder / "asked.jsonl", [{"question": ""}])
    with pytest.raises(InputError, match=r"asked.jsonl row 1"):
        nights.run()
    write_rows(nights.folder / "inbox/labels.jsonl", [{"question": "No answer?"}])
    with pytest.raises(InputError, match=r"^teacher: data.train"):
        nights.run()
    assert not [*nights.store.root.glob("models/*/checkpoints")]


def test_a_pipeline_stops_after_a_stage_and_a_shard_of_any_is_run_alone(nights, monkeypatch):
    stopped = carry_out(nights.settings, until="teacher").record
    assert stopped.step("teacher.evaluate").state == "completed" and not stopped.model
    with monkeypatch.context() as changed:
        changed.setattr("vlmcore.recipes.distill.teacher.HeadInputs.compute_pack", None)
        with pytest.raises(RunError, match="teacher/0000 failed"):
            retry(nights.store.root, stopped.run, "precompute.retries=0")
    for task in ("teacher/0000", "teacher.evaluate/0000"):
        assert retry(nights.store.root, stopped.run, task=task).record.outcome == "unfinished"
    finished = retry(nights.store.root, stopped.run, "compute.pack_tokens=512")
    assert finished.trained == ["train"] and finished.record.promotion["promoted"]
    assert Runs(nights.store).latest("nightly").run == stopped.run


def test_sft_then_dpo_goes_on_with_the_adapter_and_knows_what_each_stage_trained_on(nights):
    nights.add("leak", "A", range(80, 88))
    pairs = [
        {"prompt": row["question"], "chosen": row["answer"], "rejected": "no"}
        for row in word_rows("ABCD", range(30, 34))
    ]
    held_out = [
        pair | {"prompt": row["question"], "chosen": row["answer"]}
        for row in word_rows("ABCD", range(80, 88))
        for pair in pairs[:1]
    ]
    data = {
        name: str(write_rows(nights.folder / f"pairs-{name}.jsonl", rows))
        for name, rows in (("train", pairs), ("eval", held_out))
    }
    dpo = {"recipe": "dpo", "model": {"path": "@sft"}, "data": data, "dpo": {"max_new_tokens": 3}}
    dpo["train"] = {"max_steps": 2, "learning_rate": 1e-6, "lora": {"same_adapter": True}}
    sft = {"train": {"lora": {"r": 16}, "learning_rate": 5e-3}}
    nights.settings["stages"] = [sft, dpo]
    record = nights.run()
    assert record.source["overlays"] == [record.step("sft.train").output]
    assert record.scoring.scores["left_out"] == 8
    [check] = record.promotion["checks"]  # over both stages, though the last adds nothing
    assert (check["against"], check["before"], check["passed"]) == ("the starting model", 0, True)


def test_a_retry_never_builds_on_a_model_that_an_edit_has_outdated(nights):
    (file := nights.folder / "own.py").write_text("def score(answer, row):\n    return 1\n")
    first = {"train": {"max_steps": 1}, "evaluate": {"metric": f"{file}:score"}}
    nights.settings["stages"] = [first, {"name": "more", "model": {"path": "@sft"}}]
    run = carry_out(nights.settings, until="prepare").record.run
    file.write_text("def score(answer, row):\n    return 0\n")
    with pytest.raises(InputError, match=r"stages.sft.evaluate.metric has changed"):
        retry(nights.store.root, run)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_teacher_keeps_the_system_prompt_that_it_was_trained_under(nights, lora):
    teacher, student = nights.settings["stages"]
    teacher |= {"model": {"system_prompt": "Teach"}, "train": {"max_steps": 1, "lora": lora}}
    student["model"] = {"system_prompt": "Learn"}
    recipe = carry_out(nights.settings, until="prepare").recipe
    template = recipe.encoder.teacher.processing.format.chat.template
    assert "Teach" in template and "Learn" not in template


def test_a_stage_may_only_evaluate(nights):
    scoring = {"recipe": "evaluate", "evaluate": {"models": "@sft", "max_new_tokens": 3}}
    nights.settings |= {"stages": [{}, scoring]}
    del nights.settings["promote"]
    assert [x["score"] for x in nights.run().scoring.scores["models"]] == [0, 0.5]


def test_top_level_sections_are_defaults_and_a_dump_reads_back(tmp_path):
    settings = BARE | {"name": "p", "train": {"epochs": 2, "lora": {"r": 4}}, "dpo": {"beta": 0.3}}
    settings["stages"] = [
        {"recipe": "sft", "train": {"lora": {"alpha": 7}}, "evaluate": {"metric": "own.py:score"}},
        {"recipe": "dpo", "model": {"path": "@sft"}, "train": {"lora": None}},
    ]
    YAML().dump(settings, path := tmp_path / "run.yaml")
    config = load_config(path, ["train.epochs=5", "stages.sft.seed=1", "compute.devices=2"])
    first = stages_of(config)["sft"]
    assert (first.train.lora.r, first.train.lora.alpha, config.train.lora) == (4, 7, None)
    assert (first.train.epochs, config.train.epochs, first.seed, config.seed) == (5, 5, 1, 42)
    assert (config.dpo.beta, first.compute.devices) == (0.3, 2)
    assert first.data.train == [str(tmp_path / "a.csv")]
    assert build_config(as_parameters(config) | {"recipe": "dpo"}) == config
    assert named_by(config) == {"stages.sft.evaluate.metric": str(tmp_path / "own.py")}
    swept = load_sweep(path, ["stages.dpo.dpo.beta=0.1,0.2"]).configs
    assert [own.name for own in swept] == ["p-beta-0.1", "p-beta-0.2"]


@pytest.mark.parametrize(
    ("more", "override", "message"),
    [
        ({"stages": "sft"}, None, "should be a list"),
        ({"stages": [{"recipe": "sft"}] * 2}, None, r"stages\[1\]: give it a `name`"),
        ({"stages": [{"recipe": "sft", "compute": {}}]}, None, "compute is the whole run's"),
        ({"stages": [{"recipe": "sft", "model": {"path": "@sft"}}]}, None, "no earlier stage"),
        ({"stages": [{"recipe": "sft"}], "dpo": {}}, None, "stages.sft: dpo: unknown key"),
        ({"stages": [{"name": "a"}]}, None, "stages.a: recipe: missing"),
        ({"stages": [{"recipe": "sft"}]}, "stages.0.seed=1", "with one of sft"),
        ({"stages": [{"recipe": "sft", "seed": 1}]}, "seed=2", "Write stages.sft.seed"),
        ({"stages": [{"recipe": "sft"}, {"recipe": "evaluate"}]}, "promote.when=never", "trains"),
        ({"stages": [PREDICT, {"recipe": "sft"}]}, None, "a.csv, which predict writes"),
    ],
)
def test_a_mistake_names_its_stage(more, override, message):
    with pytest.raises(InputError, match=message):
        build_config(BARE | more, [override] if override else [])
