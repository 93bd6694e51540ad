"""Each check passes here, and says what to do once its subject is broken."""

import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.runs import prepared
from vlmcore.doctor import devices, host
from vlmcore.doctor.cards import Cards, InstalledCard, check_bfloat16, check_cards, check_driver
from vlmcore.doctor.findings import Finding, worst
from vlmcore.doctor.patient import patient_settings, write_patient
from vlmcore.doctor.strategies import check_rank, check_strategy
from vlmcore.hardware import GIB, Hardware
from vlmcore.kernels import attention
from vlmcore.store.leases import Lease
from vlmcore.train import zero
from vlmcore.train.engine import Engine

CPU = torch.device("cpu")
H100, T4 = InstalledCard("H100", (9, 0), 80 * GIB, 0), InstalledCard("T4", (7, 5), 15 * GIB, 0)
NODE = Cards([H100] * 2, 2, "580.1", 13, "13.0", ["sm_75", "sm_90a", "compute_120"])
GPUS = Hardware(2, 80 * GIB, ("GPU-0", "GPU-1"))


def assert_says(finding, state, cause, remedy):
    assert finding.state == state and cause in finding.detail and remedy in finding.remedy


@pytest.mark.parametrize(
    ("changes", "state", "cause", "remedy"),
    [
        ({"driver_cuda": 12}, "failed", "580.1 is too old", "torch for CUDA 12"),
        ({"torch_cuda": None}, "failed", "built for CPUs", "CUDA build"),
        ({}, "failed", "none of 2 GPUs", "fabricmanager"),
        ({"is_hidden": True}, "warning", "CUDA_VISIBLE_DEVICES", "nvidia-smi"),
        ({"installed": 0}, "warning", "no driver", "--gpus all"),
    ],
)
def test_the_driver(changes, state, cause, remedy):
    assert check_driver(NODE).state == "passed"
    assert_says(check_driver(replace(NODE, seen=[], **changes)), state, cause, remedy)


@pytest.mark.parametrize(
    ("card", "state", "cause", "remedy"),
    [
        (
            InstalledCard("V100", (7, 0), GIB, 0),
            "failed",
            "no kernels for the V100 (sm_70)",
            "CUDA 12.6",
        ),
        (
            InstalledCard("B200", (10, 0), GIB, 0),
            "failed",
            "no kernels for the B200",
            "a later one",
        ),
        (replace(H100, used=30 * GIB), "failed", "30.0 GiB of GPU 1", "nvidia-smi"),
        (T4, "warning", "H100 (80 GiB), T4 (15 GiB)", "compute.devices"),
    ],
)
def test_the_cards(card, state, cause, remedy):
    assert check_cards(NODE) == Finding("passed", "2 of H100 (80 GiB)")
    assert_says(check_cards(replace(NODE, seen=[H100, card])), state, cause, remedy)


def test_bfloat16():
    old = replace(GPUS, bfloat16=False)
    assert check_bfloat16(GPUS, "bfloat16").state == "passed"
    assert_says(check_bfloat16(old, "bfloat16"), "failed", "Ampere", "model.dtype: float32")
    assert_says(check_bfloat16(old, "float32"), "warning", "use float32", "LoRA")


def test_shared_memory(tmp_path):
    assert host.check_shared_memory(GPUS, tmp_path).state == "passed"
    full = Path("/proc")  # which has no room at all
    assert_says(host.check_shared_memory(GPUS, full), "failed", "NCCL needs", "--shm-size")
    assert host.check_shared_memory(Hardware(2, GIB), full).state == "warning"


def test_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        found, enough = host.check_open_files(GPUS), host.check_open_files(Hardware(1, GIB))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_says(found, "failed", "up to 1,000", "ulimit")
    assert enough.state == "passed"


