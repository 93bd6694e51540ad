"""What every model family gives the rest of vlmflow."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer

from vlmcore.config.compute import Compute
from vlmcore.config.train import Part
from vlmcore.errors import InputError, describe
from vlmcore.models.features import FeatureWriter
from vlmcore.models.loading.deferred import deferred_network
from vlmcore.models.loading.layout import in_source_layout, write_config, write_weights
from vlmcore.models.loading.overlays import apply_overlay, merge_lora
from vlmcore.models.loading.tokens import add_rows
from vlmcore.models.modules.blocks import blocks_by_stack, linear_layers
from vlmcore.models.modules.nf4 import Nf4Linear
from vlmcore.models.route import Route
from vlmcore.models.source import PROCESSOR_FILES, Source, files_in

AnyPart = Part | Literal["other"]
"""What no run trains, such as a tower for sound, is `other`."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stack:
    """Layers of one shape, and about how many numbers each keeps for one token of a pack."""

    layers: int
    input_numbers: int
    all_numbers: int

    @classmethod
    def of(cls, config: Any, positions_a_token: int = 1) -> Self:
        width = getattr(config, "hidden_size", None) or 1024
        inner = getattr(config, "intermediate_size", None) or 4 * width
        inner = max(inner) if isinstance(inner, list) else inner  # Gemma 3n's layers differ
        layers = getattr(config, "num_hidden_layers", None) or getattr(config, "depth", 1)
        return cls(layers, positions_a_token * width, positions_a_token * (15 * width + 4 * inner))


