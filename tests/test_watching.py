"""What `plan`, a run's lines and the lists say."""

import logging
import re
from importlib.metadata import version

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from tests.support.any_model import settings_for
from tests.support.cli import invoke, report, steps, write_config
from tests.support.runs import carry_out, prepared, trainer
from vlmcore.config.foreign_keys import HINTS
from vlmcore.config.loading import _keys, build_config, load_config
from vlmcore.errors import InputError
from vlmcore.hardware import Hardware
from vlmcore.recipes.sft.config import SftConfig
from vlmcore.steps.planning import plan_steps
from vlmflow.cli.main import app
from vlmflow.cli.terminal import out
from vlmflow.tasks.reporting.curve_copies import curve_copies


@pytest.fixture
def settings(tmp_path, tiny):
    return settings_for(tmp_path, tiny("llama")) | {"store": {}, "name": "mine"}


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setattr(out, "_width", 200)


def printed(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return " ".join(done.stdout.split())


def warnings_of(settings, *changes, devices=1):
    return " ".join(
        plan_steps(prepared(settings, *changes), Hardware(devices, 2**36))[1]["warnings"]
    )


def test_plan_says_what_will_train(tmp_path, settings):
    config, changes = write_config(tmp_path, settings), ("train.lora.r=16", "train.epochs=2")
    training = steps(invoke("plan", config, *changes))["train"]["training"]
    weights = carry_out(settings, *changes).weights().values()
    assert training["trainable_parameters"] == sum(weight.numel() for weight in weights)
    assert (training["method"], training["epochs"]) == ("LoRA (r 16, alpha 32)", 2)
    tokens = prepared(settings).rows()["train"].column("tokens")
    assert (training["lengths"]["min"], training["lengths"]["max"]) == (min(tokens), max(tokens))
    assert "full fine-tuning" in printed("plan", config) and "at a rate of 0.001" in printed(
        "plan", config
    )


def test_plan_warns_of_likely_mistakes_and_of_nothing_else(settings):
    for sound in (
        (),
        ("train.lora.r=16",),
        ("train.lora={r: 8, alpha: 16}",),
        ("train.lora.r=64",),
        ("train.lora.r=16", "train.learning_rate=null"),
    ):
        assert warnings_of(settings, *sound, devices=3) == ""
    assert "LoRA learns little" in warnings_of(
        settings, "train.lora.r=16", "train.learning_rate=1e-6"
    )
    assert "5 of the 8 would be idle" in warnings_of(settings, devices=8)
    onward = f"model.path={carry_out(settings, 'train.lora.r=16').record.model}"
    assert "starts from a LoRA adapter" in warnings_of(settings, onward)
    assert warnings_of(settings, onward, "train.lora.same_adapter=true") == ""


def test_the_advice_on_memory_leaves_out_what_is_on(settings):
    def savings(devices, *changes):
        return (
            prepared(settings, *changes)
            .step("train")
            .choose_compute(Hardware(devices, 2**36))
            .savings()
        )

    assert len(savings(2)) == 3 and "compute.strategy=zero3" not in savings(1)
    on = "compute.activation_checkpointing=true", "compute.offload=true", "compute.strategy=fsdp"
    assert savings(2, *on) == []


def test_lines_give_each_steps_figures_and_each_evaluation(settings, caplog):
    caplog.set_level(logging.INFO, "vlmcore")
    recipe = prepared(settings, "train.epochs=2", "train.log_every=4", "train.eval_every=epoch")
    logging.getLogger("vlmcore.train.loop").addHandler(caplog.handler)
    trainer(recipe).train()
    lines = list(dict.fromkeys(caplog.messages))
    losses = [x["train"]["loss"] for x in recipe.step("train").job().curves.read() if "train" in x]
    assert [re.match(r"train: step (\d)/6", line)[1] for line in lines] == list("13466")
    assert lines[2].startswith(
        f"train: step 4/6, epoch 1.33, loss {sum(losses[1:4]) / 3:.4f}, rate 5.00e-04, gradient"
    )
    assert "epoch 1.00, held out: loss" in lines[1]


def test_lists_and_the_end_of_a_run_name_what_matters(settings, tiny):
    record = carry_out(settings).record
    before, after = (record.scoring.metrics[name] for name in ("loss_before", "loss"))
    assert f"held out before after change loss {before:.4f} {after:.4f}" in printed(
        "status", "mine@latest"
    )
    [run] = invoke("status")["runs"]
    [model] = (entry for entry in invoke("store", "ls")["entries"] if entry["kind"] == "models")
    assert (run["name"], run["base"], run["metric"]["name"]) == (
        "mine",
        tiny("llama").name,
        "correct",
    )
    assert run["bytes"] == model["bytes"] and model["made_by"]["run"] == record.run
    for words in (f"{record.run}, mine@latest", f"{tiny('llama').name}, correct 0.000, 0:0"):
        assert words in printed("store", "ls")
    assert printed("--version") == f"vlmflow {version('vlmflow')}"


def test_rm_takes_one_run_and_leaves_what_others_need(settings, home):
    first = carry_out(settings, "train.lora.r=2", "train.save_every=2")
    checkpoints = first.recipe.step("train").job().checkpoints
    second = carry_out(
        settings, f"model.path={checkpoints.at(2).folder}", "train.lora.r=2", "name=later"
    )
    other = carry_out(settings, "seed=1").record
    assert invoke("store", "rm", "mine@latest", "--dry-run")["models"] and invoke(
        "status", other.run
    )
    invoke("pin", other.run, "v1")
    assert "is pinned" in invoke("store", "rm", other.run, status=2)["error"]
    invoke("unpin", "mine@v1")
    assert [x["name"] for x in invoke("store", "rm", "mine@latest")["models"]] == [other.run]
    assert invoke("status", "mine@latest")["run"] == first.record.run
    assert "in use" in invoke("store", "rm", first.record.run, "--checkpoints", status=2)["error"]
    first.recipe.store.close()
    invoke("store", "rm", first.record.run, "--checkpoints")
    assert [checkpoint.step for checkpoint in checkpoints.all()] == [2]
    assert carry_out(settings, "train.lora.r=2", "train.save_every=2").trained == []
    invoke("store", "rm", first.record.run), invoke("store", "rm", "mine@latest")
    assert [run["run"] for run in invoke("status")["runs"]] == [second.record.run]
    assert "text" in invoke("generate", "later@latest", "Hi", "--max-new-tokens=2")
    assert invoke("store", "verify")["damaged"] == []


def test_a_run_without_its_checkpoints_is_still_the_longest(settings):
    real = carry_out(settings).record
    invoke("store", "rm", real.run, "--checkpoints")
    carry_out(settings, "train.max_steps=1")
    assert invoke("store", "gc", "--older-than=0")["models"] == []


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("train.logging_steps", "train.log_every"),
        ("train.per_device_train_batch_size", "train.global_batch"),
        ("train.gradient_checkpointing", "compute.activation_checkpointing"),
        ("cutoff_len", "data.max_length"),
        ("train.packing", "Take it out"),
    ],
)
def test_another_trainers_key_gets_its_hint_and_an_override_the_blame(
    tmp_path, settings, key, hint
):
    with pytest.raises(InputError, match=f"^overrides: {key}: unknown key. .*{hint}"):
        load_config(write_config(tmp_path, settings), [f"{key}=1"])
    with pytest.raises(InputError, match=r"^config: train\.epoch: "):
        build_config(settings | {"train": {"epoch": 1}}, ["train.epochs=1"])


