"""Timing a recipe's own code against its plain loop, and comparing their memory."""

import gc
import statistics
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import Stopwatch
from vlmcore.config.compute import Compute
from vlmcore.config.train import TrainSettings
from vlmcore.errors import describe
from vlmcore.hardware import find_hardware, local_device
from vlmcore.models.base import Model
from vlmcore.train.engine import Engine
from vlmcore.train.memory import Footprint, choose_for_training


@dataclass(frozen=True)
class Side:
    """One way of doing a case's rows."""

    rows: int
    run: Callable[[], object]
    flops: float | None = None  # in its matrix products


@dataclass(frozen=True)
class Case:
    """All its sides share the weights of `network`."""

    network: Any
    plain: Side
    plain_tokens: int  # in plain's largest pass
    tuned: Callable[..., Side]  # takes settings of `compute`
    gains: dict[str, Callable[[], Side]]  # each adds one gain to the one before, from plain on
    others: dict[str, Callable[[], Side]] = field(default_factory=dict)  # more to set against plain


Build = Callable[[torch.device], Case]
_OPTIONS = {
    "precompute.image_features": {"stored_features": True},
    "compute.flex_attention": {"flex_attention": True},
    "compute.compile": {"compile": True},
}


def compare(build: Build, rounds: int) -> dict[str, Any]:
    device, case = _start(build)
    sides = {"plain": case.plain, "tuned": case.tuned()}
    sides |= {name: make() for name, make in case.others.items()}
    rates, by_wall, peaks = _rates(case, sides, device, rounds)
    result: dict[str, Any] = {"device": _name(device), **rates}
    result["ratio"] = rates["tuned"] / rates["plain"]
    result |= {f"ratio_{name}": rates[name] / rates["plain"] for name in case.others}
    result["ratio_by_wall"] = by_wall["tuned"] / by_wall["plain"]
    result |= {"peak_gib": peaks} if device.type != "cpu" else {}
    if flops := sides["tuned"].flops:
        reached = flops * rates["tuned"] / sides["tuned"].rows
        result["share_of_matmul_rate"] = reached / _matmul_rate(case.network.dtype, device)
    return result


def gains(build: Build, rounds: int) -> dict[str, Any]:
    """Each gain as a factor over all those before it. Fusion is `compute.compile`."""
    device, case = _start(build)
    sides = {"plain": case.plain} | {name: make() for name, make in case.gains.items()}
    sides["fusion"] = case.tuned(compile=True)
    sides["fusion"].run()
    rates = _rates(case, sides, device, rounds)[0]
    factors = {name: rates[name] / rates[before] for before, name in pairwise(rates)}
    return {"device": _name(device), "gains": factors, "ratio": rates["fusion"] / rates["plain"]}


def options(build: Build, rounds: int) -> dict[str, Any]:
    """Each setting's speed over that with none of them, or why it failed."""
    device, case = _start(build)
    bare, factors = case.tuned(stored_features=False), dict[str, float | str]()
    for name, own in _OPTIONS.items():
        try:
            sides = {"bare": bare, name: case.tuned(**{"stored_features": False} | own)}
            rates = _rates(case, sides, device, rounds)[0]
            factors[name] = rates[name] / rates["bare"]
        except Exception as error:
            factors[name] = describe(error)
    return {"device": _name(device), "options": factors}


def memory(build: Build) -> dict[str, Any]:
    """The peak beside the weights, at plain's tokens a pass. It includes the gradients."""
    device, case = _start(build)
    sides = {"plain": case.plain}
    for name, checkpointing in (("tuned", True), ("tuned_without_checkpointing", False)):
        sides[name] = case.tuned(
            pack_tokens=case.plain_tokens, activation_checkpointing=checkpointing
        )
    peaks = {name: _peak_bytes(case, side, device) / 2**20 for name, side in sides.items()}
    return {"device": _name(device), "tokens_a_pass": case.plain_tokens, "peak_mib": peaks}


def _start(build: Build) -> tuple[torch.device, Case]:
    device = local_device()
    torch.manual_seed(0)
    if device.type == "cpu":
        torch.set_num_threads(1)
    return device, build(device)


def _rates(
    case: Case, sides: dict[str, Side], device: torch.device, rounds: int
) -> list[dict[str, float]]:
    """Rows a second by the device's clock and by the wall's, and a GPU's peak GiB."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    warm_up = int(device.type != "cpu")  # a CPU needs none, and the median drops a slow start
    for _ in range(warm_up + rounds):
        for name, side in sides.items():  # in turns, so that they meet the same drift
            _clear(case)
            runs[name].append(_seconds(side.run, device))

    def medians(figure: str) -> dict[str, float]:
        return {x: statistics.median(run[figure] for run in runs[x][warm_up:]) for x in sides}

    clocks = map(medians, (_clock(device), "wall"))
    return [*({x: sides[x].rows / own[x] for x in sides} for own in clocks), medians("peak_gib")]


def _seconds(run: Callable[[], object], device: torch.device) -> dict[str, float]:
    if on_gpu := device.type != "cpu":
        torch.cuda.reset_peak_memory_stats()
    with Stopwatch() as watch:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    return watch.seconds | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0}


def _matmul_rate(dtype: torch.dtype, device: torch.device) -> float:
    side, count = (8192, 200) if device.type == "cuda" else (2048, 2)
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)

    def multiply() -> None:
        for _ in range(count):
            torch.mm(left, right, out=product)

    seconds = statistics.median(_seconds(multiply, device)[_clock(device)] for _ in range(3))
    return count * 2 * side**3 / seconds


def _peak_bytes(case: Case, side: Side, device: torch.device) -> int:
    _clear(case)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        side.run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        side.run()
        _clear(case)
    assert recorded.profiler and recorded.profiler.kineto_results
    changes = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())))


def _clear(case: Case) -> None:
    case.network.zero_grad()
    gc.collect()


def _clock(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "wall"


def _name(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)


def random_network(auto_class: Any, config: Any, device: torch.device) -> Any:
    """A stock model with sdpa: bfloat16 on a GPU, and float32 on a CPU."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    with device:
        return auto_class.from_config(config, dtype=dtype, attn_implementation="sdpa")


def twin(network: Any) -> Any:
    """Modules of its own around the same weights, so that each side can set itself up."""
    return deepcopy(network, {id(weight): weight for weight in network.parameters()})


def checkpointed(network: Any) -> Any:
    own = twin(network).train()
    own.activation_checkpointing_enable()
    own.disable_input_require_grads()  # it would send gradients through frozen parts
    return own


class GradientsOnly(Engine):
    """Stops before the optimizer, as the plain loops do: its state would not fit one GPU."""

    def __init__(
        self, model: Model, device: torch.device, longest: int, dropout: bool, **compute: Any
    ) -> None:
        dtype = "float32" if device.type == "cpu" else "bfloat16"
        wanted = Compute(devices=1, offload=True, **compute)  # the estimate leaves that state out
        footprint, hardware = Footprint.of(model, dtype), find_hardware(wanted)
        choice = choose_for_training(footprint, wanted, hardware, longest, images=False)
        super().__init__(model.to(device), TrainSettings(), choice.compute, device)
        self._wrapped = model
        model.set_up(choice.compute, device)
        model.start_training(dropout)

    def begin_step(self, packs: int, rate_factor: float = 0) -> None:
        self._packs_left = packs
        self.model.zero_grad()

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def _piece(self, name: str, kind: str) -> NoReturn:
        raise TypeError("a benchmark keeps no state")
