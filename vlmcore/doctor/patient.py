"""The tiny model and rows that the strategies are tried on. Nothing is downloaded."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from vlmcore.models.loading.layout import write_config, write_weights

_WORDS = ("red", "green", "blue", "small", "tall", "stone", "bird")


def patient_settings(folder: Path, ranks: int) -> dict[str, Any]:
    """Two steps, whose rows the ranks cannot share evenly. No clipping hides a wrong scale."""
    train = {"global_batch": 2 * ranks + 1, "max_steps": 2, "save_every": 1, "max_grad_norm": 0}
    return {
        "recipe": "sft",
        "name": "doctor",
        "data": {"train": str(folder / "rows.jsonl")},
        "train": train | {"learning_rate": 1e-3, "warmup_steps": 0, "schedule": "constant"},
    }


def write_patient(folder: Path, ranks: int) -> None:
    """A Llama with a token for each byte, in `folder / "model"`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    config = LlamaConfig(
        **{"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True},
        **{"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = LlamaForCausalLM(config)
    tokenizer.save_pretrained(folder / "model")
    write_config(network, folder / "model")
    write_weights(dict(network.named_parameters()), folder / "model")
    rows = (
        {"question": f"What is {n}?", "answer": " ".join(_WORDS[: 1 + n % len(_WORDS)])}
        for n in range(4 * ranks + 2)
    )
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
