"""Monet's five tokens, and the tags that an answer's text may hold."""

from collections.abc import Sequence
from dataclasses import replace

from vlmcore.data.latent_tags import (
    LATENT,
    LATENT_END,
    LATENT_START,
    MARK,
    OBSERVATION_END,
    OBSERVATION_START,
    TAG,
)
from vlmcore.data.rows import Context, Image, Markup, Part, Turn
from vlmcore.errors import RowError
from vlmcore.kernels.latent_visibility import Role

TOKENS = {  # in the order in which they are added
    LATENT: Role.LATENT,
    LATENT_START: Role.LATENT_START,
    LATENT_END: Role.LATENT_END,
    OBSERVATION_START: Role.OBSERVATION_START,
    OBSERVATION_END: Role.OBSERVATION_END,
}


def marked_up(turns: Sequence[Turn], image_markup: str) -> list[Turn]:
    """The answers' tags as tokens. Each mark becomes its image and a block of one latent."""
    helper = Markup(image_markup + LATENT_START + LATENT + LATENT_END)
    found, after_a_helper = [], False
    for number, turn in enumerate(turns, 1):
        if Context in map(type, turn.parts) or (turn.is_learned and turn.role != "assistant"):
            raise RowError(f"turn {number} is marked in a way that Monet cannot learn")
        if turn.role == "assistant":
            parts = _answer(turn, f"turn {number}", helper, after_a_helper)
            if not turn.is_learned and Markup in map(type, parts):
                raise RowError(
                    f"turn {number} is not learned, and has a helper image or observation"
                )
            turn, after_a_helper = replace(turn, parts=parts), after_a_helper or helper in parts
        found.append(turn)
    return found


def _answer(turn: Turn, name: str, helper: Markup, after_a_helper: bool) -> tuple[Part, ...]:
    parts: list[Part] = []
    is_open = keeps_tags = False
    for index, piece in enumerate(TAG.split(turn.text)):
        if index % 2 == 0:
            # Text on both sides of a dropped tag is one part, as some templates space parts out.
            before = parts.pop() if parts and isinstance(parts[-1], str) else ""
            parts.append(f"{before}{piece}")
        elif piece in (OBSERVATION_START, OBSERVATION_END):
            if is_open == (piece == OBSERVATION_START):
                where = "inside another" if is_open else "that closes none"
                raise RowError(f"{name} has an {piece} {where}")
            is_open = not is_open
            keeps_tags = after_a_helper if is_open else keeps_tags
            if keeps_tags:
                parts.append(Markup(piece))
        elif piece in (LATENT_START, LATENT_END):
            raise RowError(f"{name} has a lone {piece}. A helper image's place is {MARK}")
        else:
            parts.append(helper)
            after_a_helper = True
    if is_open:
        raise RowError(f"{name} has an {OBSERVATION_START} that is never closed")
    images, marks = sum(isinstance(part, Image) for part in turn.parts), parts.count(helper)
    if images != marks:
        raise RowError(f"{name} has {images} helper images and {marks} {MARK} marks")
    return tuple(part for part in parts if part != "")
