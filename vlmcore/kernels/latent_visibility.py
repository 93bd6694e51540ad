"""Which tokens of a Monet row see which, and stage 3's draws of hidden image tokens."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from vlmcore.kernels.masks import derive, mix64, splitmix_keys
from vlmcore.kernels.visibility import Rule


class Role(IntEnum):
    """What a token is. Prepared rows store these numbers."""

    QUESTION = 0  # all outside the answers but image tokens, the template's own text too
    QUESTION_IMAGE = 1
    HELPER_IMAGE = 2
    HELPER_DELIMITER = 3
    ANSWER = 4
    LATENT_START = 5
    LATENT = 6
    LATENT_END = 7
    OBSERVATION_START = 8
    OBSERVATION = 9
    OBSERVATION_END = 10


@dataclass(frozen=True)
class Visibility:
    """Each setting only takes away from causal attention, so together they intersect."""

    helper_images_visible: bool = True
    hide_latents: bool = False
    hide_question_images: bool | Literal["strict"] = False
    latents_see: str = "all"
    observations_see: str = "all"

    def rule(self, roles: Tensor, groups: Tensor, masked: Tensor | None = None) -> Rule | None:
        """None for plain causal attention. All three are [tokens].

        A helper image and its block share a group, as do the tokens of one observation.
        `masked` marks the image tokens that the answer's text may not see.
        """
        if self == Visibility() and masked is None:
            return None
        pad, helper = roles == Role.LATENT, roles == Role.HELPER_IMAGE
        picture, question = roles == Role.QUESTION_IMAGE, roles == Role.QUESTION
        block = pad | (roles == Role.LATENT_END)
        observation = roles >= Role.OBSERVATION_START
        answer_text = (roles >= Role.ANSWER) & ~pad
        is_strict = self.hide_question_images == "strict"
        reader = first_latents(roles) if is_strict else pad

        def allowed(q: Tensor, k: Tensor) -> Tensor:
            same = groups[q] == groups[k]
            hidden = torch.zeros_like(same)  # FlexAttention allows no change in place
            if not self.helper_images_visible:
                hidden = hidden | (helper[k] & ~(same & (helper[q] | pad[q])))
            if self.hide_latents:
                hidden = hidden | (pad[k] & ~(same & block[q]))
            if self.hide_question_images:
                hidden = hidden | (picture[k] & ~(picture[q] | reader[q]))
            if is_strict:  # what it read goes on only as the vector that it writes
                hidden = hidden | (reader[k] & (q != k))
            if self.latents_see == "own_image":
                hidden = hidden | (pad[q] & ~(same & (helper[k] | pad[k])))
            if self.observations_see == "no_question_images":
                hidden = hidden | (observation[q] & picture[k])
            if self.observations_see == "question_text_and_latents":
                hidden = hidden | (
                    observation[q] & ~(question[k] | pad[k] | (same & observation[k]))
                )
            if masked is not None:
                hidden = hidden | (answer_text[q] & masked[k])
            return ~hidden

        return allowed


def first_latents(roles: Tensor) -> Tensor:
    """Of each block, along the last axis."""
    return (roles == Role.LATENT) & (roles.roll(1, -1) == Role.LATENT_START)


def uniform_share(base: int, step: int, most: float) -> float:
    return most * mix64(derive(base, step, 0)) / 2**64


def curriculum_share(step: int, steps: int, start: float, end: float, shape: str) -> float:
    """`start` at step 1 and `end` at the last, along a `linear` or `cosine` curve."""
    progress = (step - 1) / max(1, steps - 1)
    if shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return start + (end - start) * progress


def masked_tokens(base: int, step: int, count: int, share: float) -> np.ndarray:
    """Which of `count` image tokens are hidden at this step: those with the lowest keys."""
    keys = splitmix_keys(derive(base, step, 1), count)
    return np.argsort(keys, kind="stable")[: round(share * count)]
