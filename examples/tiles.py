"""Rows for `monet-tiles-tiny.yaml`, and a Qwen3-VL of three layers with random weights.

    python examples/tiles.py FOLDER

A scene has four tiles, and the question asks for the colour of one. The answer's helper image is
that tile. No scene is in two of train.jsonl, validation.jsonl and test.jsonl.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

COLOURS = ("red", "green", "blue", "yellow", "cyan", "magenta", "black", "white")
PLACES = ("first", "second", "third", "fourth")
SCENES = {"train": 2000, "validation": 200, "test": 400}
SIDE = 32  # of a tile, which is one token
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def row(scene: str, place: str, colour: str) -> dict[str, Any]:
    asked = [{"type": "image", "image": scene}, {"type": "text", "text": f"The {place} tile?"}]
    answer = [
        {"type": "text", "text": "<abs_vis_token></abs_vis_token>"},
        {"type": "image", "image": f"images/{colour}.png"},
        {"type": "text", "text": f"<observation>{colour}</observation>"},
    ]
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


def write_rows(folder: Path, counts: dict[str, int] = SCENES, tiles: int = 4) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for colour in COLOURS:
        PIL.Image.new("RGB", (SIDE, SIDE), colour).save(folder / f"images/{colour}.png")
    generator, scenes = random.Random(0), list(product(COLOURS, repeat=tiles))
    generator.shuffle(scenes)
    for split, count in counts.items():
        lines, plain = [], []
        for number in range(count):
            colours, name = scenes.pop(), f"images/{split}-{number}.png"
            scene = PIL.Image.new("RGB", (2 * SIDE, 2 * SIDE))
            for n, colour in enumerate(colours):
                corner = (n % 2 * SIDE, n // 2 * SIDE)
                scene.paste(PIL.Image.new("RGB", (SIDE, SIDE), colour), corner)
            scene.save(folder / name)
            place, colour = generator.choice([*zip(PLACES[:tiles], colours, strict=True)])
            lines.append(row(name, place, colour))
            plain.append({"image": name, "question": f"The {place} tile?", "answer": colour})
        for name, rows in ((split, lines), (f"plain-{split}", plain)):  # the second are for `sft`
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))


def write_model(folder: Path, width: int = 64, layers: int = 3) -> None:
    names = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    words = ["user", "assistant", *COLOURS, *(f"The {place} tile?" for place in PLACES)]
    merges = ByteLevelBPETokenizer()
    special = [f"<|{name}|>" for name in names]
    merges.train_from_iterator(words, min_frequency=1, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=merges._tokenizer, eos_token="<|im_end|>", pad_token="<|video_pad|>"
    )
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(special), strict=True))
    both = {"hidden_size": width, "intermediate_size": 2 * width, "initializer_range": width**-0.5}
    text = {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 4}
    text |= {"head_dim": 16, "vocab_size": len(tokenizer), "eos_token_id": ids["im_end"]}
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 2, 2]}
    tower = {"depth": 1, "num_heads": 2, "out_hidden_size": width, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(
        text_config=both | text | {"rope_parameters": rope},
        vision_config=both | tower,
        **{f"{name}_token_id": ids[name] for name in ("vision_start", "vision_end")},
        **{f"{name}_token_id": ids[f"{name}_pad"] for name in ("image", "video")},
    )
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    model.model.visual.pos_embed.weight.data *= 40  # or a patch's 1,536 values drown its place
    model.save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=SIDE**2)
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, TEMPLATE).save_pretrained(folder)


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]))
    write_model(Path(sys.argv[1]) / "model")
