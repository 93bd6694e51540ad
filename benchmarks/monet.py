"""Monet's stage 2 at Qwen2.5-VL-3B's shape, with the language model trained.

Plain is the published style on the stock model: one row at a time, a rollout with gradient on
transformers' cache, then a second pass with all the logits. It is spared the published code's
activation checkpointing and its second run of the tower. Pixels and teacher states are ready.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy
from transformers import AutoModelForImageTextToText, DynamicCache

from benchmarks.harness import GradientsOnly, Work, random_network
from benchmarks.sft import IMAGE_ID, qwen_config
from vlmcore.data.packing import pack_for_ranks
from vlmcore.kernels.latent_visibility import Role, Sight
from vlmcore.kernels.visibility import visible
from vlmcore.models.processing import VisionPack
from vlmcore.models.qwen import QwenVl, rotary_positions
from vlmcore.recipes.monet.gradient import Aligning, Batch, pack_sums
from vlmcore.recipes.monet.structure import Structure
from vlmcore.recipes.monet.teachers import ALIGNED

LATENT_SIZE, EMPHASIS, ALIGNMENT = 8, 4.0, 4.0
_OBSERVED = ALIGNED["observations"]


@dataclass(frozen=True)
class Row:
    grids: list[tuple[int, int]]  # in tokens
    patches: Tensor
    teacher: Tensor
    ids: Tensor
    roles: Tensor
    groups: Tensor


def monet(device: torch.device) -> Iterator[Work]:
    on_gpu = device.type == "cuda"
    network = random_network(AutoModelForImageTextToText, qwen_config(on_gpu), device)
    network.model.visual.requires_grad_(False)
    rows = _rows(8 if on_gpu else 4, network)
    singles = [_batch([row]) for row in rows]

    def plain() -> None:
        network.zero_grad()
        for batch in singles:
            (_plain_loss(network, batch, device) / len(rows)).backward()

    yield Work(len(rows), plain)

    lengths = [len(row.ids) for row in rows]
    engine = GradientsOnly(QwenVl(network), device, max(lengths), dropout=True)
    [groups] = pack_for_ranks(lengths, int(engine.compute.pack_tokens), ranks=1)
    batches = [_batch([rows[index] for index in group]) for group in groups]
    aligning = Aligning(_OBSERVED, range(len(rows[0].teacher)), "hidden", ALIGNMENT, direct=0)

    def tuned() -> None:
        engine.begin_step(len(batches))
        for batch in batches:
            engine.backward(pack_sums(engine, batch, aligning).loss / len(rows))

    yield Work(len(rows), tuned)


def _plain_loss(network: Any, batch: Batch, device: torch.device) -> Tensor:
    pack, structure, decoder = batch.pack, batch.structure, network.get_decoder()
    assert pack.pixels and batch.teacher is not None
    ids, positions = pack.input_ids.to(device), pack.positions[:, None].to(device)
    pixels = {name: tensor.to(device) for name, tensor in pack.pixels.items()}
    features = network.model.get_image_features(**pixels, return_dict=True).pooler_output
    embeds = network.get_input_embeddings()(ids)
    embeds = embeds.index_copy(0, pack.image_places.to(device), torch.cat(list(features)))[None]
    indexes, pads = torch.arange(len(ids), device=device), structure.where(Role.LATENT)
    mask = visible(structure.rule(device), indexes[:, None], indexes[None])[None, None]

    cache, done = DynamicCache(config=decoder.config), 0
    sources: list[Tensor] = []
    for pad in pads.tolist():
        piece = embeds[:, done:pad]
        if sources:
            piece = torch.cat([sources[-1].detach()[None, None], piece[:, 1:]], 1)
        output = decoder(
            inputs_embeds=piece,
            position_ids=positions[..., done:pad],
            attention_mask=mask[..., done:pad, :pad].contiguous(),
            cache=cache,
            use_cache=True,
        )
        sources.append(output.last_hidden_state[0, -1])
        done = pad

    latents = torch.stack(sources).detach().requires_grad_()
    output = decoder(
        inputs_embeds=embeds.index_copy(1, pads.to(device), latents[None]),
        position_ids=positions,
        attention_mask=mask,
        output_hidden_states=True,
        use_cache=False,
    )
    logits = network.lm_head(output.last_hidden_state[0]).float()
    weights = torch.zeros(len(ids)).index_copy(0, batch.targets, batch.weights)[1:].to(device)
    entropy = cross_entropy(logits[:-1], ids[1:], reduction="none") @ weights / weights.sum()
    at = structure.where(*_OBSERVED).to(device)
    student = torch.cat([states[:, at] for states in output.hidden_states]).float()
    gap = 1 - cosine_similarity(student, batch.teacher.to(device).float(), -1).mean()
    [slope] = torch.autograd.grad(entropy + ALIGNMENT * gap, latents, retain_graph=True)
    return entropy + (torch.stack(sources).float() * slope).sum()


def _rows(count: int, network: Any) -> list[Row]:
    """Question images of 300 to 900 tokens and helpers of 100 to 300. One row in four has two."""
    generator, rows = np.random.default_rng(0), []
    text = network.config.get_text_config()
    for number, tokens in enumerate(generator.permutation(np.linspace(300, 900, count))):
        sizes = [tokens, *generator.integers(100, 301, 1 + (number % 4 == 0))]
        grids = [(round(size**0.5), round(size**0.5)) for size in sizes]
        runs = [(Role.QUESTION, 15), (Role.QUESTION_IMAGE, grids[0][0] ** 2), (Role.QUESTION, 35)]
        for side, _ in grids[1:]:
            runs += [(Role.ANSWER, int(generator.integers(20, 61))), (Role.HELPER_DELIMITER, 1)]
            runs += [(Role.HELPER_IMAGE, side**2), (Role.HELPER_DELIMITER, 1)]
            runs += [(Role.LATENT_START, 1), (Role.LATENT, LATENT_SIZE), (Role.LATENT_END, 1)]
            runs += [(Role.OBSERVATION_START, 1), (Role.OBSERVATION, 30), (Role.OBSERVATION_END, 1)]
        runs.append((Role.ANSWER, int(generator.integers(20, 121))))
        roles = np.repeat(*np.array(runs).T)
        is_image = np.isin(roles, (Role.QUESTION_IMAGE, Role.HELPER_IMAGE))
        ids = np.where(is_image, IMAGE_ID, generator.integers(3, 1000, len(roles)))
        groups = (np.cumsum(roles == Role.HELPER_DELIMITER) + 1) // 2
        patches = torch.randn(4 * int(is_image.sum()), 3 * 2 * 14 * 14)
        shape = text.num_hidden_layers + 1, int(np.isin(roles, _OBSERVED).sum()), text.hidden_size
        teacher = torch.randn(shape, dtype=network.dtype)
        rows.append(Row(grids, patches, teacher, *map(torch.from_numpy, (ids, roles, groups))))
    return rows


def _batch(rows: list[Row]) -> Batch:
    ids, lengths = torch.cat([row.ids for row in rows]), [len(row.ids) for row in rows]
    grids = [grid for row in rows for grid in row.grids]
    positions = rotary_positions([(row.ids == IMAGE_ID).numpy() for row in rows], grids)
    pixels = {
        "pixel_values": torch.cat([row.patches for row in rows]),
        "image_grid_thw": torch.tensor([[1, 2 * height, 2 * width] for height, width in grids]),
    }
    places = (ids == IMAGE_ID).nonzero()[:, 0]
    pack = VisionPack(ids, torch.from_numpy(positions), lengths, places, pixels)
    roles, groups = torch.cat([row.roles for row in rows]), torch.cat([row.groups for row in rows])
    structure = Structure(lengths, roles, groups, Sight(helper_images_visible=False))
    batch = Batch.of(pack, structure, EMPHASIS, only_observations=False)
    return replace(batch, teacher=torch.cat([row.teacher for row in rows], 1))
