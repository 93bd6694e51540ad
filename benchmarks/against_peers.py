"""Whole runs against TRL's trainers and ms-swift, on the same models and rows, in fresh processes.

All train LoRA of rank 16 on the language model, 4 rows a step. A peer gets its fastest settings: no
activation checkpointing, a fused optimizer, and the better of two micro-batch sizes. Neither can
pack rows with images, and TRL refuses a precomputed reference for them.

ms-swift's versions conflict with ours. `sft` also tries it if SWIFT_PYTHON names the Python of an
environment that has it. A short trial finds the fastest peer and size, which then runs in full.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import PrivateMemory, return_freed_memory
from benchmarks.runs import (
    SMOLVLM,
    command,
    sentence,
    trained,
    training_seconds,
    write_picture,
    write_rows,
)
from benchmarks.timing import flop_counter, in_fresh_process, side_by_side

BATCH, RANK = 4, 16
TEACHER = "HuggingFaceTB/SmolVLM-500M-Instruct"
ADAPTED = r".*text_model\.layers.*_proj"


@dataclass(frozen=True)
class Case:
    recipe: str
    rows: int
    epochs: int
    words: dict[str, int]  # of each answer, by the key that both read it under
    rates: tuple[float, ...] = (1e-5,)  # more than one makes a sweep
    section: dict[str, Any] = field(default_factory=dict)
    questions: int = 1  # for each image


ONE_QUESTION = Case("sft", 200, 1, {"completion": 100})
FOUR_QUESTIONS = replace(ONE_QUESTION, questions=4)
THREE_EPOCHS = replace(ONE_QUESTION, epochs=3)
NINE_RATES = tuple(1e-5 * 2**power for power in range(9))


def trl_sft(folder: Path, together: bool = False) -> dict[str, Any]:
    return _compare(folder, THREE_EPOCHS, together)


def trl_sft_once(folder: Path, together: bool = False) -> dict[str, Any]:
    return _compare(folder, ONE_QUESTION, together)


def trl_sft_questions(folder: Path, together: bool = False) -> dict[str, Any]:
    return _compare(folder, FOUR_QUESTIONS, together)


def trl_sweep(folder: Path, together: bool = False) -> dict[str, Any]:
    """A peer's nine runs would do the same work, so one is timed, and its steps count nine times.

    It trains on as many rows as ours do, and is spared scoring the validation rows. Afterwards, the
    plain sweep finishes the runs that were stopped, to show which would have won.
    """
    rows, settings = _write(folder, case := replace(ONE_QUESTION, rows=ONE_QUESTION.rows + BATCH))
    for split, own in (("train", rows[BATCH:]), ("eval", rows[:BATCH])):
        settings["data"][split] = str(write_rows(folder / f"{split}.jsonl", own))
    (config := folder / "run.yaml").write_text(json.dumps(settings | {"sft": {"generate": False}}))
    name, peer = _fastest_peer(folder, case, rows)
    rates = f"train.learning_rate={','.join(map(str, NINE_RATES))}"
    sides: dict[str, Callable[[], Any]] = {
        "vlmflow": partial(command, folder, "sweep", config, rates, "--halving"),
        name: partial(peer, rows[: ONE_QUESTION.rows * 9 // 10], -1),
    }
    (report, ours), (steps, theirs) = side_by_side(sides, together).values()
    clock = "cpu" if together else "wall"
    whole = theirs[clock] * (1 + (len(NINE_RATES) - 1) * steps / theirs["wall"])
    found = {"clock": clock, "whole": {"vlmflow": ours[clock], name: whole}}
    found |= {"ratio_whole": whole / ours[clock], "winner": report["runs"][0]["settings"]}
    print(found, file=sys.stderr)
    plain = command(folder, "sweep", config, rates)
    return found | {"plain": [run["settings"] | run["metrics"] for run in plain["runs"]]}


def operations(folder: Path) -> dict[str, Any]:
    """What `torch.utils.flop_counter` counts for a row, in billions, on two steps' rows."""
    found = {}
    for name, case in (
        ("one_question", ONE_QUESTION),
        ("four_questions", FOUR_QUESTIONS),
        ("four_short_questions", replace(FOUR_QUESTIONS, words={"prompt": 10, "completion": 4})),
        ("three_epochs", THREE_EPOCHS),
    ):
        (own := folder / name).mkdir()
        rows, settings = _write(own, case := replace(case, rows=2 * BATCH))
        settings |= {"store": {"path": f"{own}/store"}}
        counts = {
            "trl": in_fresh_process(_counted, _train_with_trl, own, case, 1, rows, -1),
            "vlmflow": in_fresh_process(_counted, trained, settings),
        }
        found[name] = {side: count / case.rows / 1e9 for side, count in counts.items()}
        found[name]["ratio"] = counts["trl"] / counts["vlmflow"]
    return found


