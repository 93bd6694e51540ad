"""A row in Monet's format as tokens, each with its role."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.boxes import needs_converting
from vlmcore.data.conversation import Conversation
from vlmcore.data.examples import Example
from vlmcore.data.images import IMAGES_TYPE, identities
from vlmcore.data.latent_tags import without_tags
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Image, Row
from vlmcore.errors import InputError, RowError
from vlmcore.evaluation.judging import JUDGED_COLUMNS
from vlmcore.hashing import digest
from vlmcore.kernels.latent_visibility import Role
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.recipes.monet.marks import TOKENS, marked_up
from vlmcore.recipes.monet.views import STEPS, View
from vlmcore.steps.encoding import VisionEncoder, require_something_to_imitate


@dataclass(frozen=True)
class MonetEncoder(VisionEncoder):
    """It also counts each row's tokens as each step will read it."""

    needs_answer: ClassVar[bool] = True
    schema: ClassVar[pa.Schema] = pa.schema(
        [
            ("input_ids", pa.list_(pa.int32())),
            ("roles", pa.list_(pa.int8())),
            ("images", IMAGES_TYPE),
            ("prompt_length", pa.int32()),  # of all that precedes the last answer
            ("helpers", pa.int32()),
            ("observed", pa.int32()),  # tokens of observations, with their opening tags
            *JUDGED_COLUMNS,
            *((f"tokens_{step}", pa.int32()) for step in STEPS),
        ]
    )

    processing: StagedProcessing
    views: dict[str, View]
    allow_no_observation: bool

    @property
    def description(self) -> dict[str, Any]:
        sizes = {step: view.sizes for step, view in self.views.items()}
        return self.described(
            "monet", version=1, allow_no_observation=self.allow_no_observation, **sizes
        )

    def reading(self, data: Data) -> Self:
        if own := sorted(set(data.keep_tokens) & set(TOKENS)):
            raise InputError(f"data.keep_tokens: {own[0]} is part of Monet's own format")
        return super().reading(data)

    def encode(self, row: Row, place: Place) -> list[Example]:
        require_something_to_imitate(row, may_have_blanks=True)
        if needs_converting(row, self.boxes):
            raise RowError("it has boxes to convert, and each stage sizes its images differently")
        end = max(index for index, turn in enumerate(row.turns) if turn.is_learned) + 1
        row = replace(row, turns=row.turns[:end])
        turns = marked_up(row.turns, self.processing.image_markup)
        row.notes.update(self.processing.format.chat.remarks(turns))
        tokens = self.processing.format.encode(
            turns, [[self.processing.image_id]] * len(row.images)
        )
        tokens = tokens[: np.flatnonzero(tokens.target)[-1] + 1]
        roles = self._roles(tokens, row)
        if not self.allow_no_observation and Role.OBSERVATION not in roles:
            raise RowError(
                "it has no <observation> after a helper image. To keep such rows, set "
                "monet.allow_no_observation: true."
            )
        images = self.reader.read_all(row, place)
        whole = {"input_ids": tokens.ids, "roles": roles, "images": images, "prompt_length": 0}
        lengths = {step: len(view.layout(whole).ids) for step, view in self.views.items()}
        kept = self._cut(roles, max(lengths.values()))
        lengths = {step: length - (len(roles) - kept) for step, length in lengths.items()}
        last = tokens.turn[:kept][tokens.target[:kept]][-1]
        ids, roles = tokens.ids[:kept].tolist(), roles[:kept]
        key = digest([ids, roles.tolist(), identities(images)])
        example = {
            "key": key,
            "identity": key,
            "tokens": max(lengths.values()),
            "cut": kept < len(tokens),
            "input_ids": ids,
            "roles": roles.tolist(),
            "images": images,
            "prompt_length": np.flatnonzero(tokens.turn == last)[0],
            "helpers": (roles == Role.HELPER_IMAGE).sum(),
            "observed": np.isin(roles, (Role.OBSERVATION_START, Role.OBSERVATION)).sum(),
            "question": row.turns[last - 1].text,
            "references": row.references if last == end - 1 else (),
            "answer": without_tags(row.turns[last].text),
            **self.judging.columns(row),
            **{f"tokens_{step}": length for step, length in lengths.items()},
        }
        return [example]

    def _roles(self, tokens: Conversation, row: Row) -> np.ndarray:
        roles = np.where(tokens.target, Role.ANSWER, Role.QUESTION)
        for text, role in TOKENS.items():
            roles[tokens.ids == self.processing.tokenizer.convert_tokens_to_ids(text)] = role
        roles[_is_in_observation(roles) & (roles == Role.ANSWER)] = Role.OBSERVATION
        owners = [turn.role for turn in row.turns for p in turn.parts if isinstance(p, Image)]
        of_helper = np.isin(tokens.image, [i for i, by in enumerate(owners) if by == "assistant"])
        is_image = tokens.ids == self.processing.image_id
        roles[is_image] = Role.QUESTION_IMAGE
        roles[of_helper] = np.where(is_image, Role.HELPER_IMAGE, Role.HELPER_DELIMITER)[of_helper]
        return roles

    def _cut(self, roles: np.ndarray, longest: int) -> int:
        """How many tokens to keep. Only text goes, and every view has the same text."""
        if longest <= self.max_length:
            return len(roles)
        room = max(0, len(roles) - (longest - self.max_length))
        may_end = np.flatnonzero(((roles >= Role.ANSWER) & ~_is_in_observation(roles))[:room])
        kept = may_end[-1] + 1 if len(may_end) else 0
        lost = {
            "an image or a latent block": np.isin(
                roles[kept:], (Role.QUESTION_IMAGE, Role.LATENT_END)
            ).any(),
            "all of its answer": not kept,
            "every observation": not self.allow_no_observation
            and Role.OBSERVATION not in roles[:kept],
        }
        for what in (what for what, is_lost in lost.items() if is_lost):
            raise RowError(
                f"it has {longest} tokens, and cutting it to {self.max_length} (data.max_length, "
                f"or the model's limit) would lose {what}. Raise that, or lower monet.image_tokens."
            )
        return kept


def _is_in_observation(roles: np.ndarray) -> np.ndarray:
    """From each opening tag up to its closing tag, exclusive."""
    return np.cumsum(roles == Role.OBSERVATION_START) > np.cumsum(roles == Role.OBSERVATION_END)
