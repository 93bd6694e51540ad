"""Who becomes the champion, with real training and no servers."""

import json
import shutil
from pathlib import Path

import pytest

from tests.soak import subjects
from tests.support.any_model import stock_answer
from tests.support.cli import invoke, write_config
from tests.support.nights import Nights, word_rows
from tests.support.runs import Outcome, carry_out, kto_rows, kto_settings, retry, start, write_rows
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError
from vlmcore.store.files import write_manifest
from vlmcore.store.names import Names
from vlmflow.tasks import promote
from vlmflow.tasks.reporting import publishing
from vlmflow.tasks.reporting.champion_page import headline
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.repeats import unchanged_since
from vlmflow.tasks.runs.run import Run


@pytest.fixture
def nights(tmp_path, terse):
    return Nights(tmp_path, terse, export=str(tmp_path / "served"))


def put_forward(nights, run):
    replayed = Run.put_forward(nights.store, run)
    replayed.in_process = True
    return Outcome(replayed).record


def served(nights, word):
    return stock_answer(nights.folder / "served", f"90 {word}", 3)


def is_unchanged(nights, *overrides):
    inputs = RunInputs.of(build_config(nights.settings, overrides))
    with inputs.recipe.store:
        return bool(unchanged_since(inputs))


def test_a_better_model_is_promoted_a_worse_one_is_not_and_a_rollback_holds(nights):
    first = nights.night("AB")
    assert first.promotion["checks"][0]["against"] == "the starting model"
    assert nights.champion == first.run and served(nights, "D") != "dd"
    second = nights.night("CD")
    assert (nights.champion, served(nights, "D")) == (second.run, "dd")
    assert second.step("promote").rows_computed == 0  # the champion's own run stored its answers

    nights.add("flipped", "ABCD", range(30, 78), shift=1)
    bad = nights.run()
    assert bad.promotion["held_back"] and bad.promotion["champion"] == second.run
    assert bad.promotion["reason"].startswith(f"It is worse than {second.run}.")
    worst = bad.promotion["worse_rows"][0]
    assert worst["before"] == worst["reference"] != worst["now"]
    names = Names(nights.store)
    assert [names.find(f"nightly@{x}").run for x in ("latest", "champion")] == [bad.run, second.run]

    (nights.folder / "inbox/flipped.jsonl").unlink()
    again = nights.run().promotion
    assert not (again["promoted"] or again["held_back"]) and "very model" in again["reason"]

    publishing.roll_back(nights.store, "nightly")
    assert nights.champion == first.run and served(nights, "D") != "dd"
    assert is_unchanged(nights)
    status = invoke("status", second.run, f"--store={nights.store.root}")["promotion"]
    assert status["champion"] == first.run and f"gone to {first.run}" in headline("nightly", status)
    assert "rolled this very model back" in nights.run().promotion["reason"]
    retry(nights.store.root, second.run)
    assert nights.champion == first.run
    assert put_forward(nights, second.run).promotion["promoted"]  # a person may ask again
    publishing.force(nights.store, bad.run)
    history = invoke("status", "nightly@champion", f"--store={nights.store.root}")["history"]
    assert [(x["action"], x["run"], x["forced"]) for x in history] == [
        ("promoted", first.run, False),
        ("promoted", second.run, False),
        ("rolled back", first.run, False),
        ("promoted", second.run, False),
        ("forced", bad.run, True),
    ]
    assert history[1]["before"] == first.run and history[1]["checks"][0]["gain"] == 0.25
    publishing.force(nights.store, first.run)  # which is rejected though it was the first, too
    assert publishing.roll_back(nights.store, "nightly").rejected == {history[0]["model"]}


def test_a_gain_that_costs_a_guarded_skill_is_held_back(tmp_path, terse):
    guard = write_rows(tmp_path / "skill.jsonl", word_rows("H", range(80, 96)))
    nights = Nights(tmp_path, terse, "ABCD", guards=[{"data": str(guard)}])
    first = nights.night("AH")
    assert nights.champion == first.run
    nights.add("harm", "H", range(30, 78), shift=1)
    found = nights.night("BCD").promotion
    outcomes = [(x["on"], x["against"], x["passed"]) for x in found["checks"]]
    assert outcomes == [
        ("the held-out rows", first.run, True),
        ("the guard skill.jsonl", first.run, False),
        ("the guard skill.jsonl", "the starting model", True),
    ]
    assert "skill.jsonl" in found["reason"] and found["worse_rows"][0]["reference"] == "hh"
    assert is_unchanged(nights) and not is_unchanged(nights, "promote.tolerance=1")
    write_rows(guard, word_rows("A", range(80, 96)))
    assert not is_unchanged(nights)
    assert nights.run().promotion["promoted"]


