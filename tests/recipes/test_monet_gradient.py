"""The batched gradient against a plain twin, and what may and may not reach the weights."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from benchmarks.harness import GradientsOnly
from benchmarks.monet import monet as benchmark
from tests.support.monet import LATENT_SIZE, PlainRow, monet_rows, monet_settings
from tests.support.runs import fill, prepared
from tests.support.vision import picture
from vlmcore.kernels.latent_visibility import Role
from vlmcore.recipes.monet.gradient import _whole_pass
from vlmcore.recipes.monet.rollout import Rollout
from vlmcore.train.objective import Piece
from vlmcore.train.steps import StepBuilder

FAMILIES = ["own:qwen2_5_vl", "own:qwen3_vl", "idefics3"]
CPU = torch.device("cpu")


class Case:
    """The untrained model stands for the earlier stages, so nothing has to train first."""

    def __init__(self, folder, model):
        self.folder, self.settings = folder, monet_settings(folder, model)
        self.settings["monet"] |= {"stage1": {"model": str(model)}}
        self.settings["precompute"] = {"image_features": False}  # the tower has a gradient here
        if "idefics3" in model.name:
            self.settings["model"]["image_splitting"] = False
        self.recipe = prepared(self.settings)
        self.examples = list(self.recipe.prepared["train"].examples)
        self.model = self.recipe.family.load(self.recipe.base, "float32").requires_grad_()
        self.stock = self.recipe.family.read_with_overlays(self.recipe.base, "float32")

    def plain(self, images, latents):
        processing = self.recipe.processing
        return [PlainRow(processing, self.folder, r, images, latents) for r in monet_rows()]

    def batched(self, stage, *overrides, pack_tokens=4096):
        """The gradient of one step of all the rows, and its metrics."""
        if stage == "stage3":
            overrides += (f"monet.stage2.model={self.settings['model']['path']}",)
        recipe = prepared(self.settings, *overrides)
        if stage != "stage1":
            fill(recipe, {"stage2": "teacher_reps", "stage3": "teacher_latents"}[stage])
        job, engine = recipe.step(stage).job(), GradientsOnly(self.model, CPU, 512, dropout=False)
        step = StepBuilder(job.objective, pack_tokens, False, 0, 1, 0).build(1, job.examples)
        engine.begin_step(len(step.packs))
        metrics = job.objective.train(engine, step)
        return gradients(self.model.network), metrics

    def twin(self, stage, through, direct, align_at="observations"):
        network, means = self.stock, torch.zeros(2)
        network.zero_grad()
        students = self.plain(images=stage != "stage3", latents=stage != "stage1")
        for student, other in zip(students, self.plain(True, stage == "stage3"), strict=True):
            with torch.no_grad():
                states = other.forward(network, other.roll_out(network))[1]
            teacher, at = aligned(states, other, student, "pads" if other.pads else align_at)
            sources = student.roll_out(network)
            latents = sources.detach().requires_grad_()
            ce, gap = student.losses(network, latents, 2 if stage == "stage1" else 4, teacher, at)
            [slope] = torch.autograd.grad(ce + through * gap, latents, retain_graph=True)
            ((ce + direct * gap + (sources * slope).sum()) / len(students)).backward()
            means += torch.stack([ce, gap]).detach() / len(students)
        return gradients(network), means.tolist()


def aligned(states, teacher, student, align_at):
    if align_at == "pads":
        return states[:, teacher.pads], student.pads
    if align_at == "observations":
        return states[:, teacher.observed], student.observed
    if align_at == "latent_end":
        ends = [pad + 1 for pad in student.pads[LATENT_SIZE - 1 :: LATENT_SIZE]]
        return states[:, [image[-1] for image in teacher.helpers]], ends
    bins = [
        image[len(image) * n // LATENT_SIZE : -(-len(image) * (n + 1) // LATENT_SIZE)]
        for image in teacher.helpers
        for n in range(LATENT_SIZE)
    ]
    return torch.stack([states[:, members].mean(1) for members in bins], 1), student.pads


def gradients(network):
    named = network.named_parameters()
    return {name: torch.zeros_like(w) if w.grad is None else w.grad.clone() for name, w in named}


def assert_same_gradient(found, expected):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (found[name] - wanted).norm() <= 2e-4 * wanted.norm() + 1e-6, name


@pytest.fixture(scope="module")
def cases(tmp_path_factory, vlm):
    return cache(lambda family: Case(tmp_path_factory.mktemp("rows"), vlm(family)))


@pytest.fixture(params=FAMILIES)
def case(request, cases):
    return cases(request.param)


@pytest.fixture
def qwen(cases):
    return cases("own:qwen3_vl")


@pytest.mark.parametrize(
    ("stage", "through", "direct"), [("stage1", 0, 0), ("stage2", 4, 0), ("stage3", 2, 2)]
)
def test_the_batched_gradient_equals_the_two_pass_twins(case, stage, through, direct):
    found, metrics = case.batched(stage)
    expected, (ce, gap) = case.twin(stage, through, direct)
    assert_same_gradient(found, expected)
    assert metrics["ce"] == pytest.approx(ce, rel=1e-5)
    assert metrics["loss"] == pytest.approx(ce + through * gap, rel=1e-5)
    assert {case.model.part_of(name) for name, gradient in found.items() if gradient.any()} == {
        "vision_tower", "projector", "language_model"
    }  # fmt: skip


@pytest.mark.parametrize("align_at", ["latent_end", "latents"])
def test_the_other_aligned_positions_equal_the_twins(qwen, align_at):
    found, _ = qwen.batched("stage2", f"monet.align_at={align_at}", pack_tokens=1)
    assert_same_gradient(found, qwen.twin("stage2", 4, 0, align_at)[0])


def test_without_a_latent_weight_stage_2_takes_stage_3s_rule(qwen):
    found, _ = qwen.batched("stage2", "monet.latent_weight=0")
    assert_same_gradient(found, qwen.twin("stage2", 2, 2)[0])


def test_stage_2s_alignment_reaches_the_weights_only_through_the_latents(qwen):
    with_it, without = (qwen.batched("stage2", f"monet.alignment_weight={w}")[0] for w in (2, 0))
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    assert (with_it[name] - without[name]).norm() > 0.01 * without[name].norm()
    # With that path cut, nothing of alignment is left. A direct path would reach the tag's row.
    tag = qwen.recipe.processing.tokenizer.convert_tokens_to_ids("<observation>")
    table, recipe = "model.language_model.embed_tokens.weight", qwen.recipe
    objective = recipe.step("stage2").job().objective
    batch = objective.collate([Piece(qwen.examples[0], 0, 0)], 1).batch

    def with_the_latents_path_cut(aligning):
        qwen.model.zero_grad()
        inputs = qwen.model.embed(batch.pack)
        latents = Rollout(qwen.model, inputs, batch.structure).latents
        _whole_pass(qwen.model, inputs, batch, aligning, latents, None)[0].backward()
        return gradients(qwen.model.network)

    only_ce = with_the_latents_path_cut(None)
    torch.testing.assert_close(with_the_latents_path_cut(objective.aligning), only_ce)
    direct = with_the_latents_path_cut(replace(objective.aligning, direct=2))
    assert not torch.allclose(direct[table][tag], only_ce[table][tag], rtol=0.01)


@pytest.mark.parametrize("visible", [False, True])
@torch.no_grad()
def test_with_the_latents_held_a_helpers_pixels_do_not_change_later_text(case, tmp_path, visible):
    """The pads see the image at every layer, so it is their states that are held."""
    model, held, logits = case.model, {}, []
    for seed in (1, 9):
        settings = monet_settings(tmp_path / str(seed), case.settings["model"]["path"])
        picture(200, 128, seed).save(tmp_path / str(seed) / "1.png")
        recipe = prepared(settings, f"monet.helper_images_visible={visible}")
        pack, structure = recipe.views["stage2"].pack([recipe.prepared["train"].examples[0]])
        pads, inputs = structure.where(Role.LATENT), model.embed(pack)
        latents = held.setdefault("input", Rollout(model, inputs, structure).latents)
        inputs.embeds[pads] = latents

        def hold(layer, _args, output, pads=pads):
            return output.index_copy(1, pads, held.setdefault(layer, output[:, pads]))

        hooks = [layer.register_forward_hook(hold) for layer in model.language_model.layers]
        states = model.decode(inputs, structure.attention(model)).last
        for hook in hooks:
            hook.remove()
        logits.append(model.head(states[structure.roles >= Role.HELPER_DELIMITER]))
    assert torch.equal(*logits) != visible


OPTIONS = [
    ("stage2", "monet.hide_latents=true", "monet.hide_question_images=true"),
    ("stage2", "monet.latents_see=own_image", "monet.observations_see=no_question_images"),
    ("stage2", "monet.helper_images_visible=true"),
    ("stage3", "monet.hide_latents=true"),
    ("stage3", "monet.stage3.hide_question_images=strict"),
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@torch.no_grad()
def test_the_rollout_and_its_replay_equal_one_whole_pass_under_each_rule(qwen, options):
    model, recipe = qwen.model, prepared(qwen.settings, *options[1:])
    pack, structure = recipe.views[options[0]].pack(qwen.examples)
    masked = (structure.roles == Role.QUESTION_IMAGE) & (torch.arange(len(pack.input_ids)) % 2 > 0)
    structure = replace(structure, masked=masked if options[0] == "stage3" else None)
    inputs, pads = model.embed(pack), structure.where(Role.LATENT)
    rollout = Rollout(model, inputs, structure, passes=8)
    inputs.embeds[pads] = rollout.latents
    whole = model.decode(inputs, structure.attention(model)).last
    torch.testing.assert_close(rollout.latents, whole[pads - 1], atol=1e-4, rtol=1e-4)
    replayed = rollout.replay(rollout.latents, (), pads).last
    torch.testing.assert_close(replayed, whole[rollout.tail], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stage", ["stage2", "stage3"])
def test_stored_and_online_teachers_give_the_same_loss_and_gradient(qwen, stage):
    stored, online = (qwen.batched(stage, f"monet.teacher={how}") for how in ("stored", "online"))
    assert online[1] == pytest.approx(stored[1], abs=1e-5) and stored[1]["alignment"] > 0.01
    assert_same_gradient(online[0], stored[0])


def test_each_image_is_encoded_once_a_step(qwen):
    fill(qwen.recipe, "teacher_reps")
    grids = []
    with qwen.model.network.model.visual.register_forward_pre_hook(
        lambda _module, _args, options: grids.extend(options["grid_thw"]), with_kwargs=True
    ):
        qwen.batched("stage2", pack_tokens=200)
    assert len(grids) == sum(len(example["images"]) for example in qwen.examples) == 8


def test_the_benchmarks_two_sides_take_the_same_gradient():
    case, found = benchmark(CPU), []
    for work in (case.plain, case.tuned()):
        case.network.zero_grad()
        work.run()
        found.append(gradients(case.network))
    assert_same_gradient(*found)
