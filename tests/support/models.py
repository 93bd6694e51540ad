"""Real transformers models, small and with random weights."""

import json
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

WORDS = (
    "the",
    "a",
    "cat",
    "dog",
    "sees",
    "likes",
    "finds",
    "red",
    "blue",
    "green",
    "small",
    "tall",
    "bird",
    "fish",
    "tree",
    "stone",
)
VOCABULARY = 331  # odd, so that two ranks cannot split a bias evenly
TEMPLATE = (
    "{% for m in messages %}[CLS]{{ m.role }}\n{{ m.content | trim }}[SEP]{% endfor %}"
    "{% if add_generation_prompt %}[CLS]assistant\n{% endif %}"
)


@cache
def _backend():
    backend = Tokenizer(BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["[PAD]", "[CLS]", "[SEP]", "[MASK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), "User: Assistant:"], trainer)
    return backend.to_str()


def tokenizer(**tokens):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_backend()), **tokens)


def write_masked(folder, model_type, seed=0, **changes):
    """Like ModernBERT, it has no chat template and no eos_token."""
    settings = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
    settings |= {"max_position_embeddings": 512, "initializer_range": 0.2}
    if model_type == "modernbert":
        settings |= {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
        settings |= {"bos_token_id": 1, "eos_token_id": 2, "mlp_dropout": 0.1}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **settings | changes)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    names = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer(**names, mask_token="[MASK]").save_pretrained(folder)
    return folder


def write_llada(folder, width=32, inner=48, heads=2):
    """In LLaDA's layout. Its pad token is its end token, and only its config has the mask id."""
    config = {
        **{"model_type": "llada", "block_type": "llama", "weight_tying": False, "n_layers": 2},
        **{"d_model": width, "mlp_hidden_size": inner, "n_heads": heads, "n_kv_heads": heads},
        **{"vocab_size": VOCABULARY, "embedding_size": VOCABULARY, "max_sequence_length": 4096},
        **{"rms_norm_eps": 1e-5, "rope_theta": 5e5, "eos_token_id": 0, "mask_token_id": 3},
        "auto_map": {"AutoModel": "modeling_llada.LLaDAModelLM"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"wte": (VOCABULARY, width), "ff_out": (VOCABULARY, width), "ln_f": (width,)}
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.{name}": (width,) for name in ("attn_norm", "ff_norm")}
        shapes |= {
            f"{block}.{n}": (width, width) for n in ("q_proj", "k_proj", "v_proj", "attn_out")
        }
        shapes |= {f"{block}.{name}": (inner, width) for name in ("ff_proj", "up_proj")}
        shapes[f"{block}.ff_out"] = (width, inner)
    torch.manual_seed(0)
    weights = {
        f"model.transformer.{name}.weight": torch.randn(shape) / width**0.5 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    own = tokenizer(eos_token="[PAD]", pad_token="[PAD]")
    own.chat_template = TEMPLATE
    own.save_pretrained(folder)
    return folder


def edit_weights(folder, edit):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
