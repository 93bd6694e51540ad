"""An answer from logits that are not finite is an error for its row, by every route."""

import shutil

import pytest
import torch

from tests.recipes.test_grpo import grpo_settings
from tests.support.cli import invoke
from tests.support.models import edit_weights
from tests.support.runs import carry_out, prepared, write_rows
from vlmcore.config.compute import Compute
from vlmcore.errors import RowError, RunError
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import Source

ROUTES = pytest.mark.parametrize("kind", ["llama", "lfm2"])  # vlmflow's decoder, and the stock one


def poisoned(model, folder, token):
    """A row is not finite from where it has this token."""
    shutil.copytree(model, folder)
    (config := folder / "config.json").write_text(
        config.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false')
    )

    def edit(weights):
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"].clone())
        weights["model.embed_tokens.weight"][token] = torch.nan

    edit_weights(folder, edit)
    return folder


def token_of(model, text):
    return family_of(source := Source(folder=model)).read_tokenizer(source).encode(text)[-1]


@ROUTES
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_it_is_noticed_in_the_middle_of_an_answer_but_not_after_its_end(
    tmp_path, tiny, kind, temperature
):
    def answers(folder, stop):
        family = family_of(source := Source(folder=folder))
        prompts = family.read_processing(source).collate([[40, 41], [50]], [[], []], prompts=True)
        return family.load(source, "float32").answers(prompts, 5, [stop], Sampling(temperature))

    first = answers(tiny(kind), 257)[0][0]
    model = poisoned(tiny(kind), tmp_path / "model", first)
    with pytest.raises(RowError, match="not finite"):
        answers(model, 257)
    assert answers(model, first) == answers(tiny(kind), first)


@ROUTES
def test_predict_names_the_row_and_stores_nothing_for_it(tmp_path, tiny, kind):
    model = poisoned(tiny(kind), tmp_path / "model", token_of(tiny(kind), "#"))
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": x} for x in ("a", "b#", "c")])
    settings = {"recipe": "predict", "model": {"path": str(model)}, "data": {"eval": str(rows)}}
    settings["predict"] = {"out": str(tmp_path / "out.jsonl"), "max_new_tokens": 2}
    with pytest.raises(RunError, match=r"rows.jsonl row 2: .*not finite"):
        carry_out(settings)
    recipe = carry_out(settings, "precompute.max_failed_rows=1").recipe
    [job] = recipe.step("predict").tables().values()
    assert job.missing() == [] and job.row_count == 2


@ROUTES
@pytest.mark.parametrize("seeds", [[[1, 2]], ()])
def test_a_rollout_names_its_row(tmp_path, tiny, kind, seeds):
    model = poisoned(tiny(kind), tmp_path / "model", token_of(tiny(kind), "S"))
    recipe = prepared(grpo_settings(tmp_path, model))
    step, compute = recipe.step("train"), Compute(pack_tokens=256)
    loaded, row = recipe.family.load(recipe.source, "float32"), step.rows()["train"][2]
    with pytest.raises(RowError, match=r"pairs.jsonl row 3: .*not finite"):
        step.rollouts().draw(loaded, [row], seeds, compute)


def test_a_masked_model_is_refused_too(tmp_path, llada):
    model = shutil.copytree(llada, tmp_path / "model")
    edit_weights(model, lambda weights: weights["model.transformer.ln_f.weight"].fill_(torch.inf))
    assert "not finite" in invoke("generate", model, "a", "--max-new-tokens=2", status=2)["error"]


def test_the_general_route_writes_so_many_answers_at_once_and_the_same_ones(tmp_path, tiny):
    recipe = prepared(grpo_settings(tmp_path, tiny("lfm2")), "grpo.temperature=1")
    model, step = recipe.family.load(recipe.source, "float32"), recipe.step("train")
    rows, found = list(step.rows()["train"])[:3], []
    for at_once in (2, 9):
        sizes = []

        def note(_module, _args, kwargs, sizes=sizes):
            sizes += [len(kwargs["input_ids"])] * bool(kwargs.get("use_cache"))

        with model.network.register_forward_pre_hook(note, with_kwargs=True), torch.no_grad():
            compute = Compute(pack_tokens=256, answers_at_once=at_once)
            groups = step.rollouts().draw(model, rows, [[1, 2, 3], [4, 5, 6], [7, 8, 9]], compute)
        assert max(sizes) == at_once
        found.append([tuple(sample.ids) for group in groups for sample in group])
    assert found[0] == found[1] and len(set(found[0])) > 3
