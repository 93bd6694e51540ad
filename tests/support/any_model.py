"""Rows and checks for models of any type, which the survey's builder makes."""

from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from benchmarks.survey.building import write_image_model, write_text_model
from tests.support.models import WORDS
from tests.support.runs import write_rows
from tests.support.videos import decoding_with_av
from tests.support.vision import chat_rows, sft_settings
from vlmcore.models.export.folder import export

_SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TEXT_MODELS = {
    "llama": _SMALL,
    "qwen3_moe": _SMALL | {"moe_intermediate_size": 16},
    "lfm2": _SMALL | {"layer_types": ["conv", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 128},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
}


def write_model(folder, kind):
    if kind in TEXT_MODELS:
        return write_text_model(folder, kind, **TEXT_MODELS[kind])
    return write_image_model(folder, kind)


def text_rows():
    return [
        {"question": f"Say {a}.", "answer": f"{a} {b}"}
        for a, b in zip(WORDS, WORDS[9:], strict=False)
    ]


def settings_for(folder, model):
    """Its training rows are held out too."""
    sees = any(model.glob("*processor_config.json"))
    rows = chat_rows() if sees else text_rows()
    settings = sft_settings(folder, model, rows)
    settings["data"]["eval"] = str(write_rows(folder / "eval.jsonl", rows))
    return settings


def exported(outcome, folder):
    export(outcome.recipe.step("train").model(), folder)
    return folder


def stock_answer(folder, question, length=None, model=None, **media):
    """By transformers alone, as a user would ask. `media` is an `image` or a `video`."""
    sees = any(folder.glob("*processor_config.json"))
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    model = model or auto.from_pretrained(folder)
    processor = (AutoProcessor if sees else AutoTokenizer).from_pretrained(folder)
    if "video" in media:
        decoding_with_av(processor)
    parts = [{"type": kind, kind: str(path)} for kind, path in media.items()]
    content = [*parts, {"type": "text", "text": question}] if sees else question
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        **{"add_generation_prompt": True, "tokenize": True, "return_dict": True},
        return_tensors="pt",
    )
    [ids] = model.generate(**inputs, **{"max_new_tokens": length} if length else {})
    return processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
