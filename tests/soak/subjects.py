"""A small run of each recipe. A recipe that is listed here goes through every fault."""

import json

from tests.support.chair import chair_settings, question, write_detector
from tests.support.monet import monet_rows, monet_settings
from tests.support.runs import kto_rows, kto_settings, write_rows
from tests.support.vision import turn, write_pictures


def elbo_kto(folder, models):
    settings = kto_settings(folder, models("llada"))
    settings["data"]["eval"] = str(write_rows(folder / "eval.jsonl", kto_rows(6, seed=1)))
    return settings


def sft(folder, models):
    write_pictures(folder)
    asked = [turn("user", *[n % 3] * (n < 4), f"What is {n}?") for n in range(9)]
    rows = [{"messages": [own, turn("assistant", f"a {n}")]} for n, own in enumerate(asked)]
    file = str(write_rows(folder / "train.jsonl", rows[:6]))
    held_out = str(write_rows(folder / "eval.jsonl", rows[::2]))
    return {
        "recipe": "sft",
        "model": {"path": str(models("own:qwen3_vl")), "dtype": "float32"},
        "data": {"train": file, "eval": held_out},
        "train": {"global_batch": 3, "learning_rate": 1e-3},
        "sft": {"max_new_tokens": 4},
    }


def nightly(folder, models):
    """Any model passes this gate, so that each trial has a promotion to strike."""
    settings = sft(folder, models)
    guard = {"data": settings["data"]["eval"], "metric": "exact", "max_new_tokens": 3}
    rules = {"when": "not_worse", "tolerance": 1, "guards": [guard]}
    return settings | {"name": "soak", "promote": rules}


sweep = sft


def pipeline(folder, models):
    """A teacher that retains, and a student that learns from its whole distribution, on policy."""
    settings = sft(folder, models)
    own = settings.pop("sft")
    teacher = {"name": "teacher", "sft": own, "retain": {"data": settings["data"]["eval"], **own}}
    method = {"teacher": "@teacher", "answers": "student", "top_k": "all", "rounds": 2}
    student = {"recipe": "distill", "distill": method | own | {"allow_weak_teacher": True}}
    return settings | {"stages": [teacher, student]}


def monet(folder, models):
    settings = monet_settings(folder, models("own:qwen3_vl"))
    held_out = json.loads(json.dumps(monet_rows()[:2]).replace("What is", "Who is"))
    settings["data"]["eval"] = str(write_rows(folder / "eval.jsonl", held_out))
    settings["train"]["epochs"] = None
    return settings


def chair_dpo(folder, models):
    rows = list(map(question, range(7)))
    settings = chair_settings(folder, models("own:qwen3_vl"), rows[:5], rows[5:])
    detector = str(write_detector(folder / "detector"))
    settings["chair_dpo"] |= {"objects": None, "detector": detector, "detector_threshold": 0.1}
    settings["chair_dpo"] |= {"keep_ties": True, "max_new_tokens": 8}
    return settings


def distill(folder, models):
    settings = sft(folder, models)
    own = {"teacher": str(models("own:qwen2_5_vl")), "answers": "teacher", "top_k": 8}
    own |= settings.pop("sft") | {"allow_weak_teacher": True}
    return settings | {"recipe": "distill", "distill": own}


def dpo(folder, models):
    (folder / "own.py").write_text("def reward(answer, row):\n    return sum(answer.encode())\n")
    settings = sft(folder, models)
    own = {"reward": f"{folder / 'own.py'}:reward", "answers": 3}
    own |= settings.pop("sft")
    return settings | {"recipe": "dpo", "dpo": own}


def grpo(folder, models):
    settings = dpo(folder, models)
    own = {"reward": settings.pop("dpo")["reward"], "group": 3, "prompts": 6, "max_new_tokens": 4}
    return settings | {"recipe": "grpo", "grpo": own}


def settings_of(recipe, folder, models, strategy):
    settings = globals()[recipe](folder, models)
    settings["train"] |= {"max_steps": 24, "save_every": 3, "max_skipped_steps": 1}
    devices = 1 if strategy == "single" else 2
    return settings | {
        "precompute": {"shard_rows": 2},
        "compute": {"devices": devices, "strategy": strategy, "pack_tokens": 512},
    }
