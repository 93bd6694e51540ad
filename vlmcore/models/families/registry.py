"""Which adapter serves a model: its type names the candidates, and the probe chooses."""

from functools import partial

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from vlmcore.errors import InputError
from vlmcore.models.base import Model
from vlmcore.models.causal import CausalModel
from vlmcore.models.families.dream import Dream
from vlmcore.models.families.gemma import Gemma
from vlmcore.models.families.idefics3 import Idefics3
from vlmcore.models.families.llada import Llada
from vlmcore.models.families.llava import Llava, LlavaNext, refuse_original_layout
from vlmcore.models.families.modernbert import ModernBert
from vlmcore.models.families.qwen import QwenVl
from vlmcore.models.families.qwen3_5 import Qwen35, Qwen35Text
from vlmcore.models.masked import MaskedModel
from vlmcore.models.probe.cache import remembered
from vlmcore.models.probe.search import find_route
from vlmcore.models.source import Source, files_in
from vlmcore.models.staged import StagedModel
from vlmcore.models.stock import StockModel, StockVisionModel

_MASKED: dict[str, type[MaskedModel]] = {"Dream": Dream, "llada": Llada, "modernbert": ModernBert}
STAGED: dict[str, type[CausalModel]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **{"llava": Llava, "llava_next": LlavaNext},
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QwenVl),
}
_HELPED: dict[str, type[StockModel]] = {
    **dict.fromkeys(("gemma3", "gemma4"), Gemma),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen35),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Qwen35Text),
}


def family_of(source: Source) -> type[Model]:
    refuse_original_layout(source)
    _refuse_quantised(source)
    if is_masked(source):
        return _MASKED.get(source.model_type, MaskedModel)
    staged, general = _candidates(source)
    config = general.read_config(source)
    if config.is_encoder_decoder:
        raise InputError(
            f"{source.folder} holds a {source.model_type}, which has an encoder and a decoder. "
            "vlmflow trains models that continue their own input."
        )
    chat = {name: text for name, text in source.chat.items() if name == "chat_template"}
    bare = source.model_copy(update={"image_settings": {}, "added_tokens": [], "chat": chat})
    route = remembered(general, bare, config, partial(find_route, bare, staged, general))
    return (staged if staged and not route.general else general).taking(route)


def is_masked(source: Source) -> bool:
    config, kind = source.raw_config, source.model_type
    is_listed = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    return kind in _MASKED or is_listed or "AutoModelForMaskedLM" in config.get("auto_map", {})


def _candidates(source: Source) -> tuple[type[CausalModel] | None, type[StockModel]]:
    kind, remote = source.model_type, source.raw_config.get("auto_map", {})
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in remote
    sees = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    has_tower = "vision_config" in source.raw_config or files_in(
        source.processor_folder, ("*processor_config.json",)
    )
    if (sees and (has_tower or not is_causal)) or "AutoModelForImageTextToText" in remote:
        return STAGED.get(kind), _HELPED.get(kind, StockVisionModel)
    if is_causal:
        return (None, _HELPED[kind]) if kind in _HELPED else (StagedModel, StockModel)
    raise InputError(
        f"{source.folder} holds a model of type {kind!r}, which transformers does not know as a "
        "causal, image-text or masked language model"
    )


def _refuse_quantised(source: Source) -> None:
    config = source.raw_config
    for section in (config, config.get("text_config") or {}):
        if own := section.get("quantization_config"):
            method = own.get("quant_method", "bitsandbytes")
            raise InputError(
                f"{source.folder} is already quantised ({method}), so an adapter could not be "
                "merged into it. Give the model that it was made from as model.path, and set "
                "model.quantize: nf4."
            )
