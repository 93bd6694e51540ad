"""One prepared row, as each of the five steps reads it.

A row is stored once, with one token for each image and one latent in each block. A view drops
what its step lacks and expands the rest, so all five share every token of text.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch

from vlmcore.config.keys import flatten
from vlmcore.data.examples import Example
from vlmcore.data.images import StoredImage
from vlmcore.kernels.latent_visibility import Role, Visibility
from vlmcore.models.processing.packs import PackedRows
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.recipes.monet.budgets import Budget
from vlmcore.recipes.monet.config import Monet
from vlmcore.recipes.monet.structure import Structure

STEPS = ("stage1", "teacher_reps", "stage2", "teacher_latents", "stage3")
_HELPER = (Role.HELPER_IMAGE, Role.HELPER_DELIMITER)
_BLOCK = (Role.LATENT_START, Role.LATENT, Role.LATENT_END)


@dataclass(frozen=True)
class TokenLayout:
    """A row's tokens in one view, each with its role."""

    ids: np.ndarray
    roles: np.ndarray
    groups: np.ndarray
    images: list[StoredImage]
    prompt_length: int  # of all that precedes the last answer


@dataclass(frozen=True)
class View:
    """Which helper images and latents one step gives a row, and what each token sees."""

    processing: StagedProcessing
    helper_images: bool
    latent_size: int  # 0 where there are no blocks
    budget: Budget | None
    visibility: Visibility

    @classmethod
    def of(cls, step: str, method: Monet, processing: StagedProcessing) -> Self:
        budget = None
        if not processing.fixed_image_tokens:
            row, image = getattr(method.image_tokens, step)
            clear = method.image_budget == "clear_question" and step != "stage3"
            budget = Budget(row, image, method.token_side or processing.token_side, clear)
        if step in ("stage1", "teacher_reps"):
            return cls(processing, True, 0, budget, Visibility())
        if step == "stage3":
            visibility = Visibility(
                hide_latents=method.hide_latents,
                hide_question_images=method.stage3.hide_question_images,
            )
        else:
            visibility = Visibility(**method.model_dump(include=set(asdict(Visibility()))))
        return cls(processing, step != "stage3", method.latent_size, budget, visibility)

    @property
    def sizes(self) -> dict[str, Any]:
        """The settings that affect a row's tokens."""
        return {"latent_size": self.latent_size, "budget": self.budget and asdict(self.budget)}

    @property
    def settings(self) -> dict[str, Any]:
        return flatten(self.sizes | asdict(self.visibility), "monet.")

    def layout(self, example: Example) -> TokenLayout:
        processing = self.processing
        ids, roles = np.array(example["input_ids"]), np.array(example["roles"])
        groups = np.where(
            roles >= Role.OBSERVATION_START,
            np.cumsum(roles == Role.OBSERVATION_START),
            np.cumsum(roles == Role.HELPER_IMAGE),
        )
        repeats = np.where(roles == Role.LATENT, self.latent_size, 1)
        repeats[np.isin(roles, _BLOCK)] *= self.latent_size > 0
        repeats[np.isin(roles, _HELPER)] *= self.helper_images
        places, images = np.flatnonzero(ids == processing.image_id), example["images"]
        if self.budget:  # it counts the helper images even where they are then dropped
            images = self.budget.apply(images, (roles[places] == Role.HELPER_IMAGE).tolist())
        images = [image for image, place in zip(images, places, strict=True) if repeats[place]]
        expanded = [processing.image_ids(image["width"], image["height"]) for image in images]
        repeats[places[repeats[places] > 0]] = list(map(len, expanded))
        ids, roles, groups = (np.repeat(x, repeats) for x in (ids, roles, groups))
        if expanded:
            ids[ids == processing.image_id] = np.concatenate(expanded)
        delimits = ids != processing.image_id  # Idefics3's delimiters come with the expansion
        roles[delimits & (roles == Role.QUESTION_IMAGE)] = Role.QUESTION
        roles[delimits & (roles == Role.HELPER_IMAGE)] = Role.HELPER_DELIMITER
        return TokenLayout(
            ids, roles, groups, images, int(repeats[: example["prompt_length"]].sum())
        )

    def pack(self, examples: Sequence[Example]) -> tuple[PackedRows, Structure]:
        """No examples give a filler: one row that is all question."""
        layouts = [self.layout(example) for example in examples]
        images = [image for layout in layouts for image in layout.images]
        pack = self.processing.pack([layout.ids.tolist() for layout in layouts], images)
        if not layouts:
            return pack, self.plain_structure(pack)
        roles = torch.from_numpy(np.concatenate([layout.roles for layout in layouts]))
        groups = torch.from_numpy(np.concatenate([layout.groups for layout in layouts]))
        return pack, Structure(pack.lengths, roles, groups, self.visibility)

    def plain_structure(self, pack: PackedRows) -> Structure:
        """For a pack that holds no answer."""
        roles = torch.full_like(pack.input_ids, Role.QUESTION)
        roles[pack.image_places] = Role.QUESTION_IMAGE
        return Structure(pack.lengths, roles, torch.zeros_like(roles), self.visibility)
