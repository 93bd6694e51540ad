"""The model that is being trained, whole on this rank and without gradient, to sample from."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from vlmcore.models.base import Model
from vlmcore.models.loading.deferred import materialise, replace_weights
from vlmcore.models.loading.overlays import own_name
from vlmcore.models.tuning import trainable
from vlmcore.store.deferred import forget, read
from vlmcore.train.engine import Engine
from vlmcore.train.job import TrainJob


class Policy:
    """Under a strategy that shards the weights, they are gathered once for each call, into a copy.

    Gathering each layer for each token would be slow, and would hold all ranks in step.
    """

    def __init__(self, job: TrainJob, model: Model) -> None:
        self._job = job
        # Those that are deferred take no memory, and are read from their files at each use.
        self._start = {name: x.detach().clone() for name, x in trainable(model).items()}
        self._copy: Model | None = None

    def now(self, engine: Engine, function: Callable[..., Any], *args: Any) -> Any:
        """`function(model, *args)`. All ranks must call this together."""
        names = self._start if engine.gathers_weights else ()
        return self._call(
            engine, {name: engine.whole_weight(name) for name in names}, function, args
        )

    def at_the_start(self, engine: Engine, function: Callable[..., Any], *args: Any) -> Any:
        """The same with the weights that training began with. A new adapter is off in them."""
        weights = {
            name: read(x).to(engine.device, non_blocking=True) for name, x in self._start.items()
        }
        forget()
        return self._call(engine, weights, function, args)

    @torch.no_grad()
    def _call(self, engine: Engine, weights: Mapping[str, Tensor], function: Any, args: Any) -> Any:
        model = self._whole(engine).eval()
        placed = {
            f"network.{name}": weights[own_name(name)].to(weight.dtype)
            for name, weight in model.network.named_parameters()
            if own_name(name) in weights
        }
        try:
            return functional_call(model, placed, (function, *args))
        finally:
            engine.model.start_training(self._job.objective.dropout)

    def _whole(self, engine: Engine) -> Model:
        if not engine.gathers_weights:
            return engine.model
        if self._copy is None:
            self._copy = model = self._job.tuned()[0]
            replace_weights(
                model, lambda x: torch.empty(0, dtype=x.dtype) if x.requires_grad else x
            )
            materialise(model, engine.device)
            model.set_up(engine.compute, engine.device)
            model.feature_writer = engine.model.feature_writer
        return self._copy
