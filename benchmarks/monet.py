"""Monet's stage 2 at the shapes of Qwen3-VL-2B and 8B, with the language model trained.

Plain is the published style on the stock model: one row at a time, a rollout with gradient on
transformers' cache, then a second pass with all the logits and activation checkpointing. It is
spared the published code's second run of the tower. Tuned has the image features that stage 1
has stored. Pixels and teacher states are ready.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy
from transformers import AutoModelForImageTextToText, DynamicCache

from benchmarks import shapes
from benchmarks.features import with_stored_features
from benchmarks.harness import Case, GradientsOnly, Side, checkpointed, random_network, twin
from benchmarks.shapes import IMAGE_ID
from vlmcore.data.packing import pack_for_ranks
from vlmcore.kernels.latent_visibility import Role, Visibility
from vlmcore.kernels.visibility import visible
from vlmcore.models.families.qwen import QwenVl, rotary_positions
from vlmcore.models.processing.packs import PackedRows
from vlmcore.recipes.monet.config import Monet
from vlmcore.recipes.monet.gradient import Aligning, MonetBatch, pack_sums
from vlmcore.recipes.monet.structure import Structure
from vlmcore.recipes.monet.teachers import ALIGNED

LATENT_SIZE, EMPHASIS, ALIGNMENT = 8, 4.0, 4.0
_OBSERVED = ALIGNED["observations"]


@dataclass(frozen=True)
class LatentRow:
    grids: list[tuple[int, int]]  # in tokens
    patches: Tensor
    teacher: Tensor
    ids: Tensor
    roles: Tensor
    groups: Tensor


def monet(device: torch.device) -> Case:
    return _case(shapes.QWEN3_VL_2B, device)


def monet_8b(device: torch.device) -> Case:
    return _case(shapes.QWEN3_VL_8B, device)


def _case(shape: shapes.Shape, device: torch.device) -> Case:
    config = shapes.qwen3_vl(shape.on(device, layers=4))
    network = random_network(AutoModelForImageTextToText, config, device)
    network.model.visual.requires_grad_(False)
    rows, stock = _rows(8 if device.type == "cuda" else 2, network), checkpointed(network)
    singles, lengths = [_batch([row]) for row in rows], [len(row.ids) for row in rows]
    aligning = Aligning(_OBSERVED, range(len(rows[0].teacher)), "hidden", ALIGNMENT, direct=0)

    def plain(all_logits: bool) -> None:
        for batch in singles:
            (_plain_loss(network, stock, batch, all_logits) / len(rows)).backward()

    def tuned(stored_features: bool = True, **compute: Any) -> Side:
        model = QwenVl(twin(network))
        engine = GradientsOnly(model, device, max(lengths), True, **compute)
        [groups] = pack_for_ranks(lengths, int(engine.compute.pack_tokens), ranks=1)
        batches = [_batch([rows[index] for index in group]) for group in groups]
        if stored_features:
            batches = [replace(b, pack=with_stored_features(model, b.pack)) for b in batches]

        def run() -> None:
            engine.begin_step(len(batches))
            for batch in batches:
                engine.backward(pack_sums(engine, batch, aligning).loss / len(rows))

        return Side(len(rows), run)

    gains = {
        "head": lambda: Side(len(rows), partial(plain, all_logits=False)),
        "one backward pass": lambda: tuned(stored_features=False, activation_checkpointing=True),
        "stored features": lambda: tuned(activation_checkpointing=True),
        "checkpointing": tuned,
    }
    side = Side(len(rows), partial(plain, all_logits=True))
    return Case(network, side, max(lengths), tuned, gains)


def _plain_loss(network: Any, stock: Any, batch: MonetBatch, all_logits: bool) -> Tensor:
    """`network` rolls out, since a cache allows no checkpointing. `stock` has the same weights."""
    pack, structure, device = batch.pack, batch.structure, network.device
    assert pack.pixels and batch.teacher is not None
    ids, positions = pack.input_ids.to(device), pack.positions[:, None].to(device)
    pixels = {name: tensor.to(device) for name, tensor in pack.pixels.items()}
    images = network.model.get_image_features(**pixels, return_dict=True)
    embeds = network.get_input_embeddings()(ids)
    embeds = embeds.index_copy(0, pack.image_places.to(device), torch.cat(images.pooler_output))[
        None
    ]
    deepstack = [torch.cat(layer) for layer in images.deepstack_features]
    indexes, pads = torch.arange(len(ids), device=device), structure.where(Role.LATENT)
    mask = visible(structure.rule(device), indexes[:, None], indexes[None])[None, None]

    def with_images(end: int) -> dict[str, Any]:
        """They all precede the first latent."""
        return {
            "visual_pos_masks": (ids == IMAGE_ID)[None, :end],
            "deepstack_visual_embeds": deepstack,
        }

    decoder = network.get_decoder()
    cache, done = DynamicCache(config=decoder.config), 0
    sources: list[Tensor] = []
    for pad in pads.tolist():
        output = decoder(
            inputs_embeds=sources[-1].detach()[None, None] if sources else embeds[:, :pad],
            position_ids=positions[..., done:pad],
            attention_mask=mask[..., done:pad, :pad].contiguous(),
            cache=cache,
            use_cache=True,
            **({} if sources else with_images(pad)),
        )
        sources.append(output.last_hidden_state[0, -1])
        done = pad

    latents = torch.stack(sources).detach().requires_grad_()
    output = stock.get_decoder()(
        inputs_embeds=embeds.index_copy(1, pads.to(device), latents[None]),
        position_ids=positions,
        attention_mask=mask,
        output_hidden_states=True,
        use_cache=False,
        **with_images(len(ids)),
    )
    last, targets, weights = output.last_hidden_state[0], batch.targets, batch.weights.to(device)
    logits = stock.lm_head(last)[targets - 1] if all_logits else stock.lm_head(last[targets - 1])
    entropy = (
        cross_entropy(logits.float(), ids[targets], reduction="none") @ weights / weights.sum()
    )
    at = structure.where(*_OBSERVED).to(device)
    student = torch.cat([states[:, at] for states in output.hidden_states]).float()
    gap = 1 - cosine_similarity(student, batch.teacher.to(device).float(), -1).mean()
    [slope] = torch.autograd.grad(entropy + ALIGNMENT * gap, latents, retain_graph=True)
    return entropy + (torch.stack(sources).float() * slope).sum()


def _rows(count: int, network: Any) -> list[LatentRow]:
    """Rows of 1,400 tokens on average: a question image, a helper image, and one latent block."""
    generator, rows = np.random.default_rng(0), []
    text = network.config.get_text_config()
    for height in generator.permutation(np.linspace(24, 32, count).round().astype(int)).tolist():
        grids = [(height, 32), (16, 18)]
        runs = [(Role.QUESTION, 15), (Role.QUESTION_IMAGE, height * 32), (Role.QUESTION, 35)]
        runs += [(Role.ANSWER, 42), (Role.HELPER_DELIMITER, 1)]
        runs += [(Role.HELPER_IMAGE, 16 * 18), (Role.HELPER_DELIMITER, 1)]
        runs += [(Role.LATENT_START, 1), (Role.LATENT, LATENT_SIZE), (Role.LATENT_END, 1)]
        runs += [(Role.OBSERVATION_START, 1), (Role.OBSERVATION, 30), (Role.OBSERVATION_END, 1)]
        runs.append((Role.ANSWER, 80))
        roles = np.repeat(*np.array(runs).T)
        is_image = np.isin(roles, (Role.QUESTION_IMAGE, Role.HELPER_IMAGE))
        ids = np.where(is_image, IMAGE_ID, generator.integers(3, shapes.WORDS, len(roles)))
        groups = (np.cumsum(roles == Role.HELPER_DELIMITER) + 1) // 2
        patches = torch.randn(4 * int(is_image.sum()), 3 * 2 * 16 * 16)
        shape = text.num_hidden_layers + 1, int(np.isin(roles, _OBSERVED).sum()), text.hidden_size
        teacher = torch.randn(shape, dtype=network.dtype)
        rows.append(
            LatentRow(grids, patches, teacher, *map(torch.from_numpy, (ids, roles, groups)))
        )
    return rows


def _batch(rows: list[LatentRow]) -> MonetBatch:
    ids, lengths = torch.cat([row.ids for row in rows]), [len(row.ids) for row in rows]
    grids = [grid for row in rows for grid in row.grids]
    positions = rotary_positions([(row.ids == IMAGE_ID).numpy() for row in rows], grids)
    pixels = {
        "pixel_values": torch.cat([row.patches for row in rows]),
        "image_grid_thw": torch.tensor([[1, 2 * height, 2 * width] for height, width in grids]),
    }
    places = (ids == IMAGE_ID).nonzero()[:, 0]
    pack = PackedRows(ids, torch.from_numpy(positions), lengths, places, pixels)
    roles, groups = torch.cat([row.roles for row in rows]), torch.cat([row.groups for row in rows])
    structure = Structure(lengths, roles, groups, Visibility(helper_images_visible=False))
    batch = MonetBatch.of(pack, structure, EMPHASIS, Monet())
    return replace(batch, teacher=torch.cat([row.teacher for row in rows], 1))
