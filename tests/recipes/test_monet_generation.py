"""Generation with latents against a loop without a cache, and the swapped-latents check."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support.monet import LATENT_SIZE, MARK, monet_settings, row
from tests.support.runs import carry_out, fill, prepared, write_rows
from tests.support.vision import turn
from vlmcore.kernels.latent_visibility import Role, Visibility
from vlmcore.models.processing.packs import Inputs
from vlmcore.recipes.monet.generation import LatentDecoder, as_text
from vlmcore.recipes.monet.marks import TOKENS
from vlmcore.recipes.monet.structure import Structure
from vlmcore.steps import finishing
from vlmcore.steps.recipe import Request

# Without observations: their tags are no targets, so a model cannot learn such a row by heart.
ROWS = [
    row((0, "What?"), MARK, 1, "cat \\boxed{cat}"),
    row((1, "What is it?"), f"the {MARK}", 1, f"dog{MARK}", 2, "\\boxed{dog}"),
    row((2, "Which?"), f"a tall tree {MARK}", 0, "\\boxed{fish}"),
]


@pytest.fixture(scope="module")
def taught(tmp_path_factory, vlm):
    """A model that knows its three rows by heart."""
    model = vlm("own:qwen3_vl")
    settings = monet_settings(tmp_path_factory.mktemp("taught"), model, ROWS)
    settings["data"]["eval"] = settings["data"]["train"]
    settings["train"] |= {"global_batch": 3, "learning_rate": 1e-2, "epochs": 60}
    settings["monet"] |= {"stage1": {"model": str(model)}, "stage2": {"model": str(model)}}
    settings["monet"] |= {
        "max_new_tokens": 40,
        "alignment_weight": 0.1,
        "allow_no_observation": True,
    }
    return settings, carry_out(settings).recipe


def plain_generation(
    model, view, inputs, structure, count, swapped=None, opens_after=None, may_open=True
):
    """The whole row again for each token. A latent in the prompt is filled in on the way."""
    ids = view.processing.tokenizer.convert_tokens_to_ids(list(TOKENS))
    (pad, start, end), role_of = ids[:3], dict(zip(ids[:3], TOKENS.values(), strict=False))
    inputs, roles, tokens = replace(inputs, embeds=inputs.embeds.clone()), structure.roles, []

    def states():
        whole = Structure(
            [len(roles)], roles, (roles == Role.LATENT_START).cumsum(0), view.visibility
        )
        return model.decode(inputs, whole.attention(model)).last

    for place in structure.where(Role.LATENT):
        inputs.embeds[place] = states()[place - 1]
    while len(tokens) < count:
        last = states()[-1]
        token = next(t for t in model.head(last).topk(2).indices.tolist() if may_open or t != start)
        token = start if len(tokens) == opens_after and start not in tokens else token
        token = end if tokens[-LATENT_SIZE:] == [pad] * LATENT_SIZE else token
        token = pad if start in tokens[-LATENT_SIZE:] else token
        if token in view.processing.stop_ids:
            break
        embed = model.network.get_input_embeddings().weight[token]
        if token == pad:
            embed = last if swapped is None else swapped[tokens.count(pad) % len(swapped)]
        tokens.append(token)
        roles = torch.cat([roles, torch.tensor([role_of.get(token, Role.ANSWER)])])
        inputs = Inputs(
            torch.cat([inputs.embeds, embed[None]]),
            torch.cat([inputs.positions, inputs.positions[:, -1:] + 1], 1),
            [torch.cat([layer, torch.zeros_like(embed)[None]]) for layer in inputs.deepstack],
        )
    return tokens


@pytest.mark.parametrize("variant", ["free", "swapped", "forced", "banned"])
@pytest.mark.parametrize(
    "hidden",
    [{}, {"hide_latents": True}, *({"hide_question_images": x} for x in (True, "strict"))],
    ids=str,
)
@torch.no_grad()
def test_batched_generation_equals_a_plain_loop(taught, tmp_path, variant, hidden):
    settings, trained = taught
    second_turn = {
        "metadata": {},
        "data": [*ROWS[1]["data"], turn("user", "What?"), turn("assistant", "a")],
    }
    path = write_rows(tmp_path / "rows.jsonl", [*ROWS, second_turn])
    recipe = prepared(
        settings, f"data.train={path}", f"data.image_root={trained.store.root.parent}"
    )
    model = recipe.family.load(trained.step("stage3").job().trained(), "float32")
    view = replace(recipe.views["stage3"], visibility=Visibility(**hidden))
    examples = list(recipe.prepared["train"].examples)
    pack, structure = view.pack(examples)
    inputs = model.embed(pack)
    lengths = {n: view.layout(example).prompt_length for n, example in enumerate(examples)}
    torch.manual_seed(0)
    others = (
        [3 * torch.randn(LATENT_SIZE * (1 + n % 2), 32) for n in lengths]
        if variant == "swapped"
        else ()
    )
    due, may_open = [2, 0, 1, 3] if variant == "forced" else (), variant != "banned"
    indexes, prompts = structure.prefixes(lengths)
    decoder = LatentDecoder(model, view, 24, swapped=others, opens_after=due, may_open=may_open)
    found = decoder.generate(decoder.roll_out(inputs.select(indexes), prompts), slots=3)
    for n, length in lengths.items():
        indexes, prompt = structure.prefixes({n: length})
        own = (others[n] if others else None), (due[n] if due else None), may_open
        assert found[n] == plain_generation(model, view, inputs.select(indexes), prompt, 24, *own)
    opened = [MARK in as_text(view.processing, answer) for answer in found[:3]]
    assert sum(opened) >= 2 if may_open else not any(opened)


def test_evaluation_and_generate_give_what_was_taught(taught):
    _, recipe = taught
    results = recipe.step("evaluate").results()
    assert results.metrics.items() >= {"correct": 1, "latent_share": 1}.items()
    assert results.samples[1]["answer"] == f"the {MARK}dog{MARK}\\boxed{{dog}}"
    assert (
        results.metrics["start_probability"]
        > 0.9
        > 0.1
        > results.metrics["start_probability_before"]
    )
    assert all(s["forced"] == s["answer"] and MARK not in s["banned"] for s in results.samples)
    assert [v["model"] for v in results.scores["variants"]] == ["swapped", "forced", "banned"]
    trained = type(recipe)(recipe.config, recipe.store, recipe.step("stage3").job().trained())
    request = Request("What is it?", [recipe.store.root.parent / "1.png"])
    assert trained.answer(request)["answer"] == results.samples[1]["answer"]


def test_cut_answers_are_finished_with_their_variants(taught, monkeypatch):
    monkeypatch.setattr(finishing, "_PLAIN", 48)  # the untrained model never ends
    settings, recipe = taught
    folder = recipe.store.root.parent
    rows = [row((n, asked), MARK, 1, "cat") for n in range(3) for asked in ("What ?", "Which ?")]
    changes = [f"data.eval={write_rows(folder / 'new.jsonl', rows)}"]

    def samples(limit):
        return (
            carry_out(settings, *changes, f"monet.max_new_tokens={limit}").record.steps[-1].samples
        )

    finished = samples(2)
    assert finished == samples(48) and all(MARK in own["forced"] for own in finished)


def test_predict_thinks_in_latents_and_writes_plain_text(taught, tmp_path):
    settings, recipe = taught
    own = {"recipe": "predict", "model": {"path": "monet@latest"}, "store": settings["store"]}
    carry_out(own | {"data": {"eval": settings["data"]["eval"]}}, f"predict.out={tmp_path}/o.json")
    found = [row["prediction"] for row in json.loads((tmp_path / "o.json").read_text())]
    assert found == [row["answer"].strip() for row in recipe.rows()["eval"]]


def test_a_model_that_opens_no_block_is_made_to_where_the_reference_does(tmp_path, vlm):
    settings = monet_settings(tmp_path, vlm("own:qwen3_vl"), ROWS)
    changes = f"data.eval={tmp_path}/train.jsonl", f"monet.stage3.model={vlm('own:qwen3_vl')}"
    found = carry_out(settings, *changes, "monet.allow_no_observation=true").record.step("evaluate")
    assert found.metrics["latent_share"] == 0 and "No answer opened" in found.scores["warnings"][0]
    for sample in found.samples:
        before, mark, _ = sample["forced"].partition(MARK)
        assert (
            mark
            and sample["answer"].startswith(before.strip())
            and sample["banned"] == sample["answer"]
        )
    assert [sample["forced"].startswith(MARK) for sample in found.samples] == [True, False, False]


@torch.no_grad()
def test_swapped_answers_use_the_donors_latents_however_the_rows_are_sharded(taught, tmp_path):
    settings, trained = taught
    given = f"monet.stage3.model={trained.step('stage3').job().model_folder}"
    recipe = prepared(settings, given, f"store.path={tmp_path}", "precompute.shard_rows=1")
    fill(recipe, "evaluate")
    found, expected = (own.step("evaluate").results() for own in (recipe, trained))
    assert found.samples == expected.samples
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)

    job = recipe.step("evaluate").tables()["answers"]
    model, fed = job.load(torch.device("cpu")), []
    first, donor = job.examples[0], job.examples[1]
    assert first["donor"] == donor["identity"] and job.examples[2]["donor"] == first["identity"]

    def fed_alone(example):
        """All that the model is fed one token at a time while it answers this row."""
        fed.clear()
        job.computation.compute(model, [example], 1)
        return torch.cat([embeds[0] for embeds in fed if embeds.shape[1] == 1])

    model.language_model.register_forward_pre_hook(
        lambda _module, _args, options: fed.append(options["inputs_embeds"]), with_kwargs=True
    )
    donors_own = fed_alone(donor | {"donor": None})[0]  # its first latent
    times_fed = (torch.cdist(fed_alone(first), donors_own[None]) < 1e-2).sum()
    assert times_fed >= 2  # to roll the donor out, and in the swap
