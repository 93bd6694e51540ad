"""One training rank, as torchrun or a node starts it."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmcore.errors import InputError, describe
from vlmcore.hardware import Hardware, local_device
from vlmcore.lifeline import exit_with_owner
from vlmflow.tasks.compute import checkup
from vlmflow.tasks.compute.preemption import pending_warning
from vlmflow.tasks.compute.ranks import RANK_LOST
from vlmflow.tasks.compute.worker import open_recipe
from vlmflow.tasks.compute.workload import Attempt, Workload
from vlmflow.tasks.services.processes import begin_child

if TYPE_CHECKING:
    from torch import device as Device

    from vlmcore.steps.recipe import Recipe
    from vlmcore.train.memory import Choice

log = logging.getLogger(__name__)


def train(
    workload: Workload,
    attempt: Attempt,
    recipe: "Recipe[Any]",
    hardware: Hardware,
    device: "Device",
) -> None:
    """To the finished model, or to a checkpoint once asked. Any failure goes to `attempt`."""
    import torch.distributed as dist

    from vlmcore.steps.train import Train
    from vlmcore.train.loop import Trainer

    def should_stop() -> bool:
        return bool(pending_warning()) or (not is_ranked and workload.is_requested("save"))

    is_ranked, choice = dist.is_initialized(), None
    is_first = not is_ranked or dist.get_rank() == 0
    try:
        step = recipe.step(workload.step, Train)
        job, choice = step.job(), step.choose_compute(hardware)
        if choice.host_fault:  # a job's nodes are known only now
            raise InputError(choice.host_fault)
        if is_first:
            chosen = choice.compute.model_dump(mode="json")
            memory = {"planned": choice.bytes_needed, "device": hardware.memory}
            attempt.training.append({"compute": chosen, "why": choice.why, "memory": memory})
        trainer = Trainer(job, choice.compute, device, prune=not recipe.config.store.mirror)
        if is_first and trainer.step:
            attempt.training.append({"resumed_from": trainer.step})
        rung = workload.spec.rung
        trainer.train(rung.step if rung else None, should_stop)
        is_paused = bool(rung and trainer.step == rung.step and not trainer.is_finished)
        if rung and is_paused:
            trainer.judge(rung)
        if is_ranked:
            dist.barrier()
            dist.destroy_process_group()
        if is_first and trainer.is_finished:
            job.write_model()
        elif is_first and not is_paused:
            attempt.report(
                f"a signal stopped it after step {trainer.step}, which is saved", "stopped"
            )
    except Exception as error:
        log.exception("training failed", extra={"for_page": True})
        attempt.report(_cause(error, choice))


def _cause(error: Exception, choice: "Choice | None" = None) -> str:
    from torch.distributed import DistError

    from vlmcore.precompute.shards import is_out_of_memory

    if is_out_of_memory(error):
        remedies = ["a lower compute.pack_tokens", *(choice.savings() if choice else ())]
        return f"it ran out of memory. Retry with {', or '.join(remedies)}"
    # Had the other rank failed by itself, its cause would stand first.
    is_cut_off = isinstance(error, DistError) or "gloo/transport" in str(error)
    return RANK_LOST if is_cut_off else describe(error)


def main(folder: str, nodes: str) -> None:
    begin_child()
    exit_with_owner(os.getppid())  # torchrun, without which the node would free the devices
    from vlmcore.train.ranks import join

    attempt = Attempt(Path(folder))
    workload = Workload.of(attempt)
    try:
        device, recipe = local_device(int(os.environ["LOCAL_RANK"])), open_recipe(workload)
        facts = [attempt.facts(index)["hardware"] for index in range(int(nodes))]
        if workload.spec.checkup:
            join(device, checkup.TIMEOUT)
            checkup.check_this_rank(workload, attempt, recipe, device)
        else:
            join(device)
            train(
                workload,
                attempt,
                recipe,
                Hardware.joined([Hardware(**own) for own in facts]),
                device,
            )
    except Exception as error:
        log.exception("the rank did not start")
        attempt.report(_cause(error))
    os._exit(0)  # an orderly exit could wait for a collective, or for helpers that block SIGTERM


if __name__ == "__main__":
    main(*sys.argv[1:])
