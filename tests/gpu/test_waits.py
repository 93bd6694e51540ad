"""How often the host waits for the GPU, and how many operators a decoding step launches."""

import pytest
import torch

from benchmarks.survey.building import write_text_model
from tests.recipes.test_distill import distill_settings
from tests.recipes.test_dpo import dpo_settings
from tests.recipes.test_grpo import grpo_settings
from tests.support import models, vision
from tests.support.any_model import TEXT_MODELS, settings_for
from tests.support.chair import chair_settings
from tests.support.monet import monet_settings
from tests.support.pretend_gpu import log
from tests.support.runs import carry_out, kto_settings, trainer
from vlmcore.models.decoding.decoder import Decoder
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import Source

pytestmark = pytest.mark.pretend_gpu
STORED, FLOAT32 = "precompute.image_features=true", "model.dtype=float32"


def write_model(folder, kind, layers):
    folder.mkdir()
    if kind in TEXT_MODELS:
        return write_text_model(folder, kind, **TEXT_MODELS[kind] | {"num_hidden_layers": layers})
    if kind == "modernbert":
        return models.write_masked(folder, kind, num_hidden_layers=layers)
    return vision.write_own_qwen(folder, kind, layers=layers)


def with_images(folder, model):
    return vision.sft_settings(folder, model, vision.chat_rows()[1:])


def with_a_system_prompt(folder, model):
    return settings_for(folder, model) | {"model": {"path": str(model), "system_prompt": "a" * 200}}


def own_teacher(folder, model):
    return distill_settings(folder, model, model)


def waits_in_a_step(recipe, name="train"):
    running = trainer(recipe, name)
    steps = running.job.batches.steps(running.job, running.engine, running.builder, range(1, 2))
    step = next(steps)
    with log.counting() as counts:
        running._take(step, started=0)
    return counts.waits


# Every step reads its gradient's norm and its figures. All others are in a tower, once for a pack.
@pytest.mark.parametrize(
    ("settings", "kind", "before", "changes", "expected"),
    [
        (settings_for, "llama", "prepare", [FLOAT32], 2),
        (with_a_system_prompt, "llama", "prepare", [], 2),
        (settings_for, "qwen3_moe", "prepare", [], 2),
        (with_images, "qwen3_vl", "prepare", ["precompute.image_features=false"], 13),
        (with_images, "qwen2_5_vl", "prepare", [STORED, FLOAT32], 19),
        (kto_settings, "modernbert", "bref", [], 2),
        (dpo_settings, "llama", "reference", [], 2),
        (own_teacher, "llama", "teacher", [], 2),
        (grpo_settings, "llama", "prepare", [], 2),
        (chair_settings, "qwen3_vl", "reference", [STORED], 2),
        (monet_settings, "qwen3_vl", "teacher_reps", [STORED, "monet.stage1.max_steps=2"], 2),
    ],
)
def test_a_training_steps_waits_grow_with_neither_layers_nor_rows(
    tmp_path, settings, kind, before, changes, expected
):
    for layers, rows in ((2, 1), (4, 4)):
        own = settings(tmp_path / f"run{rows}", write_model(tmp_path / f"{layers}", kind, layers))
        changed = "model.dtype=bfloat16", f"train.global_batch={rows}", *changes
        recipe = carry_out(own, *changed, until=before).recipe
        waits = waits_in_a_step(recipe, "stage2" if settings is monet_settings else "train")
        assert waits.total() == expected, waits


def test_sampling_waits_for_no_single_weight(tmp_path, tiny):
    recipe = carry_out(grpo_settings(tmp_path, tiny("llama")), until="prepare").recipe
    running = trainer(recipe)
    with log.counting() as counts:
        next(running.job.batches.steps(running.job, running.engine, running.builder, range(1, 2)))
    assert counts.waits.total() == 8, counts.waits


def decoding(model, processing, rows, tokens):
    decoder = Decoder(model, [-1], tokens, Sampling(1.0, top_p=0.9))
    pack = processing.pack([[5, 9, 2]] * rows, [])
    prompts = decoder.read(model.embed(pack), pack.lengths)
    with log.counting() as counts:
        decoder.generate(prompts)
    return counts


@pytest.mark.parametrize("layers", [2, 4])
def test_a_decoding_step_never_waits(tmp_path, gpu, layers):
    family = family_of(source := Source(folder=write_model(tmp_path / "model", "llama", layers)))
    model, processing = family.load(source, "bfloat16").to(gpu), family.read_processing(source)

    def in_eight_steps(rows):
        short, long = (decoding(model, processing, rows, tokens) for tokens in (9, 17))
        return long.launches - short.launches, (long.waits - short.waits).total()

    # The host looks every eight steps for answers that have ended.
    assert in_eight_steps(rows=1) == in_eight_steps(rows=5) == (8 * (77 + 47 * layers) + 1, 1)
    model.cuda_graphs = True
    assert in_eight_steps(rows=5) == (8 + 1, 1)


def test_a_planted_wait_is_counted(tmp_path, tiny):
    recipe = carry_out(settings_for(tmp_path, tiny("llama")), until="prepare").recipe

    def look(module, _args, output):
        if isinstance(module, torch.nn.Embedding):
            output[output > 0].sum().item()

    with torch.nn.modules.module.register_module_forward_hook(look):
        causes = {cause.partition(" at ")[0] for cause in waits_in_a_step(recipe).elements()}
        assert "a boolean index" in causes and waits_in_a_step(recipe).total() == 4