def test_the_disk_and_its_locks(tmp_path, monkeypatch):
    def found(held):
        return dict(host.check_node(Hardware(1, GIB), "float32", held))

    with Lease(tmp_path / "held").acquire():
        sound = found(tmp_path / "held")
    assert sound["locks"].state == "passed" and "MB/s" in sound["disk"].detail
    assert_says(found(tmp_path / "held")["locks"], "failed", "does not hold", "local_lock")
    assert_says(found(tmp_path / "held/x")["disk"], "failed", "Not a directory", "store.path")
    assert_says(host.check_disk(Path("/proc")), "failed", "0.00 GiB free", "store gc")
    monkeypatch.setattr(host, "_SLOW_BYTES_A_SECOND", 1e15)
    assert_says(host.check_disk(tmp_path), "warning", "MB/s", "save_every")
    monkeypatch.setattr(host, "sync", lambda path: path.write_bytes(b"other"))
    assert_says(host.check_disk(tmp_path), "failed", "came back changed", "another disk")
    assert [path.name for path in tmp_path.iterdir()] == ["held"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(monkeypatch, dtype):
    assert devices.check_attention(CPU, dtype).state == "passed"
    kernel = attention.scaled_dot_product_attention
    with monkeypatch.context() as patch:
        blind = lambda *x, **options: kernel(*x, **options | {"is_causal": False})  # noqa: E731
        patch.setattr(attention, "scaled_dot_product_attention", blind)
        assert_says(devices.check_attention(CPU, dtype), "failed", "is off by", "another driver")

    def nan_backward(*inputs, **options):
        (output := kernel(*inputs, **options)).register_hook(lambda slope: slope * torch.nan)
        return output

    monkeypatch.setattr(attention, "scaled_dot_product_attention", nan_backward)
    assert_says(devices.check_attention(CPU, dtype), "failed", "off by inf", "another driver")


def test_a_finding_names_those_that_fared_worse():
    good, bad = Finding("passed", "a", None, "node 1"), Finding("failed", "b", "c", "node 2")
    assert worst([good, bad]) == bad and worst([bad, bad]).where is None


def with_a_fault(settings, fault):
    """On each rank."""
    recipe = prepared(settings)
    job, own, reduce = recipe.step("train").job(), recipe.config.compute, dist.all_reduce
    backward, restore = Engine.backward, Engine.restore
    with pytest.MonkeyPatch.context() as patch:
        if fault == "slow link":
            patch.setattr(devices, "is_slow", lambda *_: True)
            return devices.check_collectives(CPU)
        if fault == "wrong sum":
            patch.setattr(dist, "all_reduce", lambda x, *_: reduce(x, dist.ReduceOp.MAX))
            found = dict(check_rank(job, own, CPU))
            assert [*found] == ["attention", "collectives"]
            return found["collectives"]
        if fault == "no DeepSpeed":
            patch.delattr(zero.deepspeed, "initialize")
            found = dict(check_rank(job, own, CPU))
            assert found["ddp"].state == found["fsdp"].state == "passed"
            return found["zero3"]
        if fault == "wrong scale":
            patch.setattr(Engine, "backward", lambda self, x: backward(self, x * (1 + self.rank)))
        if fault == "lost moments":
            patch.setattr(Engine, "restore", lambda x, k, t: k == "weights" and restore(x, k, t))
        return check_strategy(job, "fsdp", own, CPU)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("fault", "state", "cause", "remedy"),
    [
        ("slow link", "warning", "GB/s", "nvidia-smi topo"),
        ("wrong sum", "failed", "a wrong sum over 2 ranks", "NCCL_DEBUG"),
        ("no DeepSpeed", "failed", "no attribute 'initialize'", "install the deepspeed"),
        ("wrong scale", "failed", "gradient is off by", "compute.strategy"),
        ("lost moments", "failed", "a resumed run", "compute.strategy"),
    ],
)
def test_what_ranks_do_together(tmp_path, two_ranks, fault, state, cause, remedy):
    write_patient(tmp_path, ranks=2)
    settings = patient_settings(tmp_path, ranks=2) | {"store": {"path": str(tmp_path / "store")}}
    settings["model"] = {"path": str(tmp_path / "model"), "dtype": "float32"}
    for finding in two_ranks.run(with_a_fault, settings, fault):
        assert_says(finding, state, cause, remedy)
