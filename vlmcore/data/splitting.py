"""Holding out a share of the training rows, and finding the images that rows have."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmcore.data.examples import Example, Examples
from vlmcore.data.rows import Row, media_of
from vlmcore.hashing import seed_from


def lot_of(row: Row, example: Example) -> float:
    """A number in [0, 1) that all rows of one image have, or without an image, of one prompt."""
    asks = [turn for turn in row.turns if turn.role == "user"]
    if media_of(asks) and example.get("images"):
        subject = example["images"][0]["digest"]
    else:
        subject = " ".join(asks[0].text.casefold().split())
    return seed_from("eval_share", subject) % 2**53 / 2**53


def side_of(rows: Examples, split: str, eval_share: float) -> Examples:
    return rows.select((rows.column("lot") < eval_share) == (split == "eval"))


def image_digests(rows: Examples) -> tuple[pa.Array, np.ndarray]:
    """Each image's, and the index of its row. The images' own bytes are not copied."""
    images, places, owners = flattened(rows.table["images"], rows.positions)
    return pc.struct_field(images, "digest").combine_chunks().take(places), owners


def flattened(lists: pa.ChunkedArray, rows: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """All values, uncopied, with the places of those of `rows` and the index of each one's row."""
    counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(int)
    starts, own = (np.cumsum(counts) - counts)[rows], counts[rows]
    within = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
    owners = np.repeat(np.arange(len(rows)), own)
    return pc.list_flatten(lists), np.repeat(starts, own) + within, owners
