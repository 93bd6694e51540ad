"""Every vision-language family, small and with random weights.

`write_family` shrinks the publishers' real configs and keeps their processors, templates and
tokenizers. `write_own_qwen` needs no such files, so it runs anywhere.
"""

import shutil

import numpy as np
import PIL.Image
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.support.models import WORDS, tokenizer
from tests.support.runs import write_rows
from tests.support.shared import shared

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "llava", "llava_next", "idefics3"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_OWN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def write_family(folder, family):
    real = folder / "real"
    real.mkdir()
    for source in _sources(family):
        shutil.copytree(source, real, dirs_exist_ok=True, copy_function=shutil.copyfile,
                        ignore=shutil.ignore_patterns("*.safetensors*"))  # fmt: skip
    config, processor = AutoConfig.from_pretrained(real), AutoProcessor.from_pretrained(real)
    shutil.rmtree(real)
    images = processor.image_processor
    if family.startswith("llava"):
        config.vision_config.image_size, config.image_seq_length = 56, 16
        images.size.shortest_edge, images.crop_size.height, images.crop_size.width = 56, 56, 56
    if family == "llava_next":
        config, processor = _as_llava_next(config, processor)
    if family == "idefics3":
        config.vision_config.image_size, processor.image_seq_len = 128, 4
        images.size.longest_edge, images.max_image_size = 256, {"longest_edge": 128}
    if family.startswith("qwen"):
        images.size.shortest_edge = 4096
    return _write(folder, _shrunk(config), processor)


def write_own_qwen(folder, model_type="qwen3_vl", width=32, layers=3):
    names = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    own = tokenizer(pad_token="[PAD]")
    own.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    own.eos_token = "<|im_end|>"
    ids = {name: own.convert_tokens_to_ids(f"<|{name}|>") for name in names}
    config = AutoConfig.for_model(
        model_type,
        text_config={"vocab_size": len(own), "bos_token_id": None, "eos_token_id": ids["im_end"]},
        **{f"{name}_token_id": ids[name] for name in ("vision_start", "vision_end")},
        **{f"{name}_token_id": ids[f"{name}_pad"] for name in ("image", "video")},
    )
    kind = "Qwen2_5_VL" if model_type == "qwen2_5_vl" else "Qwen3VL"
    processor = getattr(transformers, f"{kind}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(
            patch_size=config.vision_config.patch_size
        ),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=own,
        chat_template=_OWN_TEMPLATE,
    )
    return _write(folder, _shrunk(config, width, layers), processor)


def _sources(family):
    if family == "idefics3":
        return [snapshot_download(SMOLVLM, allow_patterns=["*.json", "merges.txt"])]
    names = {
        "qwen2_5_vl": ["qwen-bpe", "Qwen2.5-VL-3B-Instruct"],
        "qwen3_vl": ["qwen-bpe", "Qwen3-VL-4B-Instruct"],
        "qwen3_vl_moe": ["qwen-bpe", "Qwen3-VL-4B-Instruct", "Qwen3-VL-30B-A3B-Instruct"],
    }
    return [shared(f"data/model-configs/{name}") for name in names.get(family, ["llava-1.5-7b-hf"])]


def _as_llava_next(config, processor):
    """LLaVA-NeXT's Vicuna variant has LLaVA-1.5's parts, and a grid of tile layouts."""
    grid = [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]
    parts = {"text_config": config.text_config, "vision_config": config.vision_config}
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}, image_grid_pinpoints=grid
    )
    return transformers.LlavaNextConfig(**parts, image_grid_pinpoints=grid), (
        transformers.LlavaNextProcessor(
            images, processor.tokenizer, 14, "default", processor.chat_template, "<image>", 1
        )
    )


def _shrunk(config, width=32, layers=3):
    settings, head = config.to_dict(), width // 4
    text, tower = settings["text_config"], settings["vision_config"]
    for part in (text, tower):
        part.update(hidden_size=width, intermediate_size=48, initializer_range=1 / width**0.5)
    text.update(
        num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, head_dim=head
    )
    text.pop("layer_types", None)
    if "depth" in tower:
        tower.update(depth=layers, num_heads=2, out_hidden_size=width)
        text["rope_parameters"]["mrope_section"] = [head // 4, head // 8, head // 8]
    else:
        tower.update(num_hidden_layers=layers, num_attention_heads=2)
    changes = {"fullatt_block_indexes": [1], "window_size": 56}
    changes |= {"deepstack_visual_indexes": [*range(layers - 1)]}
    tower.update({name: value for name, value in changes.items() if name in tower})
    if "moe_intermediate_size" in text:
        experts = "num_local_experts" if "num_local_experts" in text else "num_experts"
        text.update({experts: 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16})
    return type(config).from_dict(settings)


def _write(folder, config, processor):
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def write_pictures(folder):
    """Three of different shapes, none so small that it is scaled up."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, size in enumerate([(130, 130), (200, 128), (128, 260)]):
        picture(*size, seed).save(folder / f"{seed}.png")


def turn(role, *parts):
    """A number stands for that picture."""
    content = [
        {"type": "image", "image": f"{part}.png"}
        if isinstance(part, int)
        else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": role, "content": content}


def chat_rows():
    """A text-only row first; then one image, two images and two turns, and a system prompt."""
    conversations = [
        [turn("user", "Say a colour."), turn("assistant", "red")],
        [turn("user", 0, "What is it?"), turn("assistant", "41 small cats")],
        [
            turn("user", 1, "And this?"),
            turn("assistant", "a dog"),
            turn("user", "This?", 2),
            turn("assistant", "a tall tree"),
        ],
        [
            turn("system", "Be brief."),
            turn("user", "Compare.", 2, 0),
            turn("assistant", " ".join(WORDS)),
        ],
    ]
    return [{"messages": messages} for messages in conversations]


def sft_settings(folder, model, rows=None):
    write_pictures(folder)
    train = write_rows(folder / "train.jsonl", chat_rows() if rows is None else rows)
    return {
        "recipe": "sft",
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": str(train)},
        "store": {"path": str(folder / "store")},
        "train": {"global_batch": 3, "learning_rate": 1e-3, "warmup_steps": 0, "epochs": 1},
        "sft": {"max_new_tokens": 6},
    }
