"""Hashes of what a row says, by which rows are compared whatever the model or recipe."""

import unicodedata
from typing import Any

import pyarrow as pa
import xxhash

from vlmcore.data.rows import Row, Turn, media_of

WORDING_TYPE = pa.struct(
    [
        ("prompts", pa.list_(pa.uint64())),  # of all that precedes each answer
        ("exchanges", pa.list_(pa.uint64())),  # of the same with that answer
        ("system", pa.uint64()),  # which those leave out
        ("images", pa.int32()),  # how many the last prompt has
    ]
)


def wording_of(row: Row) -> dict[str, Any]:
    """A row without a question, as of a file of predictions, has no prompts."""
    prompts, exchanges, images, so_far, system = [], [], 0, 0, 0
    turns = row.turns if row.turns[-1].role == "assistant" else (*row.turns, Turn("assistant", ()))
    for number, turn in enumerate(turns, 1):
        if turn.role == "system":
            system = _after(system, turn)
        elif turn.role != "assistant":
            so_far = _after(so_far, turn) if turn.text.strip() or media_of([turn]) else so_far
        elif so_far:
            prompts.append(so_far)
            if row.rejected and number == len(turns):
                exchanges.append(_after(so_far, row.rejected))
            exchanges.append(so_far := _after(so_far, turn))
            images = len(media_of(turns[: number - 1]))
    return {"prompts": prompts, "exchanges": exchanges, "system": system, "images": images}


def _after(so_far: int, turn: Turn) -> int:
    """Case, spacing and the marks that end a sentence do not count."""
    text = " ".join(unicodedata.normalize("NFKC", turn.text).casefold().split()).rstrip(".?!。 ")
    calls = [(call.name, call.arguments) for call in turn.calls]
    said = f"{turn.role} {len(media_of([turn]))} {calls} {text}"
    return xxhash.xxh3_64_intdigest(said.encode(errors="replace"), so_far)
