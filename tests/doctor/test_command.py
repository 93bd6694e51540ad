"""`vlmflow doctor` as a user runs it."""

import json
import os

import pynvml
import pytest
import torch

from tests.soak.subjects import settings_of
from tests.support.cli import invoke, report, vlmflow, write_config
from tests.support.runs import kto_rows, kto_settings, prepared
from vlmcore.config.loading import build_config
from vlmcore.steps.opening import step_kinds
from vlmcore.store.root import Store
from vlmflow.cli.doctor import _show
from vlmflow.tasks import executor
from vlmflow.tasks.doctor import CHECKS
from vlmflow.tasks.trial import try_config


def states(found):
    return {check["name"]: check["state"] for check in found["checks"]}


@pytest.mark.slow
def test_two_cpu_ranks_pass_and_a_config_takes_two_steps_on_its_longest_rows(
    tmp_path, llada, monkeypatch, capsys
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    settings = kto_settings(tmp_path, llada, kto_rows(40))
    settings["train"] |= {"epochs": 50, "keep_best": "loss"}
    settings["data"]["eval_share"] = 0.2
    settings |= {"compute": {"devices": 2}, "precompute": {"devices_per_model": 2}}

    found = report("doctor", write_config(tmp_path, settings))

    assert found["passed"] and found["devices"] == "2 CPU processes"
    assert [*states(found)] == [*CHECKS, "two steps"]
    assert {name for name, state in states(found).items() if state != "passed"} <= {
        "driver",
        "disk",
    }
    trial, whole = found["trial"], prepared(settings).step("train").job()
    [bref, train] = trial["steps"]
    assert (trial["rows"], train["steps"], train["strategy"]) == (10, whole.schedule.steps, "ddp")
    assert trial["seconds"] > train["seconds"] > bref["seconds"] > 0
    assert 1e8 < trial["peak_memory_bytes"] < trial["device_memory_bytes"]
    store = tmp_path / "store"
    assert [path.name for path in store.glob("doctor/*/runs/trial-*/logs/bref-[0-9]*")] == [
        "bref-0.log"
    ]
    assert not [*store.rglob("*.safetensors"), *store.glob("runs/*")]
    assert invoke("store", "verify", "--store", store)["damaged"] == []
    _show(found)
    assert f"for {train['steps']} steps under ddp" in capsys.readouterr().out


@pytest.mark.slow
def test_ranks_that_cannot_meet_fail_the_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "none")
    found = json.loads(vlmflow("doctor", f"store.path={tmp_path}", "--json", status=1).stdout)
    assert not found["passed"] and states(found)["locks"] == "passed"
    assert (states(found)["collectives"], states(found)["fsdp"]) == ("failed", "skipped")
    [remedy] = (check["remedy"] for check in found["checks"] if check["state"] == "failed")
    assert "GLOO_SOCKET_IFNAME" in remedy and os.listdir(remedy.rpartition(" in ")[2])  # noqa: PTH208


def test_a_driver_that_is_too_old_is_named_and_no_run_falls_to_the_cpu(
    tmp_path, llada, monkeypatch
):
    def start_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old\nPlease update")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "init", start_cuda)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    answers = {"Init": None, "SystemGetDriverVersion": "535.1", "DeviceGetCount": 8}
    for name, answer in (answers | {"SystemGetCudaDriverVersion": 12020}).items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda answer=answer: answer)
    [driver, *others] = invoke("doctor", status=1)["checks"]
    assert "535.1 is too old" in driver["detail"] and "CUDA 12" in driver["remedy"]
    assert {check["state"] for check in others} == {"skipped"}
    refused = invoke("plan", write_config(tmp_path, kto_settings(tmp_path, llada)), status=2)
    assert refused["error"].endswith("is too old). See `vlmflow doctor`.")


@pytest.mark.parametrize("recipe", ["monet", "chair_dpo", "distill", "dpo", "grpo"])
def test_a_trial_takes_each_step_of_a_recipe(tmp_path, vlm, monkeypatch, recipe):
    def in_this_process(run, carry_out=executor.carry_out):
        run.in_process = True
        return carry_out(run)

    monkeypatch.setattr(executor, "carry_out", in_this_process)
    config = build_config(settings_of(recipe, tmp_path, vlm, "single"))
    trial = try_config(config, Store(tmp_path / "scratch"))
    kinds = step_kinds(config).items()
    assert [own["name"] for own in trial["steps"]] == [
        name for name, kind in kinds if kind in ("precompute", "train")
    ]
    assert all(own["seconds"] > 0 and own.get("steps", 24) == 24 for own in trial["steps"])


def test_a_trial_takes_the_longest_rows_and_a_run_that_cannot_fit_has_none(
    tmp_path, llada, monkeypatch
):
    settings = kto_settings(tmp_path, llada, kto_rows(30))
    monkeypatch.setattr("vlmcore.steps.planning.free_bytes", lambda _: 1000)
    with pytest.raises(ValueError, match="GiB of disk"):
        try_config(build_config(settings), Store(tmp_path / "scratch"))
    rows = prepared(settings).prepared["train"]
    longest = type(rows)(rows.folder, longest=10).examples.column("tokens")
    assert longest.tolist() == sorted(rows.examples.column("tokens"), reverse=True)[:10]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train.epochs=2"], "without a config, give compute"),
        (["compute.devices=[3, 99]"], "compute.devices"),
        (["absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    assert cause in invoke("doctor", *arguments, status=2)["error"]
