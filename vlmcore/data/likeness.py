"""Whether two images are one picture, saved again or resized.

A grey thumbnail, the picture's look, finds those that may be. Forms that differ only in a figure
have nearly one look, so a larger thumbnail ranks those, and the pixels of the nearest decide.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress

import numpy as np
import PIL.Image
from PIL.Image import Resampling
from PIL.ImageFilter import GaussianBlur

from vlmcore.errors import RunError
from vlmcore.hardware import cpu_count

Pair = tuple[int, int]
Opener = Callable[[int], PIL.Image.Image]
SIDE, _CLOSER_SIDE = 32, 256  # of a look, and of the larger thumbnail
_NEAREST, _CHECKED = 64, 2  # how many each passes on
_BLOCK = 256, 8192  # looks that are compared at once
_LONGEST_COMPARED = 1536
# The most, of 255, that JPEG at quality 40 and resizing changed. One digit of 10-pixel type
# changes the detail by over 45.
_OF_MEAN, _OF_PATCH, _OF_DETAIL = 3, 16, 32


def look_of(picture: PIL.Image.Image, side: int = SIDE) -> bytes:
    return picture.convert("L").resize((side, side), Resampling.BILINEAR).tobytes()


def lookalikes(looks: np.ndarray, others: np.ndarray) -> Iterator[Pair]:
    """Indexes of each look and of the nearest `others` that may be the same picture.

    Both are [pictures, SIDE * SIDE]. Only looks of about one brightness are compared.
    """
    means, other_means = looks.mean(1), others.mean(1)
    order, other_order = means.argsort(), other_means.argsort()
    for own in np.split(order, range(_BLOCK[0], len(order), _BLOCK[0])) if len(order) else ():
        ends = means[own[0]] - _OF_MEAN, means[own[-1]] + _OF_MEAN
        start, stop = other_means[other_order].searchsorted(ends)
        nearest = _nearest(looks[own], others, other_order[start:stop], _NEAREST)
        gaps = looks[own, None].astype(np.float32) - others[nearest]
        patches = gaps.reshape(*nearest.shape, 8, SIDE // 8, 8, SIDE // 8).mean((3, 5))
        for row, column in np.argwhere(np.abs(patches).max((2, 3), initial=0) <= _OF_PATCH):
            yield int(own[row]), int(nearest[row, column])


def same_pictures(pairs: Iterable[Pair], open_own: Opener, open_other: Opener) -> list[Pair]:
    """Those of the `lookalikes` that are. Where a file is gone, its look must do."""
    rivals: dict[int, list[int]] = defaultdict(list)
    for own, other in pairs:
        rivals[own].append(other)

    def are_one(pair: Pair) -> bool:
        with suppress(RunError):
            return _are_one(open_own(pair[0]), open_other(pair[1]))
        return True

    with ThreadPoolExecutor(min(8, cpu_count())) as pool:
        crowded = {own: others for own, others in rivals.items() if len(others) > _CHECKED}
        rivals |= _closest(crowded, open_own, open_other, pool)
        checked = [(own, other) for own, others in rivals.items() for other in others]
        return list(compress(checked, pool.map(are_one, checked)))


def _closest(
    rivals: dict[int, list[int]], open_own: Opener, open_other: Opener, pool: ThreadPoolExecutor
) -> dict[int, list[int]]:
    """The nearest of each picture's rivals, each of which is opened once."""

    def closer(opener: Opener, index: int) -> np.ndarray:
        with suppress(RunError):
            return np.frombuffer(look_of(opener(index), _CLOSER_SIDE), np.uint8)
        return np.zeros(_CLOSER_SIDE**2, np.uint8)

    def distances(other: int) -> dict[Pair, float]:
        look = closer(open_other, other).astype(np.float32)
        return {(own, other): float(np.linalg.norm(looks[own] - look)) for own in askers[other]}

    looks = dict(zip(rivals, pool.map(partial(closer, open_own), rivals), strict=True))
    askers = defaultdict(list)
    for own, others in rivals.items():
        for other in others:
            askers[other].append(own)
    found = {pair: x for own in pool.map(distances, askers) for pair, x in own.items()}
    return {own: sorted(x, key=lambda n: found[own, n])[:_CHECKED] for own, x in rivals.items()}


def _are_one(one: PIL.Image.Image, other: PIL.Image.Image) -> bool:
    width, height = map(min, one.size, other.size)
    scale = min(1, _LONGEST_COMPARED / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    # Taking the nearest pixel moves edges by more than smoothing hides, so it is done again.
    ways = [Resampling.BICUBIC] + [Resampling.NEAREST] * (one.size != other.size and scale == 1)
    return any(_agree(one.resize(size, way), other.resize(size, way)) for way in ways)


def _nearest(looks: np.ndarray, others: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    """[looks, up to count] of `among`."""
    centre = looks.mean(0, dtype=np.float32)  # so that float32 tells near twins apart
    own = looks - centre
    best, distances = np.empty((len(own), 0), int), np.empty((len(own), 0), np.float32)
    for start in range(0, len(among), _BLOCK[1]):
        indexes = among[start : start + _BLOCK[1]]
        block = others[indexes] - centre
        distances = np.hstack([distances, np.einsum("ij,ij->i", block, block) - 2 * own @ block.T])
        best = np.hstack([best, np.broadcast_to(indexes, (len(own), len(indexes)))])
        kept = distances.argpartition(min(count, distances.shape[1]) - 1)[:, :count]
        best, distances = (np.take_along_axis(x, kept, 1) for x in (best, distances))
    return best


def _agree(*pair: PIL.Image.Image) -> bool:
    """JPEG keeps colour coarsely, so colours are compared by patches and detail in grey."""
    size = max(1, pair[0].width // 8), max(1, pair[0].height // 8)
    patches = _difference(*(picture.resize(size, Resampling.BILINEAR) for picture in pair))
    if np.abs(patches.mean((0, 1))).max() > _OF_MEAN or np.abs(patches).max() > _OF_PATCH:
        return False
    details = (picture.convert("L").filter(GaussianBlur(0.8)) for picture in pair)
    return bool(np.abs(_difference(*details)).max() <= _OF_DETAIL)


def _difference(one: PIL.Image.Image, other: PIL.Image.Image) -> np.ndarray:
    return np.asarray(one, np.int16) - np.asarray(other, np.int16)
