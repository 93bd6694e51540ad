"""`plan --gpu`, the host's memory, and cards that are older than Ampere."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from tests.support.any_model import settings_for
from tests.support.cli import invoke, steps, write_config
from tests.support.runs import carry_out, start
from vlmcore import hardware
from vlmcore.config.cards import find_card
from vlmcore.config.compute import Compute
from vlmcore.config.loading import load_config
from vlmcore.errors import InputError
from vlmcore.hardware import GIB, host_memory, local_hardware, resolve_dtype
from vlmcore.kernels.attention import has_flash
from vlmflow.cli.main import app
from vlmflow.tasks import executor
from vlmflow.tasks.compute.workload import Attempt
from vlmflow.tasks.services.processes import Fork

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_8B |= {"vocab_size": 128256, "dtype": "bfloat16", "tie_word_embeddings": False}
WEIGHTS = 8_030_261_248


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny):
    """A full fine-tune of a model whose folder has no weights."""
    folder = tmp_path_factory.mktemp("large")
    model = shutil.copytree(tiny("llama"), folder / "8b", ignore=lambda *_: ["model.safetensors"])
    own = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(own | LLAMA_8B))
    settings = settings_for(folder, model)
    settings["train"]["lora"], settings["model"]["dtype"] = None, "auto"
    return write_config(folder, settings)


def test_a_machine_is_planned_from_the_config_alone(config):
    assert "has no weights" in invoke("plan", config, status=2)["error"]
    report = invoke("plan", config, "--gpu", "H100", "--count", 16)
    machine, train = report["machine"], steps(report)["train"]
    assert (report["devices"], report["dtype"]) == ("16 GPUs on 2 nodes", "bfloat16")
    assert train["training"]["parameters"] == WEIGHTS and machine["strategy"] == "zero2"
    assert machine["fits"] and 3 * WEIGHTS < machine["memory_bytes"] < machine["card_bytes"]
    assert machine["disk_bytes"] == 2 * WEIGHTS + report["disk_bytes"] == 16 * WEIGHTS
    assert machine["host_memory_bytes"] < 100 * GIB
    shown = CliRunner().invoke(app, ["plan", str(config), "--gpu=48GB", "--count=8"]).stdout
    assert "8 48 GiB card: zero2, " in shown and shown.rstrip().endswith("It fits.")


def test_offload_needs_the_host_and_a_small_one_does_not_fit(config):
    on_one = ("plan", config, "--gpu", "a100 80gb", "--host-memory")
    roomy, small = (invoke(*on_one, size) for size in (256, 64))
    assert steps(roomy)["train"]["compute"]["offload"] and roomy["machine"]["fits"]
    assert 16 * WEIGHTS < roomy["machine"]["host_memory_bytes"] < 20 * WEIGHTS
    assert not small["machine"]["fits"]
    assert (
        "at least 120 GiB of host memory on a node that has 64" in steps(small)["train"]["host_why"]
    )


def test_without_its_data_a_run_is_sized_for_the_longest_rows_and_says_so(config):
    report = invoke("plan", config, "data.train=absent.jsonl", "--gpu", "h200", "--count", 8)
    assert "absent.jsonl" in report["data_not_read"] and report["machine"]["strategy"] == "zero2"
    assert "absent.jsonl" in invoke("plan", config, "data.train=absent.jsonl", status=2)["error"]


def test_grpo_writes_as_many_answers_at_once_as_its_cache_has_room_for(config, tmp_path, vlm):
    def planned(model, card):
        settings = {"recipe": "grpo", "model": {"path": str(model)}, "train": {"lora": {}}}
        settings["data"] = {"train": "absent.jsonl"}
        return steps(invoke("plan", write_config(tmp_path, settings), "--gpu", card))["train"]

    small, large = (planned(load_config(config).model.path, card) for card in ("40GB", "h200"))
    cache = 4096 * 2 * 32 * 8 * 128 * 2  # of one answer
    assert 10 < small["compute"]["answers_at_once"] < (40 * GIB - 2 * WEIGHTS) / cache
    assert "answers at once" in small["compute_why"] and large["compute"]["answers_at_once"] == 64
    assert planned(vlm("own:qwen3_vl"), "h200")["memory_fits"]


def test_a_teacher_must_fit_too(config, tiny):
    own = load_config(config)
    settings = {"recipe": "distill", "model": {"path": str(tiny("llama"))}}
    settings |= {"data": {"train": own.data.train}, "distill": {"teacher": own.model.path}}
    (folder := config.parent / "distill").mkdir()
    on_t4s = "plan", write_config(folder, settings), "--gpu=t4", "--count"
    two, four = (invoke(*on_t4s, count)["machine"] for count in (2, 4))
    assert (two["fits"], two["devices_per_model"], two["frozen_bytes"]) == (
        False,
        None,
        4 * WEIGHTS,
    )
    assert (four["fits"], four["devices_per_model"]) == (True, 3)


def test_an_old_card_is_planned_in_float32(config):
    assert invoke("plan", config, "--gpu", "Tesla T4")["dtype"] == "float32"
    refused = invoke("plan", config, "model.dtype=bfloat16", "--gpu", "v100-32", status=2)
    assert "Set model.dtype: float32" in refused["error"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", "A100"], "say which A100: a100-40 or a100-80"),
        (["--gpu", ""], "For another, give its memory"),
        (["--count", "2"], "need --gpu"),
        (["--gpu", "h100", "--count", "9"], "9 GPUs do not fill 2 nodes"),
    ],
)
def test_a_machine_that_is_not_clear_is_refused(config, flags, cause):
    assert cause in invoke("plan", config, *flags, status=2)["error"]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40"),
        ("Tesla V100-PCIE-16GB", "V100-16"),
        ("GeForce RTX 4090", "RTX4090"),
        ("RTX A6000", "A6000"),
        ("a10g", "A10G"),
    ],
)
def test_a_card_is_known_as_its_driver_names_it(typed, name):
    assert find_card(typed).name == name


@pytest.mark.slow
def test_no_weights_are_downloaded(tmp_path):
    settings = settings_for(tmp_path, tmp_path)
    settings["model"]["path"] = "HuggingFaceTB/SmolVLM-256M-Instruct"
    line = [sys.executable, "-m", "vlmflow", "plan", write_config(tmp_path, settings), "--gpu=l4"]
    own = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    report = json.loads(subprocess.check_output([*line, "--json"], env=own))
    assert report["machine"]["disk_bytes"] - report["disk_bytes"] == pytest.approx(513e6, rel=0.01)
    assert sum(path.stat().st_size for path in (tmp_path / "hub").rglob("*")) < 2e7


def test_a_run_that_cannot_fit_the_host_is_refused_before_it_trains(tmp_path, tiny, monkeypatch):
    settings = settings_for(tmp_path, tiny("llama"))
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "host_memory", lambda: 10**5)
        with pytest.raises(InputError, match="train: under single, the model and optimizer would"):
            executor.carry_out(run := start(settings))
    assert run.record.step("train").state == "pending"
    carry_out(settings, until="train")
    monkeypatch.setattr(hardware, "host_memory", lambda: 10**5)
    assert carry_out(settings, until="train").trained == []


@pytest.mark.parametrize(
    ("line", "limited"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_schedulers_limit_is_the_hosts_memory(tmp_path, line, limited):
    for name, text in {
        "self/cgroup": line,
        limited: "4096\n",
        "job/step/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path, tmp_path) == 4096


@pytest.mark.parametrize(
    ("majors", "dtype"), [([7], "float32"), ([8, 7], "float32"), ([9], "bfloat16")]
)
def test_only_cards_from_ampere_on_get_bfloat16_and_flash_attention(monkeypatch, majors, dtype):
    cards = [
        SimpleNamespace(name="a", uuid=n, total_memory=GIB, major=n, multi_processor_count=1)
        for n in majors
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (majors[-1], 5))
    assert resolve_dtype("auto", Compute()) == dtype
    assert local_hardware([0]).bfloat16 == (majors[0] >= 8)
    assert has_flash(torch.device("cuda"), torch.bfloat16) == (dtype == "bfloat16")


def test_under_mig_only_the_cards_that_cuda_can_use_are_counted(monkeypatch):
    cards = [
        SimpleNamespace(name="MIG 1g", uuid=0, total_memory=GIB, major=9, multi_processor_count=16)
    ]
    counts = [4]  # NVML's, until CUDA has started
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counts[-1])
    monkeypatch.setattr(torch.cuda, "init", lambda: counts.append(1))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    assert local_hardware(None).gpus == ("MIG-0",)
    with pytest.raises(InputError, match="devices is 2, but torch sees 1 GPUs"):
        local_hardware(2)


@pytest.mark.parametrize("child", ["worker", "rank"])
def test_a_child_that_cannot_start_its_gpu_says_so_and_takes_no_cpu(tmp_path, child):
    attempt = Attempt(tmp_path / "store/runs/a/work/train.0/starts/0000")
    attempt.folder.mkdir(parents=True)
    arguments = [attempt.folder, *(["a", "", "1"] if child == "worker" else ["1"])]
    given = {"CUDA_VISIBLE_DEVICES": "GPU-absent", "LOCAL_RANK": "0"}
    main = import_module(f"vlmflow.tasks.compute.{child}").main
    with Fork("test", lambda: main(*map(str, arguments)), tmp_path / "log", given) as fork:
        fork.wait()
    assert attempt.cause("error")["cause"].startswith("CUDA does not start (")
