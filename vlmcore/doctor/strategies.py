"""The checks that all ranks make together, up to training the tiny model under each strategy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.doctor.devices import (
    LINKS,
    OTHER_DEVICE,
    TOLERANCE,
    check_attention,
    check_collectives,
    gap,
)
from vlmcore.doctor.findings import Finding, attempt, failed, passed
from vlmcore.models.families.registry import family_of
from vlmcore.store.checkpoints import MOMENTS, WEIGHTS
from vlmcore.store.files import refresh_listing, remove
from vlmcore.train.job import TrainJob
from vlmcore.train.loop import Trainer
from vlmcore.train.ranks import from_each, own_rank

RANK_CHECKS = ("attention", "collectives", "ddp", "zero2", "zero3", "fsdp")
_ROWS_A_PACK = 2


def check_rank(job: TrainJob, own: Compute, device: torch.device) -> Iterator[tuple[str, Finding]]:
    """Each finding comes before the next collective, for which a failed rank would not be met."""
    checks: dict[str, tuple[Callable[[], Finding], str]] = {
        "attention": (partial(check_attention, device, getattr(torch, job.dtype)), OTHER_DEVICE),
        "collectives": (partial(check_collectives, device), LINKS),
    }
    for name in RANK_CHECKS[len(checks) :]:
        checks[name] = (partial(check_strategy, job, name, own, device), _remedy(name))
    for name, check in checks.items():
        yield name, (finding := attempt(*check))
        if any(from_each(name == "collectives" and finding.state == "failed")):
            return


def _remedy(strategy: str) -> str:
    library = "deepspeed" if strategy.startswith("zero") else "torch"
    return (
        f"Set compute.strategy to one that passed, or install the {library} of requirements.lock."
    )


def check_strategy(job: TrainJob, strategy: str, own: Compute, device: torch.device) -> Finding:
    job = replace(job, name=strategy)
    settings = {"strategy": strategy, "offload": own.offload is True, "loader_workers": 0}
    settings |= {"activation_checkpointing": True, "compile": False}
    settings["pack_tokens"] = _ROWS_A_PACK * job.examples.lengths()["max"]
    compute = own.model_copy(update=settings)
    Trainer(job, compute, device).train()
    unbroken = _saved(job, 2, WEIGHTS)
    # After one step, Adam's first moment is the gradient times 1 - beta.
    gradient = _saved(job, 1, MOMENTS[0]) / (1 - job.settings.betas[0])
    from_each(None)  # all have read what is about to go
    if own_rank() == 0:
        remove(job.checkpoints.at(2).folder)
    resumed = Trainer(job, compute, device)
    resumed_after = resumed.step
    resumed.train()
    before, tolerance = _saved(job, 1, WEIGHTS), TOLERANCE[getattr(torch, job.dtype)]
    drift = gap(_saved(job, 2, WEIGHTS) - before, unbroken - before)
    if (error := gap(gradient, _plain_gradient(job))) > tolerance:
        return failed(f"its gradient is off by {error:.1e} of one device's", _remedy(strategy))
    if resumed_after != 1 or drift > tolerance:
        return failed("a resumed run does not end as the unbroken one did", _remedy(strategy))
    return passed(f"its gradient is within {error:.0e} of one device's, and it saves and resumes")


def _saved(job: TrainJob, step: int, kind: str) -> Tensor:
    from_each(None)  # the last rank has published it
    refresh_listing((checkpoint := job.checkpoints.at(step)).folder)
    return _joined(dict(checkpoint.tensors(kind)))


def _plain_gradient(job: TrainJob) -> Tensor:
    """Of the first step, by the stock model's own loss, a row at a time on the CPU."""
    network = family_of(job.source).read_network(job.source, job.dtype).float()
    rows = list(job.examples.select(job.schedule.rows_of(1)))
    targets = sum(sum(row["target"]) for row in rows)
    for row in rows:
        ids, is_target = torch.tensor([row["input_ids"]]), torch.tensor([row["target"]])
        loss = network(input_ids=ids, labels=ids.where(is_target, -100)).loss
        (loss * is_target.sum() / targets).backward()
    return _joined({name: weight.grad for name, weight in network.named_parameters()})


def _joined(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()
