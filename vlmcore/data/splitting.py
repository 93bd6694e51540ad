"""Holding out a share of the training rows, and finding the images that rows have."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmcore.data.examples import Example, Examples
from vlmcore.data.rows import Row, media_of
from vlmcore.hashing import seed_from

_FEW_TO_CHOOSE, _MOST_TO_CHOOSE = 20, 1000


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


def validation_of(rows: Examples) -> np.ndarray:
    """Which training rows choose between models, and do not train: those of the highest lots.

    A tenth of the rows, but up to a quarter of few. Rows of one image or prompt stay together,
    unless there are no others.
    """
    if (lots := rows.column("lot")).min() == lots.max():
        lots = np.array([seed_from("eval_share", key) / 2**64 for key in rows.column("key")])
    count = max(1, len(lots) // 10, min(_FEW_TO_CHOOSE, len(lots) // 4))
    return (lots >= np.sort(lots)[-min(count, _MOST_TO_CHOOSE)]) & (lots > lots.min())


def image_digests(rows: Examples) -> tuple[pa.Array, np.ndarray]:
    """Each image's, and the index of its row. The images' own bytes are not copied."""
    images, places, owners = flattened(rows.table["images"], rows.positions)
    return pc.struct_field(images, "digest").combine_chunks().take(places), owners


def image_groups(rows: Examples) -> np.ndarray:
    """For each row, the first that begins with the same image. One without any is its own."""
    groups = np.arange(len(rows))
    if len(rows) and "images" in rows.table.column_names:
        digests, owners = image_digests(rows)
        owners, firsts = np.unique(owners, return_index=True)
        codes = digests.take(firsts).dictionary_encode().indices.to_numpy()
        groups[owners] = owners[np.unique(codes, return_index=True)[1]][codes]
    return groups


def flattened(lists: pa.ChunkedArray, rows: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """All values, uncopied, with the places of those of `rows` and the index of each one's row."""
    counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(int)
    starts, own = (np.cumsum(counts) - counts)[rows], counts[rows]
    within = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
    owners = np.repeat(np.arange(len(rows)), own)
    return pc.list_flatten(lists), np.repeat(starts, own) + within, owners