def trl_memory(folder: Path) -> dict[str, Any]:
    """Two steps of `sft`, each of one pass over its 4 rows, with no activation checkpointing."""
    rows, settings = _write(folder, case := Case("sft", 2 * BATCH, 1, {"completion": 100}))
    settings["compute"] |= {"activation_checkpointing": False, "pack_tokens": 2048}
    return_freed_memory()
    theirs = in_fresh_process(_peak_bytes, _train_with_trl, folder, case, BATCH, rows, -1)
    ours = in_fresh_process(_peak_bytes, trained, settings | {"store": {"path": f"{folder}/store"}})
    return {"trl_gb": theirs / 1e9, "vlmflow_gb": ours / 1e9, "ratio": ours / theirs}


def trl_dpo(folder: Path, together: bool = False) -> dict[str, Any]:
    case = Case("dpo", 24, 1, {"chosen": 150, "rejected": 150}, section={"loss": "sigmoid"})
    return _compare(folder, case, together)


def trl_distill(folder: Path, together: bool = False) -> dict[str, Any]:
    """Against `GOLDTrainer` on the rows' own answers, which is TRL's trainer for such a teacher."""
    teacher = {"teacher": {"path": TEACHER, "image_splitting": False}}
    case = Case("distill", 16, 2, {"completion": 100}, (1e-4, 2e-4, 4e-4), teacher)
    return _compare(folder, case, together)


def _counted(function: Callable[..., object], *arguments: object) -> int:
    """A counter sees only its own thread, so it is entered around each optimizer step."""
    import transformers

    from vlmcore.train.loop import Trainer

    total = 0

    def counting(step: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            nonlocal total
            with flop_counter() as counter:
                result = step(*arguments, **options)
            total += counter.get_total_flops()
            return result

        return counted

    for owner, name in ((Trainer, "_update"), (transformers.Trainer, "training_step")):
        setattr(owner, name, counting(getattr(owner, name)))
    function(*arguments)
    return total


def _peak_bytes(function: Callable[..., object], *arguments: object) -> int:
    import torch

    with PrivateMemory() as memory:
        function(*arguments)
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else memory.peak


def _write(folder: Path, case: Case) -> tuple[list[dict[str, str]], dict[str, Any]]:
    """The rows, and our settings for them."""
    generator, rows = random.Random(0), []
    for number in range(case.rows):
        write_picture(image := folder / f"{number // case.questions}.jpg", number // case.questions)
        texts = {"prompt": 40} | case.words
        rows.append({x: sentence(generator, n) for x, n in texts.items()} | {"image": str(image)})
    return rows, {
        "recipe": case.recipe,
        "model": {"path": SMOLVLM, "image_splitting": False},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows))},
        "train": {"global_batch": BATCH, "epochs": case.epochs, "lora": {"r": RANK}},
        "compute": {"devices": 1},
        case.recipe: case.section,
    }


def _compare(folder: Path, case: Case, together: bool) -> dict[str, Any]:
    rows, settings = _write(folder, case)
    (config := folder / "run.yaml").write_text(json.dumps(settings))

    name, peer = _fastest_peer(folder, case, rows)
    sides = {"vlmflow": partial(_train_with_vlmflow, folder, case, config)}
    found = side_by_side(sides | {name: partial(peer, rows, -1)}, together)
    clock = "cpu" if together else "wall"
    figures = {"whole": {side: seconds[clock] for side, (_, seconds) in found.items()}}
    if not together:
        figures["training"] = {side: seconds for side, (seconds, _) in found.items()}
    ratios = {f"ratio_{x}": own[name] / own["vlmflow"] for x, own in figures.items()}
    return {"clock": clock, **figures, **ratios}


def _fastest_peer(
    folder: Path, case: Case, rows: list[dict[str, str]]
) -> tuple[str, Callable[..., float]]:
    """It takes rows, and a count of steps where -1 is all. It returns the seconds of its steps."""
    trainers = {"trl": partial(in_fresh_process, _train_with_trl)}
    if case.recipe == "sft" and (python := os.environ.get("SWIFT_PYTHON")):
        trainers["ms-swift"] = partial(_train_with_swift, python)
    peers = {
        f"{name}, {size} a pass": partial(train, folder, case, size)
        for name, train in trainers.items()
        for size in (1, BATCH)
    }
    seconds = {name: peer(rows[: 2 * BATCH], 2) for name, peer in peers.items()}
    print("seconds for two steps:", seconds, file=sys.stderr)
    return (name := min(seconds, key=seconds.__getitem__)), peers[name]


