"""What a stage will train, and the settings that are likely to be mistakes."""

from collections.abc import Iterator
from typing import Any

from vlmcore.hardware import Hardware
from vlmcore.models.overlays import is_adapter
from vlmcore.models.tuning import adapter_to_continue
from vlmcore.train.job import TrainJob
from vlmcore.train.memory import Footprint


def training_of(job: TrainJob, footprint: Footprint) -> dict[str, Any]:
    settings, schedule = job.settings, job.schedule
    return {
        "method": _method(job),
        "parts": settings.parts,
        "trainable_parameters": footprint.trained,
        "parameters": footprint.weights,
        "learning_rate": settings.rate * schedule.peak_factor,
        "global_batch": settings.batch,
        "epochs": schedule.steps / schedule.steps_per_epoch,
        "lengths": job.examples.lengths(),
    }


def likely_mistakes(job: TrainJob, hardware: Hardware) -> Iterator[str]:
    settings, lora = job.settings, job.settings.lora
    rate = settings.part_learning_rates.get("language_model", settings.rate)
    rate *= job.schedule.peak_factor
    if lora and "language_model" in lora.parts and rate <= settings.usual.lora_rate / 10:
        yield (
            f"{rate:g} is a rate for a full fine-tune, at which LoRA learns little. Leave "
            "learning_rate out, and it follows the method"
        )
    if (sequences := settings.batch * job.objective.pieces) < hardware.count:
        yield (
            f"train.global_batch counts over all devices, so {hardware.count - sequences} of the "
            f"{hardware.count} would be idle"
        )
    is_full = not lora and "language_model" in settings.parts
    if is_full and job.source.overlays and is_adapter(job.source.overlays[-1]):
        yield (
            "it starts from a LoRA adapter, and will train all the weights. To go on with that "
            "adapter, set train.lora.same_adapter: true"
        )


def _method(job: TrainJob) -> str:
    if not (lora := job.settings.lora):
        return "full fine-tuning"
    r, alpha, dora, rslora = lora.r, lora.alpha, lora.dora, lora.rslora
    if lora.same_adapter:
        own = adapter_to_continue(job.source, lora)
        r, alpha, dora, rslora = own.r, own.lora_alpha, own.use_dora, own.use_rslora
    name = "the same " * lora.same_adapter + "rs" * rslora + ("DoRA" if dora else "LoRA")
    return f"{name} (r {r}, alpha {alpha:g})"
