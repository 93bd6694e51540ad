"""A tiny model's folder, from nothing but its type's defaults in transformers."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from benchmarks.survey.peculiarities import PECULIARITIES, Peculiar
from vlmcore.data.chat import plain_causal_template
from vlmcore.models.probe.narrow import narrow_configs, random_network, text_section
from vlmcore.models.probe.reference import in_float32

_LAYERS = 4
_NAMED_TOKEN = re.compile(r'tokenizer(?:\.|, ")(?!add_|convert)(\w+_token)(?:_id)?\b')
_LITERAL_TOKEN = re.compile(r'"(<[^"\s{}<>]+>|\[[A-Z_]+\])"')
_ID = re.compile(r"(\w+_token)_(?:id|index)")
_USUAL = ("bos_token", "eos_token", "pad_token", "unk_token")


def write_text_model(folder: Path, kind: str, **changes: Any) -> Path:
    """It has no chat template."""
    tokenizer = _tokenizer({}, [])
    config = CONFIG_MAPPING[kind](**changes)
    _write_network(folder, AutoModelForCausalLM, config, tokenizer, {}, None)
    tokenizer.save_pretrained(folder)
    return folder


def write_image_model(folder: Path, kind: str, **changes: Any) -> Path:
    own = PECULIARITIES.get(kind, Peculiar())
    config = _config(kind, _merged(own.config, changes))
    processor = _processor(own.like or kind, config, own)
    markup = own.markup or "".join(
        str(getattr(processor, f"{name}_token", ""))
        for name in ("vision_start", "image", "vision_end")
    )
    processor.chat_template = _template(markup or "<image>", own.video_markup)
    picture = PIL.Image.new("RGB", (96, 64), "gray")
    inputs = processor(text=[f"{markup or '<image>'}a"], images=[[picture]], return_tensors="pt")
    inputs = in_float32(inputs)
    [(commonest, count)] = Counter(inputs["input_ids"][0].tolist()).most_common(1)
    ids = {
        match[0]: _id_of(own.ids.get(match[1], match[1]), processor)
        for name in config.to_dict()
        if (match := _ID.fullmatch(name))
    }
    for name in ids.keys() & {"image_token_id", "image_token_index"} if count > 1 else ():
        ids[name] = commonest
    _write_network(folder, AutoModelForImageTextToText, config, processor.tokenizer, ids, inputs)
    processor.save_pretrained(folder)
    return folder


def _template(image: str, video: str) -> str:
    plain = plain_causal_template(image)
    return plain.replace("else part.text", f"else {video!r} if part.type == 'video' else part.text")


def _tokenizer(named: dict[str, str], others: list[str]) -> Any:
    """A token for each byte, and the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    usual = {name: named.get(name, f"<|{name}|>") for name in _USUAL}
    more = {name: text for name, text in named.items() if name not in usual}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **usual, extra_special_tokens=more
    )
    tokenizer.add_tokens(others, special_tokens=True)
    return tokenizer


def _processor(kind: str, config: Any, own: Peculiar) -> Any:
    """Its tokenizer has every special token that the processor's source names."""
    stock = getattr(transformers, PROCESSOR_MAPPING_NAMES[kind])
    source, wanted = inspect.getsource(sys.modules[stock.__module__]), inspect.signature(stock)
    named = {name: f"<|{name}|>" for name in sorted(set(_NAMED_TOKEN.findall(source)))}
    others = [*_LITERAL_TOKEN.findall(source), *_LITERAL_TOKEN.findall(_quoted(own.markup))]
    parts = {"tokenizer": _tokenizer(named | own.tokens, sorted(set(others)))}
    for name, classes, settings in (
        ("image_processor", IMAGE_PROCESSOR_MAPPING_NAMES, own.images),
        ("video_processor", VIDEO_PROCESSOR_MAPPING_NAMES, own.videos),
        ("feature_extractor", FEATURE_EXTRACTOR_MAPPING_NAMES, {}),
    ):
        if name in wanted.parameters:
            parts[name] = _part(classes[kind], config, settings)
    usual = {
        "spatial_merge_size": getattr(config, "spatial_merge_size", None),
        "patch_size": getattr(getattr(config, "vision_config", None), "patch_size", None),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
    }
    options = {name: x for name, x in usual.items() if name in wanted.parameters and x is not None}
    return stock(**parts, **options | own.processor)


