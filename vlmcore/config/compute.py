"""How the work is carried out. None of these settings changes a result."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vlmcore.config.fields import Section

Strategy = Literal["single", "ddp", "zero2", "zero3", "fsdp"]
Share = Annotated[float, Field(gt=0, lt=1)]


class Precompute(Section):
    shard_rows: PositiveInt = 256
    """Rows in one shard, which is one Prefect task."""
    shard_bytes: PositiveInt = 2**31
    """A shard also ends when its values reach this size."""
    retries: NonNegativeInt = 2
    """Further tries for a shard that fails."""
    max_failed_rows: NonNegativeInt = 0
    """The run goes on without up to this many rows that fail alone."""
    image_features: bool | Literal["auto"] = "auto"
    """Stores a frozen tower's output for each image. `auto`: on a CPU, if the run reuses it."""


class Compute(Section):
    devices: PositiveInt | list[NonNegativeInt] | None = None
    """A count or a list of GPUs. By default every GPU. Without one, a count of CPU processes."""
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
    loader_workers: NonNegativeInt | Literal["auto"] = "auto"
    """Processes for each rank that build packs ahead of the step."""
    stall_minutes: PositiveFloat | None = 60
    """A step that makes no progress for this long fails, with stack traces. `null` is no limit."""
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
        return self


_DEEPSPEED_MATHS = {
    *("optimizer", "scheduler", "gradient_clipping", "gradient_accumulation_steps"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "fp16", "bf16", "data_types"),
}
