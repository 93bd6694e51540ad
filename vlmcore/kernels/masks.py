"""The mask PRNG of ELBO-KTO. It runs on the host, so a mask is the same on every device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

GOLDEN = 0x9E3779B97F4A7C15
_TAG_STRIDE = 0xD1342543DE82EF95
_PUBLISHED_SEED = 0x1A2B3C4D5E6F7788
_LOW_64 = 2**64 - 1
_LOW_32 = 2**32 - 1


def mix64(x: Any) -> Any:
    """One SplitMix64 output, for an int or for each element of a uint64 array."""
    z = (x + GOLDEN) & _LOW_64
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _LOW_64
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _LOW_64
    return z ^ (z >> 31)


def derive(base: int, draw: int, tag: int) -> int:
    return mix64((base ^ (draw * GOLDEN) ^ (tag * _TAG_STRIDE)) & _LOW_64)


def published_base(row_index: int) -> int:
    """The base that the published code gives the row at this index, counted from 0."""
    return mix64(_PUBLISHED_SEED ^ row_index)


def mask_count(base: int, draw: int, length: int) -> int:
    """How many of `length` positions draw 1, 2, ... masks."""
    return 1 + mix64(derive(base, draw, 0)) % length


def mask_positions(base: int, draw: int, length: int, prng: str = "splitmix") -> np.ndarray:
    """The sorted positions in `range(length)` that this draw masks: those with the lowest keys."""
    keys = _KEYS[prng](derive(base, draw, 1), length)
    return np.sort(np.argsort(keys, kind="stable")[: mask_count(base, draw, length)])


def splitmix_keys(seed: int, length: int) -> np.ndarray:
    return mix64(np.uint64(seed) + np.arange(length, dtype=np.uint64) * np.uint64(GOLDEN))


def torch_cpu_keys(seed: int, length: int) -> np.ndarray:
    return torch.rand(length, generator=torch.Generator().manual_seed(seed)).numpy()


def torch_cuda_keys(seed: int, length: int) -> np.ndarray:
    """What `torch.rand(length)` gives on a GPU, computed without one.

    Element i is the first word of Philox-4x32-10 (Salmon et al., 2011) at counter (0, 0, i, 0).
    That holds while the GPU has a thread for each element, which is beyond any row's length.
    """
    zeros = np.zeros(length, dtype=np.uint64)
    words: tuple[np.ndarray, ...] = zeros, zeros, np.arange(length, dtype=np.uint64), zeros
    for round_ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = (
            (second >> 32) ^ words[1] ^ ((seed + round_ * 0x9E3779B9) & _LOW_32),
            second & _LOW_32,
            (first >> 32) ^ words[3] ^ (((seed >> 32) + round_ * 0xBB67AE85) & _LOW_32),
            first & _LOW_32,
        )
    uniform = words[0].astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    return np.where(uniform == 1, np.float32(0), uniform)


_KEYS: dict[str, Callable[[int, int], np.ndarray]] = {
    "splitmix": splitmix_keys,
    "torch_cpu": torch_cpu_keys,
    "torch_cuda": torch_cuda_keys,
}