def _part(name: str | dict[str, str], config: Any, settings: dict[str, Any]) -> Any:
    """It cuts the patches that the tower takes."""
    stock = getattr(
        transformers, name.get("torchvision") or name["pil"] if isinstance(name, dict) else name
    )
    tower = vars(getattr(config, "vision_config", None) or config)
    names = {"patch_size": "patch_size", "merge_size": "spatial_merge_size"}
    fitting = {own: tower[x] for own, x in names.items() if x in tower and hasattr(stock, own)}
    return stock(**fitting | deepcopy(settings))


def _config(kind: str, changes: dict[str, Any]) -> Any:
    """A section that is changed keeps the type's own defaults for the rest."""
    stock = CONFIG_MAPPING[kind]
    usual = {name: own for name, own in stock().to_dict().items() if isinstance(own, dict)}
    kept = {
        name: own
        for name, own in usual.items()
        if "num_hidden_layers" not in changes.get(name, ["num_hidden_layers"])
    }
    config = stock(**_merged(kept, changes))
    if hasattr(getattr(config, "vision_config", None), "out_hidden_size"):
        config.vision_config.out_hidden_size = config.get_text_config().hidden_size
    return config


def _quoted(markup: str) -> str:
    return markup.replace("<", '"<').replace(">", '>"')


def _id_of(name: str, processor: Any) -> int:
    """Of the token with this text, or in this attribute. One that nothing names is made up."""
    tokenizer = processor.tokenizer
    text = str(getattr(processor, name, None) or getattr(tokenizer, name, None) or name)
    text = f"<|{text}|>" if text.endswith("_token") else text
    tokenizer.add_tokens([text], special_tokens=True)
    return tokenizer.convert_tokens_to_ids(text)


def _write_network(
    folder: Path, auto_class: Any, config: Any, tokenizer: Any, ids: dict[str, int], inputs: Any
) -> None:
    """The smallest that runs."""
    failures = []
    for settings in _tiny(config, tokenizer):
        try:
            torch.manual_seed(0)
            network = random_network(auto_class, type(config).from_dict(settings | ids))
            with torch.no_grad():
                network(**inputs or tokenizer(["a b"], return_tensors="pt"), use_cache=False)
        except Exception as error:
            failures.append(error)
        else:
            network.save_pretrained(folder)
            return
    raise failures[0]


def _tiny(config: Any, tokenizer: Any) -> Iterator[dict[str, Any]]:
    for settings, shallow in product(narrow_configs(config), (True, False)):
        settings = deepcopy(settings)
        text = text_section(config, settings)
        if (depth := text.get("num_hidden_layers") or 0) > _LAYERS and shallow:
            text.update({name: _few(x) for name, x in text.items() if _is_list_of(depth, x)})
            text["num_hidden_layers"] = _LAYERS
        if "index_topk" in text:  # among a few random scores, ties fall by the row's length
            text["index_topk"] = config.get_text_config().index_topk
        for section in (settings, text):
            for name in (*(f"{token}_id" for token in _USUAL), "vocab_size"):
                if name in section:
                    section[name] = getattr(tokenizer, name) if "token" in name else len(tokenizer)
        yield settings


def _is_list_of(length: int, value: Any) -> bool:
    return isinstance(value, list) and len(value) == length


def _few(layers: list[Any]) -> list[Any]:
    """The first and the last, with one that is unlike the first if there is any."""
    unlike = next((layer for layer in layers if layer != layers[0]), layers[0])
    return [layers[0], unlike, layers[0], layers[-1]]


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    found = deepcopy(base)
    for name, value in changes.items():
        found[name] = _merged(found.get(name) or {}, value) if isinstance(value, dict) else value
    return found