def test_wrong_labels_that_are_held_out_too_do_not_win(nights):
    nights.settings["data"] = {"train": str(nights.folder / "inbox"), "eval_share": 0.25}
    nights.add("good", "AB", range(100, 380, 7))
    first = nights.run()
    nights.add("flipped", "AB", [n for n in range(100, 380) if n % 7 != 2], shift=1)
    on_all, on_known = (found := nights.run().promotion)["checks"]
    assert on_all["outcome"] == "better" and on_known["gain"] < 0
    assert found["held_back"] and nights.champion == first.run


@pytest.mark.parametrize("numbers", [range(100, 140), range(200, 240)], ids=["same", "new"])
def test_labels_that_replace_the_champions_are_not_their_own_judge(nights, numbers):
    nights.settings["data"] = {"train": str(nights.folder / "inbox"), "eval_share": 0.25}
    nights.add("today", "AB", range(100, 140))
    first = nights.run()
    nights.add("today", "AB", numbers, shift=1)
    found = nights.run().promotion
    assert found["checks"][0]["passed"] and found["held_back"] and nights.champion == first.run
    assert "its own correct is 0.000, and was 1.000" in found["reason"]


def test_a_folder_that_production_loads_follows_after_a_trial_names_another(nights):
    for words in ("AB", "CD"):
        nights.night(words)
    trial = nights.folder / "trial"
    assert nights.run("train.max_steps=1", f"promote.export={trial}").is_held_back
    publishing.roll_back(nights.store, "nightly")
    assert served(nights, "D") != "dd" != stock_answer(trial, "90 D", 3)
    trial.unlink()
    nights.night("EF")
    assert served(nights, "E") == "ee" and not trial.exists()


def test_rows_that_trained_the_champion_or_a_removed_model_before_it_do_not_count(nights):
    nights.add("leak", "A", range(80, 88))
    first = nights.night("AB")
    (nights.folder / "inbox/leak.jsonl").unlink()
    second = nights.night("CD", "model.path=nightly@champion")
    assert nights.champion == second.run
    invoke("store", "rm", first.run, f"--store={nights.store.root}")
    [check] = nights.night("EF").promotion["checks"]
    assert (check["against"], check["rows"], check["left_out"]) == (second.run, 56, 8)


@pytest.mark.parametrize("share", [None, 0.3])
def test_a_champion_with_another_template_reads_the_rows_by_its_own(nights, share):
    if share:
        nights.settings["data"] = {"train": str(nights.folder / "inbox"), "eval_share": share}
    first = nights.night("AB", "model.system_prompt=Hi")
    [own] = first.promotion["checks"]
    check = nights.night("CDEF").promotion["checks"][0]
    assert check["against"] == first.run and check["passed"]
    assert check["before"] * check["rows"] == pytest.approx(own["after"] * own["rows"])


def test_under_not_worse_small_losses_do_not_add_up(nights):
    nights.settings["promote"] |= {"when": "not_worse", "tolerance": 0.3}
    first = nights.night("ABCDE")
    verdicts = []
    for words in ("ABCD", "ABC"):
        shutil.rmtree(nights.folder / "inbox")
        checks = nights.night(words).promotion["checks"]
        verdicts.append([(x["against"] == first.run, x["passed"]) for x in checks])
    assert verdicts == [[(True, True)], [(False, True), (True, False)]]


def test_a_run_that_loses_the_race_meets_the_new_champion(nights, monkeypatch):
    nights.add("few", "AB")
    slow, enter = start(nights.settings), promote.enter_decision

    def overtaken(*arguments):
        monkeypatch.setattr(promote, "enter_decision", enter)
        nights.night("CDEF")
        return enter(*arguments)

    monkeypatch.setattr(promote, "enter_decision", overtaken)
    found = Outcome(slow).record.promotion
    assert found["held_back"] and found["checks"][0]["against"] == nights.champion
    assert len(nights.title.history) == 1


def test_a_damaged_champion_is_not_beaten_and_a_damaged_history_is_not_lost(nights):
    first = nights.night("AB")
    (nights.store.root / "champions/nightly/history.json").write_text("{")
    with (Path(first.model) / "model.safetensors").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"x" * 50)
    found = nights.night("CD").promotion
    assert "could not be scored" in found["reason"] and nights.champion == first.run
    assert json.loads((nights.store.root / "champions/nightly/history.json").read_text())


def test_a_pin_called_champion_is_the_first(nights):
    first = nights.night("AB", "promote.when=never")
    assert [step.name for step in first.steps][-1] == "evaluate" and not nights.champion
    pin = {"run": first.run, "model": str(Path(first.model).relative_to(nights.store.root))}
    write_manifest(nights.store.root / "names/nightly@champion", pin)
    assert Names(nights.store).find("nightly@champion").run == first.run
    second = nights.night("CD")
    assert [(x.action, x.run) for x in nights.title.history] == [
        ("pinned", first.run),
        ("promoted", second.run),
    ]
    with pytest.raises(InputError, match=r"promote .* --force"):
        Names(nights.store).pin(first.run, "champion")


