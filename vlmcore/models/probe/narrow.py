"""A narrow copy of a model with random weights, on which the probe runs in seconds.

It keeps every layer of the language model and the size of its heads. What shows only in long rows,
such as a window or a soft cap, is made small enough to show in short ones.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers.initialization import no_init_weights

_MOST_WEIGHTS = 4 * 10**8
_SMALL_VOCABULARY = 4096
_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "attention_heads")
_WIDTHS = ("embed_dim", "hidden_size", "n_embd", "d_model", "dim")
_DEPTHS = ("num_hidden_layers", "depth", "num_layers")
_IS_SIZE = re.compile("(size|dim|dims|width|channels|embd|d_model|d_ssm|features)$")
_IS_NO_WIDTH = re.compile("image|img|patch|vocab|window|head_|_head|chunk|kernel|pos|codebook|tile")
_IS_INNER = re.compile("intermediate|ffn_(hidden|dim)|n_inner|mlp_dim|d_ff$|lora_rank")
_IS_COUNT_OF_HEADS = re.compile("heads?$")
_IS_COUNT_OF_EXPERTS = re.compile("^(moe_)?(num|n)_(local_|routed_)?experts$")
_IS_CHOICE_OF_EXPERTS = re.compile("experts_per_tok|^moe_(k|topk)$|^top_k_experts$")
_IS_REACH = re.compile("window|attention_chunk_size|floor_scale|index_topk|index_kpool")
_IS_CAP = re.compile("soft_?cap")


def narrow_configs(config: Any) -> Iterator[Any]:
    """The smallest first. Narrowing may break a relation between sizes, so there are others."""
    for narrow, shallow_tower in ((True, True), (True, False), (False, True), (False, False)):
        settings = config.to_dict()
        text = text_section(config, settings)
        sections = sorted(_sections(settings), key=lambda own: own is not text)
        widths: dict[int, int] = {}
        for own in sections if narrow else ():
            _narrow(own, widths)
        for own in sections:
            _follow(own, widths, is_text=own is text)
            if shallow_tower and own is not text:
                _shorten(own, settings)
        yield settings


def text_section(config: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of `config.to_dict()`."""
    text = config.get_text_config()
    if name := next((name for name, own in vars(config).items() if own is text), None):
        return settings[name]
    return settings


def random_network(auto_class: Any, config: Any, trust_remote_code: bool = False) -> Any:
    """Every weight matters in it, even a gate that would start at zero."""
    options = {"trust_remote_code": trust_remote_code, "dtype": torch.float32}
    with torch.device("meta"):
        count = auto_class.from_config(deepcopy(config), **options).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"its narrowest copy still has {count:,} weights")
    with no_init_weights():
        network = auto_class.from_config(config, **options)
    network.tie_weights()
    for name, weight in network.named_parameters():
        _randomise(name, weight.data)
    return network.requires_grad_(False).eval()


def shorten_head(network: Any) -> None:
    """A large vocabulary's logits would take most of the probe's time."""
    head = network.get_output_embeddings()
    if type(head) is nn.Linear and head.out_features > _SMALL_VOCABULARY:
        head.out_features = 512
        head.weight = nn.Parameter(head.weight[-512:].clone(), requires_grad=False)
        if head.bias is not None:
            head.bias = nn.Parameter(head.bias[-512:].clone(), requires_grad=False)


def sharing_weights(network: Any) -> Any:
    return deepcopy(network, {id(weight): weight for weight in network.parameters()})


def _sections(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield settings
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            yield from _sections(value)


def _first(own: dict[str, Any], names: tuple[str, ...]) -> int | None:
    return next((own[name] for name in names if type(own.get(name)) is int), None)


def _narrow(own: dict[str, Any], widths: dict[int, int]) -> None:
    """To two heads. Sections of one width may feed each other, so they keep one width."""
    width, heads = _first(own, _WIDTHS), _first(own, _HEADS)
    if not (width and heads and heads > 2 and width > 128):
        return
    size = own["head_dim"] if width % heads and own.get("head_dim") else width // heads
    narrow = widths.setdefault(width, 2 * size)
    kept = max(1, narrow // size)
    for name, value in own.items():
        if type(value) is int and _IS_COUNT_OF_HEADS.search(name):
            is_exact = value > heads and value * kept % heads == 0
            own[name] = value * kept // heads if is_exact else kept if value >= heads else 1


def _follow(own: dict[str, Any], widths: dict[int, int], is_text: bool) -> None:
    def narrowed(name: str, value: Any) -> Any:
        if isinstance(value, list) and name.endswith(("intermediate_size", "experts")):
            return [narrowed(name, item) for item in value]
        if type(value) not in (int, float) or value <= 0:
            return value
        if _IS_CAP.search(name):
            return 2.0
        if is_text and _IS_REACH.search(name) and "layers" not in name and "pattern" not in name:
            return min(value, 8)
        if _IS_COUNT_OF_EXPERTS.search(name) or _IS_CHOICE_OF_EXPERTS.search(name):
            return min(value, 2)  # all are chosen, so rounding cannot change the choice
        if name in ("n_group", "topk_group"):
            return 1
        if name == "hidden_size_per_layer_input":
            return 8
        is_inner = bool(_IS_INNER.search(name))
        if _IS_SIZE.search(name) and not _IS_NO_WIDTH.search(name) and not (is_inner and is_text):
            for times in range(1, 17):
                if value % times == 0 and value // times in widths:
                    return times * widths[value // times]
        return min(value, 64) if is_inner and type(value) is int else value

    own.update({name: narrowed(name, value) for name, value in own.items()})


def _shorten(own: dict[str, Any], whole: dict[str, Any]) -> None:
    """A tower's layers come before any packing, so a few will do."""
    depth = _first(own, _DEPTHS)
    if own is whole or not depth or depth <= 3:
        return
    for name, value in own.items():
        if name in _DEPTHS:
            own[name] = 3
        elif isinstance(value, list) and len(value) == depth:
            own[name] = value[-3:]
        elif isinstance(value, list) and name.endswith(("indexes", "indices")):
            own[name] = [index % 3 for index in range(len(value))]


def _randomise(name: str, weight: torch.Tensor) -> None:
    if not weight.is_floating_point():
        return
    if weight.ndim < 2:
        weight.normal_(1 if name.endswith(("weight", "scale")) else 0, 0.3)
        return
    inputs = max(weight.shape[1:]) if weight.ndim == 3 else weight[0].numel()
    block = torch.randn(min(len(weight), _SMALL_VOCABULARY + 3), *weight.shape[1:]) / inputs**0.5
    for rows in weight.split(len(block)):  # drawing a whole vocabulary's rows takes seconds
        rows.copy_(block[: len(rows)])
