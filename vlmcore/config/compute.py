"""How the work is carried out. None of these settings changes a result."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    model_validator,
)

from vlmcore.config.fields import Section

Strategy = Literal["single", "ddp", "zero2", "zero3", "fsdp"]
Share = Annotated[float, Field(gt=0, lt=1)]


class PrecomputeSettings(Section):
    """How tables are cut into shards, and what happens when one fails."""

    shard_rows: PositiveInt | Literal["auto"] = "auto"
    """Rows in one shard, which is one Prefect task. `auto`: 256, or a thousandth of the rows."""
    shard_bytes: PositiveInt = 2**31
    """A shard also ends when its values reach this size."""
    retries: NonNegativeInt = 2
    """Further tries for a shard that fails."""
    max_failed_rows: NonNegativeInt = 0
    """The run goes on without up to this many rows that fail alone."""
    devices_per_model: PositiveInt | Literal["auto"] = "auto"
    """GPUs of a node that share one frozen model's layers. `auto`: as few as hold it."""
    image_features: bool | Literal["auto"] = "auto"
    """Stores a frozen tower's output for each image. `auto`: if that saves the run time."""


class Slurm(Section):
    """The job that is submitted for each step."""

    partition: str | None = None
    """The partition. By default, the cluster's."""
    account: str | None = None
    """The account to charge."""
    time: str = "4:00:00"
    """One job's time limit, as `sbatch` takes it. A step that needs longer is requeued."""
    gpus_per_node: NonNegativeInt = 1
    """GPUs on each of `compute.nodes`. With 0, the jobs run on CPUs."""
    cpus_per_node: PositiveInt | None = None
    """By default 8 for each GPU, or without GPUs one for each of `compute.devices`."""
    save_seconds: int = Field(300, ge=1, le=65535)
    """How long before the time limit training is told to save a checkpoint."""
    options: dict[str, StrictBool | str] = Field(default_factory=dict)
    """More `sbatch` options by their long names, as in `{qos: high, mem: 0, exclusive: true}`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.options:
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise ValueError(f"options: {name!r} should be a long name, such as mem-per-gpu")
            if name in _SLURM_OWNED:
                raise ValueError(f"options: {name} {_SLURM_OWNED[name]}")
        # The values go into a script, where a new line would start a command.
        for name, value in {**self.options, **self.model_dump(exclude={"options"})}.items():
            if isinstance(value, str) and not (value and value.isprintable()):
                raise ValueError(f"{name} should be one line of text")
        # Slurm may send the signal a minute early.
        if _seconds(self.time) <= self.save_seconds + 60:
            raise ValueError("time should be over a minute longer than save_seconds")
        return self


def _seconds(limit: str) -> float:
    if limit.upper() in ("UNLIMITED", "INFINITE", "0"):
        return float("inf")
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", limit):
        raise ValueError("time should be minutes, HOURS:MM:SS or DAYS-HH:MM:SS")
    days, _, rest = limit.rpartition("-")
    numbers = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(numbers, units, strict=False))


class Compute(Section):
    """The devices, and how the work is shared among them."""

    devices: PositiveInt | list[NonNegativeInt] | None = None
    """A count or list of each node's GPUs, by default all. Without any, a count of processes."""
    nodes: PositiveInt | None = None
    """By default all that the command was started on or allocated, and with `slurm` one."""
    slurm: Slurm | None = None
    """Submits each step that needs devices as a Slurm job of its own."""
    strategy: Literal["auto"] | Strategy = "auto"
    """How training is spread over the devices. `auto` picks what fits in memory."""
    pack_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens in one forward pass. A longer row gets a pass of its own."""
    activation_checkpointing: bool | Share | Literal["auto"] = "auto"
    """Recomputes activations in all layers, or a share such as 0.5. `auto`: all, if it must."""
    offload: bool | Literal["auto"] = "auto"
    """Keeps master weights and optimizer state in host memory. `auto` does so as a last resort."""
    compile: bool = False
    """Compiles the model's MLPs and norms with `torch.compile`."""
    flex_attention: bool = False
    """Trains `monet` and `chair_dpo` with FlexAttention on a GPU. It has not yet run on one."""
    answers_at_once: PositiveInt = 64
    """How many answers a rank samples together, in `grpo` and `vlpo`. Each takes a cache."""
    cuda_graphs: bool = False
    """Replays the decoder's step as a CUDA graph. It has not yet run on a GPU."""
    loader_workers: NonNegativeInt | Literal["auto"] = "auto"
    """Processes for each rank that build packs ahead of the step."""
    fork: bool = True
    """On one machine, workers and ranks are forks of a process that has done their imports."""
    stall_minutes: PositiveFloat | None = 60
    """A step that makes no progress for this long fails, with stack traces. `null` is no limit."""
    function_seconds: float = Field(60, gt=0, le=10**6)
    """How long one call of your own metric or reward may take."""
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """Extra DeepSpeed settings, merged over vlmflow's own."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.devices, list) and not 0 < len(set(self.devices)) == len(self.devices):
            raise ValueError("devices must list each GPU once, and at least one")
        if owned := sorted(set(self.deepspeed) & _DEEPSPEED_MATHS):
            raise ValueError(f"deepspeed.{owned[0]} would change the maths; use the train section")
        if self.deepspeed and self.strategy not in ("zero2", "zero3"):
            raise ValueError("deepspeed settings need strategy: zero2 or zero3")
        if "stage" in self.deepspeed.get("zero_optimization", ()):
            raise ValueError("choose the ZeRO stage with compute.strategy")
        if not self.deepspeed.get("zero_optimization", {}).get("compute_grad_norm", True):
            raise ValueError("compute_grad_norm must stay on, since it finds non-finite steps")
        return self


_SLURM_OWNED = {
    "nodes": "is set by compute.nodes",
    "cpus-per-task": "is set by cpus_per_node",
    "gpus-per-node": "is set by gpus_per_node",
    "signal": "is set by save_seconds",
    **dict.fromkeys(("partition", "account", "time"), "has a key of its own"),
    **dict.fromkeys(
        ("ntasks", "ntasks-per-node", "output", "error", "array", "wrap", "wait", "parsable"),
        "is not open to change",
    ),
    "clusters": "is not open to change. Start vlmflow on that cluster",
}
_DEEPSPEED_MATHS = {
    *("optimizer", "scheduler", "gradient_clipping", "gradient_accumulation_steps"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "fp16", "bf16", "data_types"),
}
