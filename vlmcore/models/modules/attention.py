"""Plugs the attention kernels into stock models, through transformers' `AttentionInterface`."""

from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from vlmcore.kernels.attention import Attention, Call, Packed

# Qwen's vision towers hand all their windows to one call only if the name holds "flash".
NAME = "vlmflow_flash"


def use_packed_attention(config: Any) -> None:
    # `set_attn_implementation` would look for a "flash" name among the hub's kernels.
    config._attn_implementation = NAME


def use_stock_attention(network: Any) -> None:
    """transformers' default leaves out a cap on the scores, which only its plain form applies."""
    config = network.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"


@lru_cache(maxsize=2)  # its layers attend within windows or within images
def _of_a_tower(offsets: Tensor) -> Packed:
    return Packed(offsets, offsets.diff().tolist(), causal=False)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    pack_attention: Attention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, tokens, size] -> [1, tokens, heads, size]."""
    assert attention_mask is None and len(query) == 1, "a pack is one row without padding"
    if pack_attention is None:
        pack_attention = _of_a_tower(kwargs["cu_seq_lens_q"])
    reach = None if sliding_window is None else sliding_window - 1
    call = Call(getattr(module, "layer_idx", None), scaling, reach, dropout)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return pack_attention(query, key, value, call)[None], None


AttentionInterface.register(NAME, _attention)
