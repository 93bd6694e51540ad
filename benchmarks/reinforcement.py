"""The decoder against transformers' `generate`, and a `grpo` round against TRL's, on SmolVLM-256M.

Each prompt has an image and some words, and gets 8 answers at a temperature of 1. No answer may
stop before its length, so both sides write the same number of tokens.
"""

import random
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.against_peers import ADAPTED, RANK, as_trl_reads
from benchmarks.runs import (
    SMOLVLM,
    opened,
    sentence,
    stock_prompts,
    trained,
    write_picture,
    write_rows,
)
from benchmarks.timing import Stopwatch, in_fresh_process
from vlmcore.data.sources import find_files
from vlmcore.hardware import local_device
from vlmcore.models.decoding.decoder import Decoder
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.processing.text import TextProcessing

PROMPTS, GROUP, NEW_TOKENS, TOP_P, KL_WEIGHT = 2, 8, 64, 0.99, 0.01
_REWARD = "def reward(answer, row):\n    return sum(answer.encode()) % 97\n"
_NEVER = [-1]
_WORDS, _LONG_WORDS = 40, 560


def decoder(folder: Path) -> dict[str, Any]:
    """SmolVLM spends only 64 tokens on an image. Words stand in for the 576 that LLaVA would."""
    return {"short": _decoder(folder, _WORDS), "long": _decoder(folder, _LONG_WORDS)}


def _decoder(folder: Path, words: int) -> dict[str, Any]:
    """Both sides start from the image files. On a GPU each side first runs once to warm up."""
    rows, settings = _case(folder, words)
    recipe: Any = opened(settings)
    examples = list(recipe.prepare(find_files(recipe.config.data))["train"].examples)
    model = recipe.family.load(recipe.source, recipe.dtype).to(device := local_device())
    stock = recipe.family.read_network(recipe.source, recipe.dtype).to(device)
    stock.generation_config.eos_token_id, processor = None, recipe.processing.processor

    def ours() -> int:
        own = Decoder(model, _NEVER, NEW_TOKENS, Sampling(1.0, top_p=TOP_P))
        pack = recipe.processing.prompts(examples)
        prompts = own.read(model.embed(pack), pack.lengths)
        return sum(map(len, own.generate(prompts, range(PROMPTS * GROUP))))

    def theirs() -> int:
        inputs = stock_prompts(processor, rows).to(device, stock.dtype)
        how = {"do_sample": True, "top_k": 0, "top_p": TOP_P, "num_return_sequences": GROUP}
        ids = stock.generate(**inputs, **how, max_new_tokens=NEW_TOKENS)
        return ids[:, inputs["input_ids"].shape[1] :].numel()

    result: dict[str, Any] = {"prompt_tokens": [row["tokens"] for row in examples]}
    for name, side in (("vlmflow", ours), ("generate", theirs)) * (1 + (device.type == "cuda")):
        with torch.no_grad(), Stopwatch() as watch:
            assert side() == PROMPTS * GROUP * NEW_TOKENS
        result[name] = watch.seconds
    return result | {"ratio": result["generate"]["wall"] / result["vlmflow"]["wall"]}


def trl_grpo(folder: Path) -> dict[str, Any]:
    """One round of one step, in which TRL needs no pass for the sampled log-probabilities."""
    rows, settings = _case(folder, _WORDS)
    theirs = in_fresh_process(_round_of_trl, folder, rows)
    ours = in_fresh_process(_round, settings)
    return {"trl": theirs, "vlmflow": ours, "ratio": theirs / ours}


def _case(folder: Path, words: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
    generator, rows = random.Random(0), []
    for number in range(PROMPTS):
        write_picture(image := folder / f"{number}.jpg", seed=number)
        rows.append({"prompt": sentence(generator, words), "image": str(image)})
    (folder / "own.py").write_text(_REWARD)
    method = {"reward": f"{folder}/own.py:reward", "group": GROUP, "prompts": PROMPTS}
    method |= {"temperature": 1, "top_p": TOP_P, "max_new_tokens": NEW_TOKENS}
    return rows, {
        "recipe": "grpo",
        "model": {"path": SMOLVLM, "image_splitting": False},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows))},
        "store": {"path": str(folder / "store")},
        "train": {"global_batch": PROMPTS, "lora": {"r": RANK}},
        "compute": {"devices": 1},
        "grpo": method | {"kl_weight": KL_WEIGHT},
    }


def _round(settings: dict[str, Any]) -> float:
    with patch.object(TextProcessing, "stop_ids", _NEVER):
        [entry] = trained(settings).step("train").job().curves.read()
    assert entry["train"]["answer_tokens"] == NEW_TOKENS
    return entry["busy_seconds"]


def _round_of_trl(folder: Path, rows: list[dict[str, str]]) -> float:
    import peft
    import transformers
    import trl

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {NEW_TOKENS}
        return [sum(own[0]["content"].encode()) % 97 for own in completions]

    on_gpu = torch.cuda.is_available()
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    # An answer that holds an image's token would fail the stock forward pass.
    never = [processor.tokenizer.eos_token_id, processor.image_token_id]
    arguments = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        **{"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": PROMPTS},
        **{"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "max_steps": 1},
        **{"temperature": 1.0, "top_p": TOP_P, "beta": KL_WEIGHT, "loss_type": "grpo"},
        **{"activation_checkpointing": False, "optim": "adamw_torch_fused"},
        **{"bf16": on_gpu, "use_cpu": not on_gpu, "generation_kwargs": {"suppress_tokens": never}},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    )
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(
            SMOLVLM, dtype=torch.bfloat16 if on_gpu else torch.float32
        ),
        reward_funcs=reward,
        args=arguments,
        train_dataset=as_trl_reads(rows),
        processing_class=processor,
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=ADAPTED),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started
