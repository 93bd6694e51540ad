"""What passes between a staged model's `embed`, `decode` and `head`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vlmcore.data.prefixes import PrefixTree
from vlmcore.kernels.attention import Attention
from vlmcore.models.modules.head import ChunkedHead
from vlmcore.models.processing.packs import Inputs, PackedRows


@dataclass(frozen=True)
class States:
    """The hidden states of a pack."""

    last: Tensor  # [tokens, width], after the final norm
    layers: Tensor | None  # [layers, chosen tokens, width]
    router_logits: Sequence[Tensor] | None


class Stages(Protocol):
    """What a decoder needs of a staged model."""

    network: Any
    last_position: int
    in_lockstep: bool
    cuda_graphs: bool

    @property
    def device(self) -> torch.device: ...

    @property
    def head(self) -> ChunkedHead: ...

    def embed(self, pack: PackedRows) -> Inputs: ...

    def arranged(self, inputs: Inputs, tree: PrefixTree) -> tuple[Inputs, Attention]: ...

    def places(self, tree: PrefixTree, tokens: Tensor) -> Tensor: ...

    def decode(self, inputs: Inputs, attention: Attention) -> States: ...
