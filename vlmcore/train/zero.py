"""DeepSpeed's ZeRO stages 2 and 3."""

import logging
import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from torch import Tensor, nn

from vlmcore.models.loading.deferred import materialise, replace_weights
from vlmcore.models.tuning import trainable
from vlmcore.store.checkpoints import WEIGHTS
from vlmcore.store.deferred import read
from vlmcore.store.tensor_files import TensorPiece
from vlmcore.train.engine import Engine
from vlmcore.train.ranks import even_span

_OLD_NAMES = "`torch.distributed.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated"


class Zero2(Engine):
    """The gradients and the optimizer's state are sharded."""

    stage = 2

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        fragments.logger.setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", _OLD_NAMES, FutureWarning)  # else at each collective
        # On a CPU this extension needs a compiler and a minute, and gloo does the same job.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())
        dtype = self.model.dtype
        config = _merged(self._config(dtype), self.compute.deepspeed)
        self._place(config)
        self._weights = trainable(self.model)
        self.optimizer = self._new_optimizer(self._weights)
        self._engine = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=config
        )[0]
        self._wrapped = self._engine
        if not self.gathers_weights:
            self._allocate_moments()

    def _place(self, config: dict[str, Any]) -> None:
        materialise(self.model, self.device)

    def _allocate_moments(self) -> None:
        """ZeRO-2 links each weight to its moments once, when only the first group has any."""
        for group in self.optimizer.param_groups:
            for shard in group["params"]:
                moments = {kind: torch.zeros_like(shard) for kind in self.moments}
                self.optimizer.state[shard] = {"step": shard.new_zeros(()), **moments}

    def _config(self, dtype: torch.dtype) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": self.stage}
        # DeepSpeed allocates its buckets whole, and its default is 500 million numbers.
        weights = sum(weight.numel() for weight in trainable(self.model).values())
        zero["reduce_bucket_size"] = min(weights, 2 * 10**8)
        if self.compute.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.device.type != "cpu"}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,  # `_backward` marks each step's end instead
            "gradient_clipping": self.settings.max_grad_norm,
            "bf16": {"enabled": dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,  # `RmsProp` treats each number alone too
            "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        }

    def _backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss)
        if last:
            # DeepSpeed must skip a bad step itself, or ZeRO-2 carries its gradient into the next.
            self._engine.step()
            applied = self._engine.was_step_applied()
            self.grad_norm = float(self._engine.get_global_grad_norm()) if applied else math.nan

    def _piece(self, name: str, kind: str) -> TensorPiece:
        """The ranks divide each group of weights end to end, so most hold none of a given one."""
        weight: Any = self._weights[name]
        if (fragment := weight._hp_mapping) is None:
            return TensorPiece(weight.shape, 0, torch.empty(0))
        values = fragment.get_hp_fragment(None if kind == WEIGHTS else kind)
        return TensorPiece(weight.shape, fragment.lp_fragment_address.start, values.detach())


class Zero3(Zero2):
    """The weights are sharded too."""

    stage = 3
    gathers_weights = True

    def _place(self, config: dict[str, Any]) -> None:
        """DeepSpeed divides only a whole weight, so the ranks put one together at a time."""
        divide = partial(deepspeed.zero.Init, config_dict_or_path=config, dtype=self.model.dtype)

        def divided(weight: nn.Parameter) -> nn.Parameter:
            own = self._own_part(weight).to(self.device)
            whole = own.new_empty(self.ranks, len(own))
            dist.all_gather(list(whole), own)
            whole = read(whole, slice(weight.numel())).view(weight.shape)
            weight = nn.Parameter(whole, weight.requires_grad)
            divide(module=nn.ParameterList([weight]))
            return weight

        replace_weights(self.model, divided)
        divide(module=self.model)  # which also looks for modules that must stay in float32
        self.model.to(self.device)

    def whole_weight(self, name: str) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight := self._weights[name]]):
            return weight.detach().clone()

    def _own_part(self, whole: Tensor) -> Tensor:
        """Padded to the length that every rank's has."""
        own = read(whole, even_span(whole.numel(), self.rank, self.ranks))
        return nn.functional.pad(own, (0, math.ceil(whole.numel() / self.ranks) - len(own)))

    def _piece(self, name: str, kind: str) -> TensorPiece:
        weight: Any = self._weights[name]
        # `safe_get_local_*` would bring offloaded state to the device, where all would not fit.
        padded, _ = weight._z3_optimizer._get_fp32_opt_state_partition(
            weight, release_swap_buffers=True, optim_state_key=None if kind == WEIGHTS else kind
        )
        if weight._z3_optimizer.swap_optimizer:  # from NVMe, into a buffer that the next reuses
            padded = padded.clone()
        span = even_span(weight.ds_numel, self.rank, self.ranks)
        return TensorPiece(weight.ds_shape, span.start, padded.detach()[: span.stop - span.start])

    def _fill(self, name: str, kind: str, whole: Tensor) -> None:
        weight, own = self._weights[name], self._own_part(whole)
        if kind == WEIGHTS:
            fragments.safe_set_local_fp32_param(weight, own)
        else:
            fragments.safe_set_local_optimizer_state(weight, own, kind)


def _merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in extra.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
