"""The model and its optimizer under a strategy, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vlmcore.config.compute import Compute
from vlmcore.config.train import TrainSettings
from vlmcore.models.base import Model
from vlmcore.models.tuning import trainable
from vlmcore.store.checkpoints import MOMENTS
from vlmcore.store.deferred import read
from vlmcore.store.tensor_files import TensorPiece
from vlmcore.train.ranks import own_rank, rank_count
from vlmcore.train.rmsprop import RmsProp


class Engine(ABC):
    """Master weights, summed gradients and Adam's moments are float32 under every strategy.

    The model's weights may be deferred. An engine gives each the memory that this rank needs.
    """

    gathers_weights = False  # whether every call of a module is a collective
    optimizer: torch.optim.Optimizer
    _wrapped: nn.Module

    def __init__(
        self, model: Model, settings: TrainSettings, compute: Compute, device: torch.device
    ):
        self.model, self.settings, self.compute, self.device = model, settings, compute, device
        self.rank, self.ranks = own_rank(), rank_count()
        model.in_lockstep = self.gathers_weights and self.ranks > 1
        model.cuda_graphs &= not self.gathers_weights  # gathered weights have no lasting address
        self.moments = MOMENTS if settings.optimizer == "adamw" else MOMENTS[1:]
        self.grad_norm = 0.0  # of the last step, before clipping. Not finite if it was skipped.
        self._packs_left = 0
        self._decays = {name: weight.ndim > 1 for name, weight in trainable(model).items()}

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(model, *args)`. It must return the tensors that `backward` will start from."""
        return self._wrapped(function, *args)

    def begin_step(self, packs: int, rate_factor: float) -> None:
        assert self._packs_left == 0, "the last step did not call backward for every pack"
        self._packs_left = packs
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor

    def backward(self, loss: Tensor) -> None:
        """Add one pack's share of the step's loss. The last pack also clips and steps."""
        assert self._packs_left > 0, "backward was called more often than the step has packs"
        self._packs_left -= 1
        # Strategies average over ranks. A NaN in the gradient makes all ranks skip together.
        scale = torch.where(loss.detach().isfinite(), self.ranks, torch.nan)
        self._backward(loss * scale, last=self._packs_left == 0)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on this rank's device."""
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, number: int) -> int:
        return (
            int(self._reduce(torch.tensor(number), dist.ReduceOp.MAX)) if self.ranks > 1 else number
        )

    def whole_weight(self, name: str) -> Tensor:
        """A trained weight, where `gathers_weights`. All ranks must ask together."""
        raise NotImplementedError

    def pieces(self, kind: str) -> dict[str, TensorPiece]:
        """This rank's part of the `weights`, `exp_avg` or `exp_avg_sq`. No two ranks' overlap."""
        return {name: self._piece(name, kind) for name in self._decays}

    @torch.no_grad()
    def restore(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """Reads what this rank holds of each. A step must have run, so that Adam's state exists."""
        for name, tensor in tensors.items():
            self._fill(name, kind, tensor)

    def restore_update_count(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)

    def _new_optimizer(self, weights: dict[str, Any]) -> torch.optim.Optimizer:
        settings = self.settings
        rates: dict[Any, float] = settings.part_learning_rates
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, weight in weights.items():
            rate = rates.get(self.model.part_of(name), settings.rate)
            groups.setdefault((rate, settings.weight_decay * self._decays[name]), []).append(weight)
        listed = [
            {"params": members, "peak_lr": rate, "lr": rate, "weight_decay": decay}
            for (rate, decay), members in groups.items()
        ]
        if settings.optimizer == "rmsprop":
            return RmsProp(listed, settings.betas[1])
        return torch.optim.AdamW(listed, betas=settings.betas, fused=True)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        tensor = tensor.detach().to(self.device, non_blocking=True, copy=True)
        if self.ranks > 1:
            dist.all_reduce(tensor, operation)
        return tensor

    @abstractmethod
    def _backward(self, loss: Tensor, last: bool) -> None: ...

    @abstractmethod
    def _piece(self, name: str, kind: str) -> TensorPiece: ...

    def _fill(self, name: str, kind: str, whole: Tensor) -> None:
        piece = self._piece(name, kind)
        piece.values.copy_(read(whole, piece.span))