class Model(nn.Module):
    """A stock transformers model, `network`, with vlmflow's ways of running it.

    Strategies wrap this module, and hook its `forward`. So while training, every use of the
    network goes through `model(function, *args)`; any other call is silently wrong under DDP.
    """

    auto_class: ClassVar[Any]
    tokenizer_class: ClassVar[Any] = AutoTokenizer
    route: ClassVar[Route] = Route()

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.in_lockstep = False  # whether other ranks expect every module to be called
        self.tuned_tokens: list[int] = []  # their rows train under LoRA too
        self.feature_writer: FeatureWriter | None = None
        self.flex_attention = False
        self.cuda_graphs = False  # whether a decoder replays its steps
        # Sharded or offloaded weights do not tell where the forward pass runs.
        self._anchor: torch.Tensor
        self.register_buffer("_anchor", torch.empty(0, dtype=network.dtype), persistent=False)

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)

    @classmethod
    def taking(cls, route: Route) -> type[Self]:
        """This adapter, on that route."""
        return type(cls.__name__, (cls,), {"route": route})

    @classmethod
    def read_config(cls, source: Source) -> Any:
        try:
            return AutoConfig.from_pretrained(
                source.folder, trust_remote_code=source.trust_remote_code
            )
        except Exception as error:
            if "auto_map" in source.raw_config and not source.trust_remote_code:
                raise InputError(
                    f"{source.folder} comes with Python code of its own. If you trust it, set "
                    "model.trust_remote_code: true."
                ) from error
            raise InputError(f"{source.folder / 'config.json'}: {describe(error)}") from error

    @classmethod
    def read_tokenizer(cls, source: Source) -> Any:
        folder = source.processor_folder
        if not files_in(folder, ("tokenizer.json", "vocab*", "*.model")):
            raise InputError(f"{folder} has no tokenizer files")
        try:
            return cls.tokenizer_class.from_pretrained(
                folder, config=cls.read_config(source), trust_remote_code=source.trust_remote_code
            )
        except Exception as error:
            raise InputError(f"the tokenizer in {folder}: {describe(error)}") from error

    @classmethod
    def read_network(
        cls, source: Source, dtype: str, deferred: bool = False, **options: Any
    ) -> Any:
        options |= {"config": cls.read_config(source), "dtype": getattr(torch, dtype)}
        options |= {"trust_remote_code": source.trust_remote_code, "output_loading_info": True}
        network = None
        if deferred:
            try:
                network, report = deferred_network(cls.auto_class, source.folder, **options)
            except Exception as error:  # its loader changes weights in place, or will fail again
                log.warning("%s is loaded whole on the host: %s", source.folder, describe(error))
        if network is None:
            network, report = cls.auto_class.from_pretrained(source.folder, **options)
        # transformers would fill them at random, and each process differently.
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{source.folder} lacks {len(missing)} weights, such as {missing[0]}")
        return network

    @classmethod
    def read_with_overlays(
        cls,
        source: Source,
        dtype: str,
        merge: bool = True,
        quantised: bool = False,
        deferred: bool = False,
    ) -> Any:
        """Without `merge` the last adapter stays apart, exactly as it was trained."""
        network = cls.read_network(source, dtype, deferred and not quantised)
        for name, layer in cls.quantisable(network).items() if quantised else ():
            network.set_submodule(name, Nf4Linear(layer))

        def lay(overlays: list[Path]) -> None:
            for overlay in overlays:
                apply_overlay(network, overlay)

        lay(source.overlays[: source.overlays_before_tokens])
        add_rows(network, source.added_tokens)
        lay(source.overlays[source.overlays_before_tokens :])
        if merge:
            merge_lora(network)
        return network

    @classmethod
    def load(cls, source: Source, dtype: str, merge: bool = True, deferred: bool = False) -> Self:
        """Frozen, on the CPU. `deferred` weights take no memory until they are placed."""
        network = cls.read_with_overlays(source, dtype, merge, source.is_quantised, deferred)
        return cls(network).requires_grad_(False).eval()

    @classmethod
    def skeleton(cls, source: Source) -> Self:
        """The model's shapes, without weights."""
        with torch.device("meta"):
            config = cls.read_config(source)
            network = cls.auto_class.from_config(config, trust_remote_code=source.trust_remote_code)
        return cls(network)

    @classmethod
    def write(cls, network: Any, source: Source, folder: Path) -> None:
        """Write a folder that the model's own library loads, in the layout of `source`."""
        config, text = network.config, network.config.get_text_config()
        # transformers obeys the outer flag, and serving engines the language model's.
        if hasattr(text, "tie_word_embeddings") and hasattr(config, "tie_word_embeddings"):
            text.tie_word_embeddings = config.tie_word_embeddings
        write_config(network, folder)
        write_weights(in_source_layout(network, source), folder)
        cls.write_processor(source, folder)

    @classmethod
    def write_processor(cls, source: Source, folder: Path) -> None:
        for path in files_in(source.processor_folder, PROCESSOR_FILES):
            shutil.copyfile(path, folder / path.name)

    @classmethod
    def generation_config(cls, source: Source, max_new_tokens: int) -> dict[str, Any]:
        """What makes the model's own library decode as vlmflow does. It may be nothing."""
        return {}

    @classmethod
    def part_of(cls, name: str) -> AnyPart:
        """Which part a parameter or module of `network` belongs to."""
        return "language_model"

    @classmethod
    def quantisable(cls, network: Any) -> dict[str, nn.Linear]:
        named = linear_layers(network, lambda name: cls.part_of(name) == "language_model").items()
        return {name: layer for name, layer in named if type(layer) is nn.Linear}

    def blocks(self) -> Iterator[nn.Module]:
        """The repeated layers, which are the units of sharding."""
        return (block for stack in blocks_by_stack(self.network) for block in stack)

    def stacks(self) -> list[Stack]:
        """The layers that keep activations for the backward pass."""
        return [Stack.of(self.network.config.get_text_config())]

    def start_training(self, dropout: bool) -> None:
        self.eval()
        trained = self.trained_parts() if dropout else ()
        for name, module in self.network.named_modules():
            module.training = self.part_of(name) in trained
        for block in self.blocks():
            block.training = True  # the block alone: it checkpoints only in this mode
            for name, value in vars(block).items():  # BART's blocks apply dropout themselves
                if not dropout and name.endswith("dropout") and isinstance(value, float):
                    setattr(block, name, 0.0)

    def trained_parts(self) -> set[AnyPart]:
        named = self.network.named_parameters()
        return {self.part_of(name) for name, parameter in named if parameter.requires_grad}

    def set_up(self, compute: Compute, device: torch.device) -> None:
        """For training on `device`. `compute` has no `auto` left."""
        if compute.activation_checkpointing:
            self.checkpoint_activations(float(compute.activation_checkpointing))
        if compute.compile:
            self.compile_blocks()
        self.flex_attention = compute.flex_attention and device.type != "cpu"
        self.cuda_graphs = compute.cuda_graphs and device.type != "cpu"

    def checkpoint_activations(self, share: float) -> None:
        """In each stack's first layers, which run again once the others have freed their memory."""
        if not self.network.supports_gradient_checkpointing:
            return
        self.network.activation_checkpointing_enable()
        # Only reentrant checkpointing needs this hook, which sends gradients into frozen parts.
        self.network.disable_input_require_grads()
        for stack in blocks_by_stack(self.network):
            for block in stack[math.ceil(share * len(stack)) :]:
                if isinstance(block, GradientCheckpointingLayer):
                    block.gradient_checkpointing = False

    def compile_blocks(self) -> None:
        """Attention stays outside, since its arguments change with every pack."""
        for block in self.blocks():
            for module in block.modules():
                if type(module).__name__.endswith(("MLP", "RMSNorm")):
                    module.compile(dynamic=True)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    @property
    def padded(self) -> bool:
        """Whether a pass costs its longest row times its count of rows."""
        return self.route.rows == "padded"
