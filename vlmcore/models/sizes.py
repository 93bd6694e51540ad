"""What a frozen model's weights take, from its config alone."""

from functools import lru_cache

from vlmcore.models.families import family_of
from vlmcore.models.nf4 import BYTES_A_WEIGHT
from vlmcore.models.source import Source

NUMBER_BYTES = {"bfloat16": 2, "float32": 4}


@lru_cache(maxsize=16)  # a large model's skeleton takes seconds
def weight_bytes(source_json: str, dtype: str) -> int:
    source = Source.model_validate_json(source_json)
    model = family_of(source).skeleton(source)
    linear = model.quantisable(model.network).values() if source.is_quantised else ()
    small = sum(layer.weight.numel() for layer in linear)
    whole = sum(weight.numel() for weight in model.parameters()) - small
    return whole * NUMBER_BYTES[dtype] + int(small * BYTES_A_WEIGHT)
