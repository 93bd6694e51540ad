"""Our losses beside those of TRL's trainers, on the same rows in the same order.

Both train SmolVLM's language model in float32. TRL would also learn the line break that the
template puts after an answer's end token, so that one token is taken out.
"""

import copy
import random
from pathlib import Path
from typing import Any

from benchmarks.against_peers import as_trl_reads
from benchmarks.runs import SMOLVLM, sentence, trained, write_picture, write_rows
from benchmarks.timing import in_fresh_process

STEPS, BATCH = 20, 2
_RATES = {"sft": 2e-5, "dpo": 2e-6}


def trl_losses(folder: Path) -> dict[str, Any]:
    """`sft`, on rows with images."""
    generator, rows = random.Random(0), []
    for number in range(STEPS * BATCH):
        write_picture(image := folder / f"{number % 4}.jpg", seed=number % 4)
        texts = {"prompt": sentence(generator, 10), "completion": sentence(generator, 20)}
        rows.append(texts | {"image": str(image)})
    return _side_by_side(folder, rows, {"recipe": "sft"})


def trl_dpo_losses(folder: Path) -> dict[str, Any]:
    """`dpo`, on text. The chosen answers all end alike, so there is something to learn."""
    generator = random.Random(0)
    rows = [
        {"prompt": sentence(generator, 8), "chosen": f"{sentence(generator, 8)} cat"}
        | {"rejected": sentence(generator, 8)}
        for _ in range(STEPS * BATCH)
    ]
    return {
        loss: _side_by_side(folder, rows, {"recipe": "dpo", "dpo": {"loss": loss}})
        for loss in ("sigmoid", "ipo")
    }


def _side_by_side(folder: Path, rows: list[dict[str, str]], own: dict[str, Any]) -> dict[str, Any]:
    train = {"global_batch": BATCH, "epochs": 1, "learning_rate": _RATES[own["recipe"]]}
    settings = own | {
        "model": {"path": SMOLVLM, "image_splitting": False, "dtype": "float32"},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows))},
        "store": {"path": str(folder / "store")},
        "train": train | {"schedule": "constant", "warmup_steps": 0},
        "compute": {"devices": 1},
    }
    job = trained(settings).step("train").job()
    ours = [entry["train"]["loss"] for entry in job.curves.read()]
    numbers = job.examples.column("row")
    in_order = [
        rows[n - 1] for step in range(STEPS) for n in numbers[job.schedule.rows_of(step + 1)]
    ]
    theirs = in_fresh_process(_losses_of_trl, folder, in_order, own)
    gap = max(abs(own - other) for own, other in zip(ours, theirs, strict=True))
    return {"vlmflow": ours, "trl": theirs, "largest_difference": gap}


def _losses_of_trl(folder: Path, rows: list[dict[str, str]], own: dict[str, Any]) -> list[float]:
    import torch
    import transformers
    import trl

    common = {
        "output_dir": str(folder / "trl"),
        **{"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
        **{"max_steps": STEPS, "train_sampling_strategy": "sequential"},
        **{"learning_rate": _RATES[own["recipe"]], "lr_scheduler_type": "constant"},
        **{"weight_decay": 0.01, "activation_checkpointing": False, "max_length": None},
        **{"bf16": False, "use_cpu": not torch.cuda.is_available(), "logging_steps": 1},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    if own["recipe"] == "sft":
        trainer_class, arguments, others = trl.SFTTrainer, trl.SFTConfig(**common), {}
    else:
        trainer_class, others = trl.DPOTrainer, {"ref_model": copy.deepcopy(model)}
        arguments = trl.DPOConfig(**common, loss_type=[own["dpo"]["loss"]], beta=0.1)
    trainer = trainer_class(
        model,
        args=arguments,
        train_dataset=as_trl_reads(rows),
        processing_class=processor,
        **others,
    )
    collate = trainer.data_collator

    def without_the_line_break(batch: list[Any]) -> Any:
        if own["recipe"] == "dpo":
            sides = ("chosen_ids", "rejected_ids")
            return collate([row | {side: row[side][:-1] for side in sides} for row in batch])
        collated = collate(batch)
        collated["labels"][0, -1] = -100
        return collated

    trainer.data_collator = without_the_line_break
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
