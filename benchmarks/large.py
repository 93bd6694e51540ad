"""The private memory that loading, saving and exporting a model of a billion weights take.

It is a mixture of experts, whose file holds each expert apart, so the weights cannot just be
mapped. It trains in full and with LoRA, on four CPU ranks.
"""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

from benchmarks.memory import PrivateMemory, return_freed_memory
from benchmarks.runs import SMOLLM, opened, write_rows
from benchmarks.timing import in_fresh_process
from vlmcore.data.sources import find_files
from vlmcore.hardware import Hardware
from vlmcore.steps.train import Train
from vlmcore.store.files import remove, size_of
from vlmcore.train.loop import Trainer

RANKS = 4


def large(folder: Path) -> dict[str, Any]:
    return_freed_memory()
    in_fresh_process(write_mixture, folder / "model")
    size = size_of(folder / "model")
    result: dict[str, Any] = {"model_gb": size / 1e9}
    for strategy, method in product(("zero3", "fsdp"), ("full", "lora")):
        settings = sft_settings(folder, folder / "model", strategy)
        # With Adam's two moments and DeepSpeed's default groups, a step would not fit in 24 GB.
        settings["train"] |= {"optimizer": "rmsprop", "max_steps": 1}
        settings["train"]["lora"] = {"r": 16} if method == "lora" else None
        if strategy == "zero3":
            own = {"sub_group_size": 2 * 10**7, "reduce_bucket_size": 2 * 10**7}
            settings["compute"]["deepspeed"] = {"zero_optimization": own}
        phases = on_ranks(folder, RANKS, partial(_load_and_save, settings))
        phases[0] |= in_fresh_process(_export, settings)
        result[f"{strategy}, {method}"] = {
            name: {
                "added_share": max(own[name]["added"] for own in phases if name in own) / size,
                "held_gb": max(own[name]["held"] for own in phases if name in own) / 1e9,
                "seconds": phases[0][name]["seconds"],
            }
            for name in phases[0]
        }
        remove(folder / "store")
    return result


def peaks(folder: Path) -> dict[str, Any]:
    """`plan`'s estimate, over the peak of a whole step of SmolLM2-135M on two CPU ranks."""
    return_freed_memory()
    cases: list[tuple[str, str, dict[str, Any]]] = []
    cases += [(own, "float32", {}) for own in ("ddp", "zero2", "zero3", "fsdp")]
    cases += [(own, "bfloat16", {}) for own in ("ddp", "zero3")]
    cases += [("ddp", "float32", {"lora": {"r": 16}})]
    result = {}
    for strategy, dtype, train in cases:
        settings = sft_settings(folder, SMOLLM, strategy, words=480)
        settings["model"]["dtype"] = dtype
        settings["train"] |= {"global_batch": 2, "max_steps": 1, **train}
        settings["compute"] |= {"pack_tokens": 512, "activation_checkpointing": False}
        peak, estimate = max(on_ranks(folder, 2, partial(_peak_and_estimate, settings)))
        own = {"peak_gb": peak / 1e9, "estimate_gb": estimate / 1e9, "ratio": estimate / peak}
        result[", ".join([strategy, dtype, *train])] = own
        remove(folder / "store")
    return result


def _peak_and_estimate(settings: dict[str, Any]) -> tuple[int, int]:
    import deepspeed  # noqa: F401  its own memory is no part of training

    step = training_step(settings)
    choice, job = step.choose_compute(Hardware(2, 2**36)), step.job()
    with PrivateMemory() as memory:
        Trainer(job, choice.compute, torch.device("cpu")).train()
    # On a CPU, frozen weights stay mapped from their file. A GPU would hold them.
    frozen = choice.footprint.weight_bytes if settings["train"].get("lora") else 0
    return memory.peak - memory.before + frozen, choice.bytes_needed


def write_mixture(folder: Path, layers: int = 16) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    shape = {"hidden_size": 1024, "num_hidden_layers": layers, "num_attention_heads": 16}
    shape |= {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 576}
    config = Qwen3MoeConfig(vocab_size=len(tokenizer), **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def sft_settings(folder: Path, model: Path | str, strategy: str, words: int = 1) -> dict[str, Any]:
    rows = ({"question": f"Say {n}.", "answer": " ".join(["a"] * words)} for n in range(2 * RANKS))
    return {
        "recipe": "sft",
        "model": {"path": str(model), "dtype": "bfloat16"},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows))},
        "store": {"path": str(folder / "store")},
        "train": {"global_batch": RANKS},
        "compute": {"strategy": strategy},
    }


def training_step(settings: dict[str, Any]) -> Train:
    recipe = opened(settings)
    data = recipe.config.data
    recipe.prepare(find_files(data))
    return recipe.step("train", Train)


def on_ranks(folder: Path, ranks: int, function: Callable[[], Any]) -> list[Any]:
    remove(meeting := folder / "rendezvous")
    with ProcessPoolExecutor(ranks, get_context("spawn"), os.dup2, (2, 1)) as pool:
        return list(pool.map(partial(_as_rank, meeting, ranks, function), range(ranks)))


def _as_rank(meeting: Path, ranks: int, function: Callable[[], Any], rank: int) -> Any:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", world_size=ranks, rank=rank)
    found = function()
    dist.barrier()
    return found


def _load_and_save(settings: dict[str, Any]) -> dict[str, Any]:
    import deepspeed  # noqa: F401  its own memory is no part of loading

    step, loading, saving = training_step(settings), PrivateMemory(), PrivateMemory()

    class Watched(Trainer):
        def _allocate_optimizer_state(self) -> None:
            loading.__exit__()  # from here on it is a training step
            super()._allocate_optimizer_state()

    compute = step.choose_compute(Hardware(RANKS, 2**36)).compute
    job = step.job()
    loading.__enter__()
    trainer = Watched(job, compute, torch.device("cpu"))
    trainer.step = trainer.schedule.steps
    with saving:
        trainer._save()
        dist.barrier()
    return {"load": _figures(loading, loading.before), "save": _figures(saving, loading.before)}


def _export(settings: dict[str, Any]) -> dict[str, Any]:
    job = training_step(settings).job()
    with PrivateMemory() as exporting:
        job.write_model()
    return {"export": _figures(exporting, exporting.before)}


def _figures(memory: PrivateMemory, idle: int) -> dict[str, float]:
    return {"added": memory.added, "held": memory.after - idle, "seconds": memory.seconds}
