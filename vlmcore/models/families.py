"""Which adapter serves a model, by the `model_type` in its config."""

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from vlmcore.errors import InputError
from vlmcore.models.base import Model
from vlmcore.models.idefics3 import Idefics3
from vlmcore.models.llada import Llada
from vlmcore.models.llava import Llava, LlavaNext, refuse_original_layout
from vlmcore.models.masked import MaskedModel
from vlmcore.models.modernbert import ModernBert
from vlmcore.models.qwen import QwenVl
from vlmcore.models.source import Source

FAMILIES: dict[str, type[Model]] = {
    "idefics3": Idefics3,
    "llada": Llada,
    "llava": Llava,
    "llava_next": LlavaNext,
    "modernbert": ModernBert,
    "qwen2_5_vl": QwenVl,
    "qwen3_vl": QwenVl,
    "qwen3_vl_moe": QwenVl,
}


def family_of(source: Source) -> type[Model]:
    refuse_original_layout(source)
    if source.model_type in FAMILIES:
        return FAMILIES[source.model_type]
    remote = source.raw_config.get("auto_map", {})
    if source.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or "AutoModelForMaskedLM" in remote:
        return MaskedModel
    raise InputError(
        f"{source.folder} holds a model of type {source.model_type!r}. vlmflow trains masked "
        f"language models and these types: {', '.join(FAMILIES)}."
    )
