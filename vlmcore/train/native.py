"""The strategies that are torch's own: `single`, `ddp` and `fsdp`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from vlmcore.models.loading.deferred import materialise, replace_weights
from vlmcore.models.tuning import trainable
from vlmcore.store.checkpoints import WEIGHTS
from vlmcore.store.deferred import forget, read, shape_only
from vlmcore.store.tensor_files import TensorPiece
from vlmcore.train.engine import Engine
from vlmcore.train.ranks import even_span


class _Native(Engine):
    _masters: dict[str, Any]

    def _step(self) -> None:
        for master in self._masters.values():
            if master.grad is None:  # an unused weight decays here as it does under DeepSpeed
                master.grad = torch.zeros_like(master)
        gradients = [_local(master.grad) for master in self._masters.values()]
        squared = torch.nn.utils.get_total_norm(gradients).double().square()
        self.grad_norm = math.sqrt(self.sum(squared) if self.gathers_weights else squared)
        if math.isfinite(self.grad_norm):
            if 0 < (limit := self.settings.max_grad_norm) < self.grad_norm + 1e-6:
                torch._foreach_mul_(gradients, limit / (self.grad_norm + 1e-6))
            self.optimizer.step()
        self.optimizer.zero_grad()

    def _held(self, name: str, kind: str) -> Tensor:
        master = self._masters[name]
        return master.detach() if kind == WEIGHTS else self.optimizer.state[master][kind]


class Replicated(_Native):
    """Every rank holds the whole model.

    Under bfloat16 the model itself is bfloat16, as it is in precompute and under the other
    strategies. Autocast over float32 weights would round differently from the stored reference.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        materialise(self.model, self.device)
        self._wrapped = self.model
        self._weights = trainable(self.model)
        home = torch.device("cpu") if self.compute.offload else self.device
        self._apart = any(
            w.dtype != torch.float32 or w.device != home for w in self._weights.values()
        )
        self._masters = {
            name: weight.detach().to(home, torch.float32, copy=True) if self._apart else weight
            for name, weight in self._weights.items()
        }
        self.optimizer = self._new_optimizer(self._masters)
        if self.ranks > 1:
            self._wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # A bfloat16 gradient is reduced after every pack, so that the packs add up in float32.
        waits = self._packs_left > 1 and not self._apart
        ddp = self._wrapped
        with ddp.no_sync() if waits and isinstance(ddp, DistributedDataParallel) else nullcontext():
            return super().run(function, *args)

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        if self._apart:
            for weight, master in zip(self._weights.values(), self._masters.values(), strict=True):
                if weight.grad is None:
                    continue
                if master.grad is None:
                    master.grad = weight.grad.to(master.device, torch.float32)
                else:
                    master.grad += weight.grad.to(master.device)
                weight.grad = None
        if last:
            self._step()
            if self._apart:
                with torch.no_grad():
                    torch._foreach_copy_(list(self._weights.values()), list(self._masters.values()))

    def _piece(self, name: str, kind: str) -> TensorPiece:
        """Each rank has it all, and takes its turn at a part."""
        held = self._held(name, kind)
        span = even_span(held.numel(), self.rank, self.ranks)
        return TensorPiece(held.shape, span.start, read(held, span))

    def _fill(self, name: str, kind: str, whole: Tensor) -> None:
        self._held(name, kind).copy_(read(whole))


class FullySharded(_Native):
    """FSDP2, with each block as a unit."""

    gathers_weights = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        dtype = self.model.dtype
        offload = self.compute.offload and self.device.type != "cpu"
        mesh = init_device_mesh(self.device.type, (self.ranks,))
        values = dict(self.model.named_parameters())
        replace_weights(
            self.model, lambda x: shape_only(x.shape, torch.float32 if x.requires_grad else x.dtype)
        )
        for module in (*self.model.blocks(), self.model):
            fully_shard(
                module,
                mesh=mesh,
                # Casting a block's inputs would round Qwen's float32 rotary tables.
                mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
            )
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        self.model.to_empty(device="cpu" if offload else self.device)
        for name, buffer in buffers.items():
            path, _, last = name.rpartition(".")
            setattr(self.model.get_submodule(path), last, buffer.to(self.device))
        with torch.no_grad():
            for name, weight in self.model.named_parameters():
                piece = self._piece_of(weight)
                piece.values.copy_(read(values.pop(name), piece.span))
        forget()
        self._wrapped = self.model
        self._masters = trainable(self.model)
        self.optimizer = self._new_optimizer(self._masters)

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        if last:
            self._step()

    def whole_weight(self, name: str) -> Tensor:
        return self._masters[name].detach().to(self.device, self.model.dtype).full_tensor()

    def _piece(self, name: str, kind: str) -> TensorPiece:
        return self._piece_of(self._held(name, kind))

    def _piece_of(self, sharded: Tensor) -> TensorPiece:
        rows = even_span(len(sharded), self.rank, self.ranks)
        start = rows.start * sharded.shape[1:].numel()
        return TensorPiece(sharded.shape, start, _local(sharded).detach().view(-1))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
