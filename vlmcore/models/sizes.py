"""What a frozen model's weights take, from its config alone."""

import json
from functools import lru_cache
from typing import Any

from vlmcore.errors import InputError
from vlmcore.models.families.registry import family_of
from vlmcore.models.modules.nf4 import BYTES_A_WEIGHT
from vlmcore.models.source import Source, weight_files

NUMBER_BYTES = {"bfloat16": 2, "float32": 4}


def download_bytes(source: Source) -> int:
    """Of the stock folder's weights, whether or not this machine has them."""
    if files := weight_files(source.folder):
        return sum(path.stat().st_size for path in files)
    for index in source.folder.glob("*.index.json"):
        if size := json.loads(index.read_bytes()).get("metadata", {}).get("total_size"):
            return int(size)
    config = source.raw_config
    sections = config, config.get("text_config") or {}
    is_half = any("16" in str(own.get("dtype") or own.get("torch_dtype")) for own in sections)
    stock = Source(folder=source.folder, trust_remote_code=source.trust_remote_code)
    try:
        return weight_bytes(stock.model_dump_json(), "bfloat16" if is_half else "float32")
    except InputError:  # no language model, such as a detector
        return 0


def cache_bytes(config: Any, dtype: str) -> int:
    """Of one token's keys and values, as if every layer kept them."""
    own = vars(config.get_text_config())
    heads = own.get("num_attention_heads") or 1
    size = own.get("head_dim") or (own.get("hidden_size") or 1024) // heads
    numbers = 2 * (own.get("num_key_value_heads") or heads) * size
    return (own.get("num_hidden_layers") or 1) * numbers * NUMBER_BYTES[dtype]


@lru_cache(maxsize=16)  # a large model's skeleton takes seconds
def weight_bytes(source_json: str, dtype: str) -> int:
    source = Source.model_validate_json(source_json)
    model = family_of(source).skeleton(source)
    linear = model.quantisable(model.network).values() if source.is_quantised else ()
    small = sum(layer.weight.numel() for layer in linear)
    whole = sum(weight.numel() for weight in model.parameters()) - small
    return whole * NUMBER_BYTES[dtype] + int(small * BYTES_A_WEIGHT)