def test_each_hint_names_settings_that_exist():
    named = {key for hint in HINTS.values() for key in re.findall(r"\b[a-z]+(?:\.[a-z_]+)+", hint)}
    assert len(named) > 30 and named <= set(_keys(SftConfig))


def test_tensorboard_gets_each_point_once_across_attempts(tmp_path, settings):
    outcome = carry_out(settings, "tracking.also=tensorboard", "train.eval_every=epoch")
    for _ in range(2):
        [copy] = curve_copies(outcome.record, tmp_path)
        with copy:
            copy.send(), copy.send()
    board = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    points = board.Scalars("train/loss")
    assert [point.step for point in points] == [1, 2, 3] and len(
        board.Scalars("train/eval/loss")
    ) == 1
    assert [point.value for point in points] == pytest.approx(outcome.curve("loss"))


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_api")
def test_a_flow_sends_its_curves_to_both(tmp_path, settings, home, monkeypatch):
    own = {"MODE": "offline", "ERROR_REPORTING": "false"} | dict.fromkeys(
        ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path)
    )
    for name, value in own.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    done = report("run", write_config(tmp_path, settings), "tracking.also=[wandb, tensorboard]")
    folder, last = home / "store/runs" / done["run"], steps(done)["train"]["last"]["loss"]
    [log] = folder.glob("wandb/wandb/offline-run-*/*.wandb")
    assert str(last).encode()[:12] in log.read_bytes() and b"train/step" in log.read_bytes()
    assert len(EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")) == 3
