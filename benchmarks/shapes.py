"""The published models' shapes, and their smaller likenesses for a CPU.

A likeness is narrower and shallower in every part. Its vocabulary shrinks with both, so the head
keeps its share of the weights.
"""

from dataclasses import dataclass, replace
from typing import Any

from transformers import LlamaConfig, LlavaConfig, Qwen2_5_VLConfig, Qwen3VLConfig

IMAGE_ID = 1
WORDS = 240  # every vocabulary has this many tokens
LLAVA_IMAGE_SIDE = 336
_SMALL_WIDTH = 256


@dataclass(frozen=True)
class Layers:
    width: int
    inner: int
    count: int
    heads: int
    kv_heads: int

    def scaled(self, width: float, depth: float) -> "Layers":
        """The heads keep their size, so there are fewer."""
        heads = max(1, round(self.heads * width))
        own = heads * self.width // self.heads
        kv_heads = max(1, self.kv_heads * heads // self.heads)
        count = max(1, round(self.count * depth))
        return Layers(own, self.inner * own // self.width, count, heads, kv_heads)


@dataclass(frozen=True)
class Shape:
    text: Layers
    vocabulary: int
    tower: Layers | None = None
    tied: bool = False

    def on(self, device: Any, layers: int) -> "Shape":
        """Itself on a GPU, and on a CPU its likeness with that many layers."""
        if device.type == "cuda":
            return self
        width, depth = _SMALL_WIDTH / self.text.width, layers / self.text.count
        return replace(
            self,
            text=self.text.scaled(width, depth),
            vocabulary=round(self.vocabulary * width * depth),
            tower=self.tower and self.tower.scaled(width, depth),
        )


LLADA_8B = Shape(Layers(4096, 12288, 32, 32, 32), 126464)
LLAVA_7B = Shape(Layers(4096, 11008, 32, 32, 32), 32064, Layers(1024, 4096, 24, 16, 16))
QWEN2_5_VL_3B = Shape(Layers(2048, 11008, 36, 16, 2), 151936, Layers(1280, 3420, 32, 16, 16), True)
QWEN3_VL_2B = Shape(Layers(2048, 6144, 28, 16, 8), 151936, Layers(1024, 4096, 24, 16, 16), True)
QWEN3_VL_8B = Shape(Layers(4096, 12288, 36, 32, 8), 151936, Layers(1152, 4304, 27, 16, 16))


def llada(shape: Shape) -> Any:
    return LlamaConfig(**_text(shape), max_position_embeddings=4096, use_cache=False)


def llava(shape: Shape) -> Any:
    tower = shape.tower
    assert tower
    return LlavaConfig(
        text_config={"model_type": "llama", **_text(shape)},
        vision_config={
            **{"model_type": "clip_vision_model", "patch_size": 14, "image_size": LLAVA_IMAGE_SIDE},
            **{"hidden_size": tower.width, "intermediate_size": tower.inner},
            **{"num_hidden_layers": tower.count, "num_attention_heads": tower.heads},
        },
        image_token_id=IMAGE_ID,
    )


def qwen2_5_vl(shape: Shape) -> Any:
    """Every eighth layer of the tower attends to the whole image, and the others to windows."""
    tower = shape.tower
    assert tower
    whole = list(range((tower.count - 1) % 8, tower.count, 8))
    rope = {"mrope_section": [16, 24, 24]}
    return Qwen2_5_VLConfig(**_qwen(shape, rope, {"fullatt_block_indexes": whole}))


def qwen3_vl(shape: Shape) -> Any:
    tower = shape.tower
    assert tower
    deepstack = sorted({tower.count * quarter // 4 for quarter in (1, 2, 3)})
    rope = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    return Qwen3VLConfig(**_qwen(shape, rope, {"deepstack_visual_indexes": deepstack}))


def _qwen(shape: Shape, rope: dict[str, Any], more_of_tower: dict[str, Any]) -> dict[str, Any]:
    tower = shape.tower
    assert tower
    rope = {"rope_type": "default", "rope_theta": 1e6, **rope}
    return {
        "text_config": _text(shape) | {"rope_parameters": rope},
        "vision_config": {
            **{"hidden_size": tower.width, "intermediate_size": tower.inner, "depth": tower.count},
            **{"num_heads": tower.heads, "out_hidden_size": shape.text.width, **more_of_tower},
        },
        "image_token_id": IMAGE_ID,
        "tie_word_embeddings": shape.tied,
    }


def _text(shape: Shape) -> dict[str, Any]:
    text = shape.text
    return {
        **{"vocab_size": shape.vocabulary, "bos_token_id": 2, "eos_token_id": 2},
        **{"hidden_size": text.width, "intermediate_size": text.inner},
        **{"num_attention_heads": text.heads, "num_key_value_heads": text.kv_heads},
        "num_hidden_layers": text.count,
    }
