import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.soak import subjects
from tests.support.chair import chair_settings, preference_rows
from tests.support.cli import invoke
from tests.support.monet import monet_settings
from tests.support.runs import carry_out, kto_rows, kto_settings, write_rows
from tests.support.vision import chat_rows, picture, sft_settings
from vlmcore.config.operation import SWEEP_TAG
from vlmcore.config.registry import RECIPES
from vlmcore.metrics import declared
from vlmcore.steps.train import Train
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.cli.main import app
from vlmflow.tasks.reporting.results import final_metrics
from vlmflow.tasks.runs.failures import describe_rows


@pytest.fixture
def stored(tmp_path):
    """Adds variants of the first release's run to its store."""
    original = Path(__file__).parents[1] / "compatibility/format-1/store"
    runs = Runs(Store(shutil.copytree(original, tmp_path / "store")))

    def add(run, beta=0.1, failed=(), last_loss=0.5, seed=42, **metrics):
        record = runs.load("stored-270f")
        record.run, record.config["elbo_kto"]["beta"], record.config["seed"] = run, beta, seed
        record.step("train").last["loss"] = last_loss
        record.step("evaluate").metrics = metrics or None
        record.step("evaluate").failed_rows = {f"{n}": f"eval.jsonl row {n}: NaN" for n in failed}
        runs.save(record)

    return add


def ranks(tmp_path, *arguments):
    """Each run's rank, or else why it has none, in the order shown."""
    found = invoke("compare", *arguments, "--store", tmp_path / "store")
    return [(run["run"], run["rank"] or run["left_out"]) for run in found["runs"]]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ([], "ca"),
        (["--by=eval/xe"], "ac"),
        (["--by=eval/xe", "--reverse"], "ca"),
        (["--by=eval/margin_undesirable"], "ac"),
        (["--by=eval/margin_abs", "--best=lowest"], "ac"),
    ],
)
def test_the_best_run_is_first(tmp_path, stored, options, order):
    stored("a", 0.1, auc=0.6, xe=0.2, margin_undesirable=-2, margin_abs=1)
    stored("c", 0.3, auc=0.9, xe=0.4, margin_undesirable=-1, margin_abs=2)
    assert ranks(tmp_path, "a", "c", *options) == [(order[0], 1), (order[1], 2)]


@pytest.mark.parametrize(
    ("metric", "message"),
    [("auc", "Did you mean eval/auc?"), ("eval/margin_abs", "--best"), ("eval/new", "--best")],
)
def test_a_metric_or_direction_is_never_guessed(tmp_path, stored, metric, message):
    stored("a", auc=0.6, margin_abs=1, new=1)
    failure = invoke("compare", "a", "--by", metric, "--store", tmp_path / "store", status=2)
    assert message in failure["error"]


def test_runs_that_are_not_comparable_are_named_and_not_ranked(tmp_path, stored):
    stored("a", 0.1, last_loss=0.3, auc=0.6)
    stored("b", 0.2, last_loss=0.1)
    stored("c", 0.3, last_loss=0.2, auc=0.7)
    stored("d", 0.4, last_loss=0.0, auc=0.9, failed=[2], seed=1)
    assert ranks(tmp_path, *"dabc") == [
        *(("c", 1), ("a", 2)),
        *(("d", "was scored on other rows than a"), ("b", "has no eval/auc")),
    ]
    assert ranks(tmp_path, *"dabc", "--by=train/loss") == [
        *(("b", 1), ("c", 2), ("a", 3)),
        ("d", "was scored with another seed than a"),
    ]
    shown = CliRunner().invoke(app, ["compare", "a", "d", f"--store={tmp_path / 'store'}"]).stdout
    assert "cannot be ranked by eval/auc" in shown and "elbo_kto.beta" in shown
    assert "Not ranked: d was scored on other rows than a." in shown


def test_beta_does_not_win_a_ranking_by_lowering_its_own_loss(tmp_path, stored):
    for run, beta, loss in (("a", 0.1, 0.3), ("b", 0.1, 0.2), ("c", 0.5, 0.1)):
        stored(run, beta, last_loss=loss)
    assert ranks(tmp_path, *"abc") == [
        *(("b", 1), ("a", 2)),
        ("c", "was scored with another beta than a"),
    ]


def test_no_other_weight_does_either(tmp_path, vlm):
    settings = subjects.distill(tmp_path, vlm) | {"store": {"path": str(tmp_path / "store")}}
    settings["train"]["max_steps"], settings["data"]["eval"] = 2, None
    changes = "train.learning_rate=1e-4", "train.learning_rate=1e-2", "distill.ce_weight=0.7"
    *alike, other = (carry_out(settings, change).record.run for change in changes)
    found = dict(ranks(tmp_path, *alike, other))
    assert found.pop(other) == f"has other terms or weights in its loss than {alike[0]}"
    assert sorted(found.values()) == [1, 2]
    assert sorted(dict(ranks(tmp_path, *alike, other, "--by=train/loss")).values()) == [1, 2, 3]


