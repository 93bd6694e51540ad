"""What a run would reuse or compute, and what it would need. No weights are loaded."""

import shutil
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

from vlmcore.config.train import TrainSettings
from vlmcore.errors import InputError
from vlmcore.hardware import GIB, Hardware
from vlmcore.models.loading.overlays import is_adapter
from vlmcore.models.tuning import adapter_to_continue
from vlmcore.precompute.job import TableJob
from vlmcore.steps.precompute import Precompute, TableStep
from vlmcore.steps.recipe import Recipe, Step
from vlmcore.steps.train import Train
from vlmcore.store.checkpoints import RESUMABLE
from vlmcore.store.files import size_of
from vlmcore.store.root import Entry, Kind, Store
from vlmcore.train.job import TrainJob
from vlmcore.train.memory import Choice, Footprint

_WAITING = {
    "precompute": "it depends on what {} finds",
    "train": "{} has not finished",
    "evaluate": "it depends on the answers",
}


def plan_steps(recipe: Recipe[Any], hardware: Hardware) -> list[dict[str, Any]]:
    """One entry for each step, with its `action` (`reuse`, `compute` or `resume`) and `why`."""
    planned = []
    for step in recipe.all_steps:
        if (awaited := step.recipe.awaited) and step.kind != "prepare":
            sized = _sized_without_rows(step, hardware) if isinstance(step, Train) else {}
            plan = sized | {
                "action": "compute",
                "why": f"it waits for @{', @'.join(sorted(awaited))}",
            }
        elif earlier := step.waits_for():
            why = _WAITING[earlier.kind].format(earlier.label) + step.outlook()
            plan = _foresee(step, hardware) | {"action": "compute", "why": why}
        else:
            plan = _plan_step(step, hardware)
        planned.append({"name": step.label, "disk_bytes": 0} | plan)
    return planned


def plan_without_rows(recipe: Recipe[Any], hardware: Hardware) -> list[dict[str, Any]]:
    """The training steps alone."""
    unknown = {"action": "compute", "why": "its rows are not known"}
    steps = (step for step in recipe.all_steps if isinstance(step, Train) and not step.given)
    return [{"name": x.label, **unknown, **_sized_without_rows(x, hardware)} for x in steps]


def free_bytes(store: Store) -> int:
    """A first plan may come before the store exists."""
    return shutil.disk_usage(next(filter(Path.exists, (store.root, *store.root.parents)))).free


def disk_needed(recipe: Recipe[Any]) -> int:
    """The bytes that the run has still to write. A stage of unknown length counts as a long one."""
    try:
        steps = plan_steps(recipe, Hardware(count=1, memory=0))
    except InputError:  # the step that it is about will report it, and the run ends there
        return 0
    return sum(step["disk_bytes"] for step in steps)


def require_disk(steps: list[dict[str, Any]], store: Store) -> None:
    needed, free = sum(step["disk_bytes"] for step in steps), free_bytes(store)
    if needed > free:
        largest = max(steps, key=lambda step: step["disk_bytes"])
        raise InputError(
            f"this run needs about {needed / GIB:.1f} GiB of disk, {largest['name']} most of all, "
            f"and {store.root} has {free / GIB:.1f} GiB free. Run `vlmflow store gc`, or set "
            "store.path."
        )


def require_host(steps: list[dict[str, Any]]) -> None:
    for step in steps:
        if step["action"] != "reuse" and step.get("host_why"):
            raise InputError(f"{step['name']}: {step['host_why']}")


def _foresee(step: Step, hardware: Hardware) -> dict[str, Any]:
    """With several stages, the steps after the first can be large, and are sized on stand-ins."""
    if len(step.recipe.steps_of(Train)) > 1:
        foreseen = copy(step.recipe)
        foreseen.has_stand_ins = True
        if not (sized := foreseen.step(step.name)).waits_for():
            return _plan_step(sized, hardware)
    if isinstance(step, Precompute) and step.most_bytes:
        return {"most_disk_bytes": step.most_bytes()}
    return _sized_without_rows(step, hardware) if isinstance(step, Train) else {}


def _plan_step(step: Step, hardware: Hardware) -> dict[str, Any]:
    if isinstance(step, Train):
        return _plan_training(step, hardware)
    if isinstance(step, TableStep):
        plan = _plan_tables(step.recipe, jobs := [*step.tables().values()])
        is_idle = step.kind == "evaluate" and "eval" not in step.recipe.prepared
        why = "no rows are held out" if is_idle else "this run needs no table here"
        why = "it sets the model against the champion" if step.kind == "promote" else why
        return plan if jobs else plan | {"why": why}
    reused = all(found.reused for found in step.recipe.prepared.values())
    return {"action": "reuse", "why": "stored already" if reused else "checked and stored just now"}


