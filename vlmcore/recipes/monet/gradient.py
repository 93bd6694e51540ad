"""One pack's loss, whose gradient is the stage's.

With z the latents as inputs and h the hidden states that they were copied from:

    g = d(CE + through_latents * alignment) / dz
    loss = CE + direct * alignment + <h, g>

Only the tokens from a row's first latent on contribute to g. So g takes a short pass over those,
on the rollout's cache, and the whole pack goes forward with gradient just once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from vlmcore.kernels.latent_losses import alignment, weighted_cross_entropy
from vlmcore.kernels.latent_visibility import Role
from vlmcore.models.processing.packs import Inputs, PackedRows
from vlmcore.models.staged import StagedVisionModel
from vlmcore.recipes.monet.config import Monet
from vlmcore.recipes.monet.rollout import Rollout
from vlmcore.recipes.monet.structure import Structure
from vlmcore.train.engine import Engine

# Cross-entropy; right and all observation tokens; the start tokens' probability and count.
SUMS = ("ce", "right", "observed", "opened", "blocks")


def target_roles(method: Monet) -> tuple[Role, ...]:
    text = () if method.only_predict_observations else (Role.ANSWER, Role.LATENT_START)
    tags = (Role.OBSERVATION_START, Role.OBSERVATION_END) if method.predict_observation_tags else ()
    return (Role.OBSERVATION, *text, *tags)


@dataclass(frozen=True)
class Aligning:
    """Which states are drawn towards the teacher's, and how strongly."""

    roles: Sequence[Role]
    layers: Sequence[int]
    axis: str
    through_latents: float
    direct: float


@dataclass(frozen=True)
class MonetBatch:
    """A pack with its roles, its targets and the teacher's states."""

    pack: PackedRows
    structure: Structure
    targets: Tensor  # their indexes in the pack
    weights: Tensor  # [targets]
    teacher: Tensor | None = None  # [layers, aligned positions, width]. A filler has none.

    @classmethod
    def of(cls, pack: PackedRows, structure: Structure, emphasis: float, method: Monet) -> Self:
        targets = structure.where(*target_roles(method))
        weights = torch.where(structure.roles[targets] == Role.OBSERVATION, emphasis, 1.0)
        return cls(pack, structure, targets, weights)


class Sums(NamedTuple):
    """Over a pack's rows. Only `loss` has a gradient, and its value means nothing."""

    loss: Tensor
    metrics: Tensor  # `SUMS`, then alignment by layer


def pack_sums(engine: Engine, batch: MonetBatch, aligning: Aligning | None) -> Sums:
    """Stage 1 has no `aligning`, and no latents."""
    inputs = Inputs(*engine.run(_embed, batch.pack))
    latents = slope = None
    if aligning:
        if batch.teacher is not None:
            batch = replace(batch, teacher=batch.teacher.to(engine.device, non_blocking=True))
        passes = max(map(len, batch.structure.latent_places()))
        passes = engine.max(passes) if engine.model.in_lockstep else passes
        wants_slope = torch.is_grad_enabled()
        # A call of its own, since sharded strategies let go of the weights after a backward pass.
        with torch.no_grad():
            latents, slope = engine.run(_roll_out, inputs, batch, aligning, passes, wants_slope)
    return Sums(*engine.run(_whole_pass, inputs, batch, aligning, latents, slope))


def _embed(model: StagedVisionModel, pack: PackedRows) -> tuple[Any, ...]:
    """As a tuple, in which every strategy finds the tensors to hook."""
    return tuple(vars(model.embed(pack)).values())


def _roll_out(
    model: StagedVisionModel,
    inputs: Inputs,
    batch: MonetBatch,
    aligning: Aligning,
    passes: int,
    wants_slope: bool,
) -> tuple[Tensor, Tensor | None]:
    """z, and g."""
    rollout = Rollout(model, inputs, batch.structure, passes)
    if not wants_slope:
        return rollout.latents, None
    reached = torch.isin(batch.targets - 1, rollout.tail).nonzero()[:, 0]
    targets = batch.targets[reached]
    with torch.enable_grad():
        latents = rollout.latents.clone().requires_grad_()
        states = rollout.replay(latents, aligning.layers, batch.structure.where(*aligning.roles))
        tokens = batch.pack.input_ids[targets].to(model.device, non_blocking=True)
        log_probs, _ = model.head(states.last[rollout.in_tail(targets - 1)], tokens)
        # The earlier targets still count in each row's weighted mean.
        log_probs = log_probs.new_zeros(len(batch.targets)).index_copy(
            0, reached.to(model.device, non_blocking=True), log_probs
        )
        gap = _alignment(states.layers, batch, aligning).mean()
        loss = _cross_entropy(log_probs, batch) + aligning.through_latents * gap
        return rollout.latents, torch.autograd.grad(loss, latents)[0]


def _whole_pass(
    model: StagedVisionModel,
    inputs: Inputs,
    batch: MonetBatch,
    aligning: Aligning | None,
    latents: Tensor | None,
    slope: Tensor | None,
) -> tuple[Tensor, Tensor]:
    structure = batch.structure
    layers, roles = (aligning.layers, aligning.roles) if aligning else ((), ())
    pads, at, before, tokens, observed, opens = (
        x.to(model.device, non_blocking=True)
        for x in (
            *(structure.where(Role.LATENT), structure.where(*roles), batch.targets - 1),
            batch.pack.input_ids[batch.targets],
            structure.roles[batch.targets] == Role.OBSERVATION,
            structure.roles[batch.targets] == Role.LATENT_START,
        )
    )
    if latents is not None:
        inputs = replace(inputs, embeds=inputs.embeds.index_copy(0, pads, latents))
    states = model.decode(inputs, structure.attention(model), layers, at)
    log_probs, is_top = model.head(states.last[before], tokens)
    loss = _cross_entropy(log_probs, batch)
    metrics = [loss, (is_top & observed).sum(), observed.sum()]
    metrics += [(log_probs.detach().exp() * opens).sum(), opens.sum()]
    if aligning:
        with torch.set_grad_enabled(torch.is_grad_enabled() and aligning.direct > 0):
            by_layer = _alignment(states.layers, batch, aligning)
        loss = loss + aligning.direct * by_layer.mean()
        metrics += by_layer.unbind()
    if slope is not None:
        loss = loss + (states.last[pads - 1].float() * slope.float()).sum()
    return loss, torch.stack([metric.detach().float() for metric in metrics])


def _cross_entropy(log_probs: Tensor, batch: MonetBatch) -> Tensor:
    counts = torch.tensor(batch.structure.counts(batch.targets))
    weights, counts = (x.to(log_probs.device, non_blocking=True) for x in (batch.weights, counts))
    return weighted_cross_entropy(log_probs, weights, counts).sum()


def _alignment(student: Tensor | None, batch: MonetBatch, aligning: Aligning) -> Tensor:
    """[layers], summed over the rows."""
    assert student is not None
    teacher = student.detach() if batch.teacher is None else batch.teacher
    counts = batch.structure.counts(batch.structure.where(*aligning.roles))
    return alignment(student, teacher, counts, aligning.axis).sum(0)
