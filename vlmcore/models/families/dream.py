"""Dream, which is a Qwen2 without the causal mask. A token is predicted from the place before it.

It is loaded as a Qwen2, so its own code never runs, and written back with its own config.
"""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

from vlmcore.models.masked import PackedMaskedModel
from vlmcore.models.source import Source

_NOT_QWENS = ("model_type", "architectures", "auto_map")


class Dream(PackedMaskedModel):
    """Dream's weights, run in Qwen2's class."""

    auto_class = AutoModelForCausalLM
    tokenizer_class = Qwen2Tokenizer
    shift = 1

    @classmethod
    def read_config(cls, source: Source) -> Qwen2Config:
        own = {key: value for key, value in source.raw_config.items() if key not in _NOT_QWENS}
        return Qwen2Config(**own | {"use_cache": False})

    @classmethod
    def write(cls, network: Any, source: Source, folder: Path) -> None:
        super().write(network, source, folder)
        cls.write_own_config(network, source, folder)
