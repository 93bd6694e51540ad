"""LLaDA, which is a Llama without the causal mask, under other names.

Its own code fails on transformers 5, so it is loaded as a Llama and written back as it came.
"""

import re
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, LlamaConfig

from vlmcore.errors import InputError
from vlmcore.models.loading.layout import write_weights
from vlmcore.models.masked import PackedMaskedModel
from vlmcore.models.source import Source

_OUTER = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}
_IN_BLOCK = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
_AS_IN_LLAMA = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "block_group_size": 1,
    "rope": True,
    **dict.fromkeys(("alibi", "attention_layer_norm", "input_emb_norm", "scale_logits"), False),
    **dict.fromkeys(("include_bias", "include_qkv_bias"), False),
}


class Llada(PackedMaskedModel):
    """LLaDA's weights, run in Llama's class."""

    auto_class = AutoModelForCausalLM

    @classmethod
    def read_config(cls, source: Source) -> LlamaConfig:
        own = source.raw_config
        for key, expected in _AS_IN_LLAMA.items():
            if own.get(key, expected) != expected:
                raise InputError(f"{source.folder}: LLaDA with {key}={own[key]!r} is not supported")
        return LlamaConfig(
            vocab_size=own.get("embedding_size") or own["vocab_size"],
            hidden_size=own["d_model"],
            intermediate_size=own.get("mlp_hidden_size") or own["mlp_ratio"] * own["d_model"],
            num_hidden_layers=own["n_layers"],
            num_attention_heads=own["n_heads"],
            num_key_value_heads=own.get("n_kv_heads") or own["n_heads"],
            max_position_embeddings=own["max_sequence_length"],
            rms_norm_eps=own["rms_norm_eps"],
            rope_parameters={"rope_type": "default", "rope_theta": own["rope_theta"]},
            tie_word_embeddings=own["weight_tying"],
            bos_token_id=None,
            eos_token_id=own["eos_token_id"],
            mask_token_id=own.get("mask_token_id"),
            use_cache=False,
        )

    @classmethod
    def read_network(
        cls, source: Source, dtype: str, deferred: bool = False, **options: Any
    ) -> Any:
        names = _llama_names(source.raw_config["n_layers"])
        mapping = {f"^{re.escape(own)}$": llama for own, llama in names.items()}
        return super().read_network(source, dtype, deferred, key_mapping=mapping, **options)

    @classmethod
    def write(cls, network: Any, source: Source, folder: Path) -> None:
        parameters = dict(network.named_parameters())  # a tied head is left out, as LLaDA does
        names = _llama_names(network.config.num_hidden_layers)
        weights = {own: parameters[llama] for own, llama in names.items() if llama in parameters}
        write_weights(weights, folder)
        cls.write_own_config(network, source, folder)
        cls.write_processor(source, folder)


def _llama_names(layers: int) -> dict[str, str]:
    modules = dict(_OUTER)
    for layer in range(layers):
        for own, llama in _IN_BLOCK.items():
            modules[f"blocks.{layer}.{own}"] = f"model.layers.{layer}.{llama}"
    return {f"model.transformer.{own}.weight": f"{llama}.weight" for own, llama in modules.items()}