def test_a_person_puts_forward_a_run_that_had_no_gate(nights):
    old = nights.night("A", "store.keep=1")
    run = nights.night("BC", "name=nightly-2", "tracking.tags={vlmflow.sweep: nightly-sweep-1}")
    assert put_forward(nights, run.run).promotion["champion"] == nights.champion == run.run
    newer = [nights.run("train.max_steps=1", f"seed={seed}").run for seed in range(3)]
    put_forward(nights, old.run)  # whose `store.keep` no longer holds
    assert all(Names(nights.store).find(own) for own in newer)
    nights.settings |= {"promote": {}, "data": {"train": str(nights.folder / "inbox")}}
    with pytest.raises(InputError, match="--force"):
        put_forward(nights, nights.run().run)


def test_old_nights_go_and_the_champions_stay(nights):
    nights.settings["store"]["keep"] = 2
    champions = [nights.night(words).run for words in ("AB", "CD")]
    for seed in range(4):
        last = nights.run(f"seed={seed}", "train.max_steps=1")
    left = [x["run"] for x in invoke("status", f"--store={nights.store.root}")["runs"]]
    assert left[:2] == champions and left[-1] == last.run and len(left) == 4
    assert len([*nights.store.root.glob("models/*")]) == 4
    assert not [*nights.store.root.rglob("exp_avg*")]
    invoke("store", "gc", "--older-than=0", f"--store={nights.store.root}")
    assert "is nightly@champion" in str(
        invoke("store", "rm", champions[1], f"--store={nights.store.root}", status=2)
    )
    assert publishing.roll_back(nights.store, "nightly@champion").champion.run == champions[0]
    assert served(nights, "A") == "aa"
    with pytest.raises(InputError, match="only champion"):
        publishing.roll_back(nights.store, "nightly")


def test_plan_says_what_a_night_adds_and_that_a_guard_is_too_small(nights):
    nights.add("few", "AB")
    guard = write_rows(nights.folder / "skill.jsonl", word_rows("H", range(80, 96)))
    config = write_config(nights.folder, nights.settings)
    found = invoke("plan", config, f"promote.guards={guard}")
    assert "16 separate rows" in found["steps"][-1]["warnings"][0]
    record = nights.run()
    left = (
        x for e in record.entries if "tables" not in e for x in (nights.store.root / e).rglob("*")
    )
    assert sum(x.stat().st_size for x in left) == pytest.approx(found["night_bytes"], rel=0.2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("promote.guards=[{data: FOLDER/none.jsonl}]", r"guards\[0\].*none.jsonl"),
        ("promote.guards=[{data: FOLDER/inbox}]", "each of its rows is trained on"),
        ("promote.guards=[{data: a.csv, metrik: exact}]", "Did you mean promote.guards.metric"),
        ("promote.guards=[{data: FOLDER/test.jsonl, metric: iou}]", "iou cannot score"),
        ("promote.export=FOLDER/inbox", "not an empty folder"),
        ("name=null", "promote needs a name"),
    ],
)
def test_what_would_fail_the_gate_fails_before_training(nights, change, message):
    with pytest.raises(InputError, match=message):
        nights.night("AB", change.replace("FOLDER", str(nights.folder)))
    assert not [*nights.store.root.glob("models/*/checkpoints")]


def test_margins_are_compared_over_one_starting_model_only(tmp_path, llada, modernbert):
    settings = kto_settings(tmp_path, llada) | {"name": "kto"}
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(20, seed=1)))
    first = carry_out(settings)
    publishing.force(first.recipe.store, first.record.run)
    [check] = carry_out(settings, "seed=1").record.promotion["checks"]
    assert check["before"] == pytest.approx(first.record.step("evaluate").metrics["auc"])
    other = carry_out(settings, f"model.path={modernbert}").record.promotion
    assert other["held_back"] and "only answers can be compared" in other["reason"]


@pytest.mark.parametrize("recipe", ["sft", "monet", "chair_dpo", "distill", "dpo", "grpo"])
def test_each_recipes_champion_has_the_score_of_its_own_run(tmp_path, vlm, recipe):
    settings = getattr(subjects, recipe)(tmp_path, vlm) | {"name": "own"}
    settings["train"] |= {"max_steps": 1}
    settings["compute"] = {"loader_workers": 0}
    first = carry_out(settings, f"store.path={tmp_path}/store")
    publishing.force(first.recipe.store, first.record.run)
    second = carry_out(settings, f"store.path={tmp_path}/store", "train.max_steps=2").record
    [check], scores = second.promotion["checks"], first.record.step("evaluate").scores
    assert check["rows"] and check["before"] == scores["models"][-1]["score"]
    assert second.step("promote").rows_computed == 0
