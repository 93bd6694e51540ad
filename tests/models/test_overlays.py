import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM

from tests.models.test_masked import random_pack, row_by_row
from tests.support.models import edit_weights
from tests.support.runs import carry_out, kto_settings
from vlmcore.config.run import ModelSettings
from vlmcore.errors import InputError
from vlmcore.models.export.folder import export
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import ADAPTER_WEIGHTS, resolve_model

PACK = random_pack([20, 9])
LORA = "train.lora={r: 2, bias: all}"


def resolve(folder, recipe):
    return resolve_model(ModelSettings(path=folder), recipe.store)


def scores(source):
    return family_of(source).load(source, "float32", merge=False).log_probs(PACK)


@pytest.mark.parametrize("tuning", [LORA, "train.lora=null"])
def test_every_checkpoint_and_the_model_load_and_merge(tmp_path, bert, tuning):
    recipe = carry_out(kto_settings(tmp_path, bert), tuning, "train.save_every=1").recipe
    job, seen = recipe.step("train").job(), [scores(recipe.source)]
    for folder in (job.checkpoints.at(2).folder, job.model_folder):
        source, out = resolve(folder, recipe), tmp_path / f"out-{folder.name}"
        export(source, out)
        stock = AutoModelForMaskedLM.from_pretrained(out)
        torch.testing.assert_close(row_by_row(stock, PACK), scores(source), atol=1e-4, rtol=1e-4)
        assert all((scores(source) - earlier).abs().max() > 1e-3 for earlier in seen)
        seen.append(scores(source))


@pytest.fixture
def adapted(tmp_path, bert):
    base = shutil.copytree(bert, tmp_path / "base")
    return carry_out(kto_settings(tmp_path, base), LORA).recipe


def test_peft_loads_the_adapter(adapted, bert):
    job = adapted.step("train").job()
    stock = PeftModel.from_pretrained(AutoModelForMaskedLM.from_pretrained(bert), job.model_folder)
    torch.testing.assert_close(row_by_row(stock, PACK), scores(job.trained()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {n.replace("encoder", "decoder"): t for n, t in w.items()}, "matches no weight"),
        (lambda w: {n: t for n, t in w.items() if "lora_B" not in n}, "lacks .* adapter weights"),
    ],
)
def test_an_adapter_that_does_not_fit_is_an_error(tmp_path, adapted, edit, message):
    folder = shutil.copytree(adapted.step("train").job().model_folder, tmp_path / "foreign")
    (folder / "manifest.json").unlink()
    save_file(edit(load_file(folder / ADAPTER_WEIGHTS)), folder / "edited")
    (folder / "edited").replace(folder / ADAPTER_WEIGHTS)
    with pytest.raises(InputError, match=message):
        scores(resolve(folder, adapted))


def test_an_adapter_is_not_put_on_a_changed_base(adapted):
    folder = adapted.step("train").job().model_folder
    edit_weights(adapted.source.folder, lambda weights: next(iter(weights.values())).add_(1))
    with pytest.raises(InputError, match="has changed or is gone"):
        resolve(folder, adapted)


def test_an_adapter_can_be_the_next_runs_start(tmp_path, adapted):
    settings = kto_settings(tmp_path, adapted.step("train").job().model_folder)
    outcome = carry_out(settings, LORA)
    assert outcome.computed["bref"] == 12 and outcome.curve("margin_abs")[0] < 1e-3
    assert len(outcome.recipe.step("train").job().trained().overlays) == 2


def test_an_unknown_lora_target_lists_the_known_ones(tmp_path, llada):
    with pytest.raises(InputError, match=r"no 'query'\. The model has down_proj, gate_proj"):
        carry_out(kto_settings(tmp_path, llada), "train.lora.target_modules=[q_proj, query]")