def _train_with_vlmflow(folder: Path, case: Case, config: Path) -> float:
    rates = f"train.learning_rate={','.join(map(str, case.rates))}"
    command(folder, "run" if len(case.rates) == 1 else "sweep", config, rates)
    curves = list(folder.glob("home/store/models/*/metrics.jsonl"))
    assert [len(path.read_text().splitlines()) for path in curves] == [
        case.epochs * case.rows // BATCH
    ] * len(case.rates)
    return sum(training_seconds({"output": path})["all"] for path in curves)


def _train_with_swift(
    python: str, folder: Path, case: Case, micro_batch: int, rows: list[dict[str, str]], steps: int
) -> float:
    import torch
    from huggingface_hub import snapshot_download

    asked = (
        {"query": f"<image>{x['prompt']}", "response": x["completion"], "images": [x["image"]]}
        for x in rows
    )
    on_gpu, out = torch.cuda.is_available(), folder / f"swift-{micro_batch}-{steps}"
    flags = {
        "model": snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"]),
        **{"model_type": "idefics3", "template": "smolvlm", "check_model": False},
        **{"dataset": write_rows(out.with_suffix(".jsonl"), asked), "output_dir": out},
        **{"tuner_type": "lora", "lora_rank": RANK, "lora_alpha": 2 * RANK, "lora_dropout": 0},
        **{"target_regex": ADAPTED, "learning_rate": case.rates[0], "optim": "adamw_torch_fused"},
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": BATCH // micro_batch,
        **{"num_train_epochs": case.epochs, "max_steps": steps, "gradient_checkpointing": False},
        **{"torch_dtype": "bfloat16" if on_gpu else "float32", "bf16": on_gpu, "fp16": False},
        **{"use_cpu": not on_gpu, "dataloader_num_workers": 4 if on_gpu else 0},
        **{"save_only_model": True, "add_version": False, "report_to": "none"},
    }
    line = [python, "-P", str(Path(__file__).with_name("swift_sft.py"))]
    line += [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run(line, stdout=sys.stderr, env=os.environ | {"USE_HF": "1"}, check=True)
    logged = map(json.loads, (out / "logging.jsonl").read_text().splitlines())
    return next(float(entry["train_runtime"]) for entry in logged if "train_runtime" in entry)


def as_trl_reads(rows: list[dict[str, str]]) -> Any:
    import datasets

    def turn(key: str, text: str) -> list[dict[str, str]]:
        return [{"role": "user" if key == "prompt" else "assistant", "content": text}]

    listed = [{key: x if key == "image" else turn(key, x) for key, x in r.items()} for r in rows]
    dataset = datasets.Dataset.from_list(listed)
    return dataset.cast_column("image", datasets.Image()) if "image" in rows[0] else dataset


def _train_with_trl(
    folder: Path, case: Case, micro_batch: int, rows: list[dict[str, str]], steps: int
) -> float:
    """Returns the seconds that its steps took. A sweep's runs share this process."""
    import peft
    import torch
    import transformers
    import trl

    on_gpu, seconds = torch.cuda.is_available(), 0.0
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)

    def load(name: str) -> Any:
        dtype = torch.bfloat16 if on_gpu else torch.float32
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)

    own: dict[str, Any] = {}
    trainer_class, config_class, others = trl.SFTTrainer, trl.SFTConfig, {}
    if case.recipe == "dpo":
        trainer_class, config_class = trl.DPOTrainer, trl.DPOConfig
    elif case.recipe == "distill":
        from trl.experimental import gold

        trainer_class, config_class = gold.GOLDTrainer, gold.GOLDConfig
        own, others = {"lmbda": 0, "beta": 0, "temperature": 1}, {"teacher_model": load(TEACHER)}
    for rate in case.rates if steps < 0 else case.rates[:1]:
        arguments = config_class(
            output_dir=str(folder / f"trl-{micro_batch}"),
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=BATCH // micro_batch,
            num_train_epochs=case.epochs,
            max_steps=steps,
            learning_rate=rate,
            activation_checkpointing=False,
            optim="adamw_torch_fused",
            bf16=on_gpu,
            use_cpu=not on_gpu,
            dataloader_num_workers=4 if on_gpu else 0,
            max_length=None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **own,
        )
        trainer = trainer_class(
            load(SMOLVLM),
            args=arguments,
            train_dataset=as_trl_reads(rows),
            processing_class=processor,
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=ADAPTED),
            **others,
        )
        started = time.perf_counter()
        trainer.train()
        seconds += time.perf_counter() - started
        trainer.save_model()
    return seconds