def test_a_loss_per_token_ranks_only_models_of_one_vocabulary(tmp_path, vlm):
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), chat_rows()[:1])
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", chat_rows()[1:2]))
    copy = shutil.copytree(vlm("own:qwen3_vl"), tmp_path / "copy")
    changes = "seed=1", f"model.path={copy}", f"model.path={vlm('idefics3')}"
    first, same, other = (carry_out(settings, change).record.run for change in changes)
    found = dict(ranks(tmp_path, first, same, other, "--by=eval/loss"))
    assert found.pop(other) == f"was scored with another tokenizer than {first}"
    assert set(found.values()) <= {1, 2}


def test_rows_are_the_same_in_any_order_and_for_any_model(tmp_path, bert, llada):
    settings, rows = kto_settings(tmp_path, bert, kto_rows(5)), kto_rows(7, seed=1)

    def run(name, held_out, *overrides):
        path = write_rows(tmp_path / f"{name}.jsonl", held_out)
        return carry_out(settings, f"name={name}", f"data.eval={path}", *overrides).record.run

    first, other = run("first", rows[:6]), run("other", rows[1:])
    same = [run("reordered", rows[5::-1]), run("llada", rows[:6], f"model.path={llada}")]
    found = dict(ranks(tmp_path, other, *same, first))
    assert found.pop(other) == f"was scored on other rows than {first}"
    assert set(found.values()) <= {1, 2, 3}


def test_other_images_or_another_judge_are_not_comparable(tmp_path, vlm):
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), chat_rows()[:1])
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", chat_rows()[1:2]))
    settings["sft"]["match"] = "exact"
    changes = "seed=1", "model.max_pixels=4096", "sft.match=boxed"
    first, smaller, boxed = (carry_out(settings, change).record.run for change in changes)
    picture(130, 130, seed=9).save(tmp_path / "0.png")
    repainted = carry_out(settings).record.run
    found = dict(ranks(tmp_path, first, smaller, boxed, repainted))
    assert found[boxed] == f"was scored with another match than {first}"
    assert found[repainted] == f"was scored on other rows than {first}"
    assert {found[first], found[smaller]} <= {1, 2}


@pytest.mark.parametrize("recipe", sorted(set(RECIPES) - {"predict", "evaluate"}))
def test_every_metric_that_a_recipe_reports_is_declared(tmp_path, vlm, bert, recipe):
    settings, *overrides = {
        "elbo_kto": lambda: [kto_settings(tmp_path, bert)],
        "sft": lambda: [
            sft_settings(tmp_path, vlm("own:qwen3_vl_moe")),
            "sft.router_loss_weight=1",
        ],
        "monet": lambda: [monet_settings(tmp_path, vlm("own:qwen3_vl"))],
        "chair_dpo": lambda: [
            chair_settings(tmp_path, vlm("own:qwen3_vl"), preference_rows(3)),
            "chair_dpo.xe_weight=1",
        ],
    }.get(recipe, lambda: [getattr(subjects, recipe)(tmp_path, vlm)])()
    held_out = f"data.eval={settings['data']['train']}"
    metrics = final_metrics(carry_out(settings, held_out, *overrides).record)
    assert "train/loss" in metrics and any(name.startswith("eval/") for name in metrics)
    assert [name for name in metrics if not declared(name)] == []


def test_a_tasks_rows_are_given_as_ranges():
    rows = [{"file": "a.csv", "row": n} for n in (5, 1, 2, 3)] + [{"file": "b.csv", "row": 9}]
    assert describe_rows(rows) == "a.csv rows 1-3, 5; b.csv row 9"


@pytest.mark.parametrize("recipe", sorted(set(RECIPES) - {"predict", "evaluate"}))
def test_a_sweeps_run_is_also_scored_on_rows_that_it_sets_aside(tmp_path, vlm, bert, recipe):
    settings = getattr(subjects, recipe)(tmp_path, vlm if recipe != "elbo_kto" else lambda _: bert)
    settings |= {"tracking": {"tags": {SWEEP_TAG: "a"}}, "store": {"path": str(tmp_path / "store")}}
    settings["train"]["max_steps"] = 1
    outcome = carry_out(settings, f"data.eval={settings['data']['train']}")
    rows, scores = outcome.recipe.rows(), outcome.record.step("evaluate").scores
    assert scores["left_out"] == len(rows["eval"]) == len(rows["train"]) + len(rows["validation"])
    trained = outcome.recipe.steps_of(Train)[-1].job().examples
    assert set(trained.column("row")).isdisjoint(rows["validation"].column("row"))
    assert f"eval/{scores['metric']}/validation" in final_metrics(outcome.record)


def test_a_sweep_is_ranked_by_its_validation_rows(tmp_path, bert):
    settings = kto_settings(tmp_path, bert, kto_rows(40)) | {"tracking": {"tags": {SWEEP_TAG: "a"}}}
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(8, seed=1)))
    for name, change in {
        "a": "seed=1",
        "b": "train.learning_rate=3e-2",
        "c": "data.limit=20",
    }.items():
        carry_out(settings, f"name={name}", change)
    found = invoke("compare", "a", "--store", tmp_path / "store")
    assert found["by"] == "eval/auc/validation"
    assert [run["rank"] for run in found["runs"]] == [1, 2, None]
    assert "was scored on other rows" in found["runs"][2]["left_out"]