def _plan_tables(recipe: Recipe[Any], jobs: list[TableJob]) -> dict[str, Any]:
    computed = reused = shards = size = 0
    why = "every row is stored"
    for job in jobs:
        missing = job.missing()
        computed += len(missing)
        reused += job.row_count - len(missing)
        shards += len(job.cut(missing, recipe.config.precompute))
        size += sum(job.sizes(missing))
        if missing and job.table.entry.folder.exists():
            why = f"its table lacks {len(missing)} of these rows"
        elif missing:
            why = _why_new(recipe.store, "tables", job.table.entry)
    return {
        "action": "compute" if computed else "reuse",
        "why": why,
        "rows_computed": computed,
        "rows_reused": reused,
        "shards": shards,
        "disk_bytes": size,
    }


def _plan_training(step: Train, hardware: Hardware) -> dict[str, Any]:
    job, choice = step.job(), step.choose_compute(hardware)
    plan = {
        "steps": job.schedule.steps,
        "rows": len(job.examples),
        **_needs(choice),
        "kept_bytes": _kept_bytes(choice.footprint, job.settings, job.schedule.saves),
        "training": training_of(job, choice.footprint),
        "warnings": [*likely_mistakes(job, hardware)],
    }
    if job.is_finished():
        return plan | {"action": "reuse", "why": "this very model is stored"}
    whole = _stage_bytes(choice.footprint, job.settings, job.schedule.saves) + step.sample_bytes(
        job
    )
    stored = [checkpoint.folder for checkpoint in job.checkpoints.all()]
    plan["disk_bytes"] = max(
        0, whole - sum(map(size_of, [*stored, *job.entry.folder.glob("shards")]))
    )
    if stored:
        return plan | {"action": "resume", "why": f"its newest checkpoint is {stored[-1].name}"}
    return plan | {"action": "compute", "why": _why_new(job.store, "models", job.entry)}


def _needs(choice: Choice) -> dict[str, Any]:
    return {
        "memory_bytes": choice.bytes_needed,
        "compute": choice.compute.model_dump(mode="json"),
        "compute_why": choice.why,
        "memory_fits": choice.fits,
        "host_memory_bytes": choice.host_bytes,
        "host_fits": not choice.host_fault,
        "host_why": choice.host_fault,
    }


def _sized_without_rows(step: Train, hardware: Hardware) -> dict[str, Any]:
    """By the prepared rows in place of its own, or else as a long training on the longest."""
    longest, saves = step.recipe.config.data.max_length, step.settings.keep_checkpoints + 1
    if rows := step.recipe.rows().get("train"):
        longest, saves = rows.lengths()["max"], step.schedule(rows).saves
    choice = step.choose_compute(hardware, longest)
    own = choice.footprint, step.settings, saves
    return _needs(choice) | {"disk_bytes": _stage_bytes(*own), "kept_bytes": _kept_bytes(*own)}


def _stage_bytes(footprint: Footprint, settings: TrainSettings, saves: int) -> int:
    # Older checkpoints are pruned only once the new one is written.
    at_once = settings.keep_checkpoints + 1
    at_once = at_once if settings.chooses_by else min(saves, at_once)
    copies = at_once * (2 if settings.chooses_by else 1) + 2 * min(at_once, RESUMABLE + 1)
    return 4 * footprint.trained * copies + _model_bytes(footprint, settings)


def _kept_bytes(footprint: Footprint, settings: TrainSettings, saves: int) -> int:
    """Once the run has ended, and the optimizer's state is gone."""
    kept = settings.keep_checkpoints
    copies = 2 * kept - 1 if settings.chooses_by else min(saves, kept)
    return 4 * footprint.trained * copies + _model_bytes(footprint, settings)


def _model_bytes(footprint: Footprint, settings: TrainSettings) -> int:
    return 4 * footprint.trained if settings.lora else footprint.weights * footprint.number_bytes


def _why_new(store: Store, kind: Kind, entry: Entry) -> str:
    wanted = entry.description
    differences = [
        sorted(key for key in {*wanted, *other} if wanted.get(key) != other.get(key))
        for other in store.descriptions(kind).values()
        if other["name"] == wanted["name"]
    ]
    if nearest := min(differences, key=len, default=None):
        return f"the nearest stored one differs in {', '.join(nearest)}"
    return "nothing like it is stored"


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
