import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels import published_kto as published
from vlmcore.kernels import masks

BASES = st.integers(0, 2**64 - 1)


def test_the_prng_gives_the_published_values():
    for x, expected in published.MIX64:
        assert masks.mix64(x) == expected
        assert masks.mix64(np.array([x], dtype=np.uint64)).tolist() == [expected]
    for base, draw, tag, expected in published.DERIVE:
        assert masks.derive(base, draw, tag) == expected
    for base, length, expected in published.MASK_COUNTS:
        assert [masks.mask_count(base, draw, length) for draw in range(1, 9)] == expected
    assert masks.published_base(0) == 1836240733674579119


def test_the_masks_are_the_published_ones():
    for base, draw, splitmix, torch_cpu in published.POSITIONS:
        assert masks.mask_positions(base, draw, 20).tolist() == splitmix
        assert masks.mask_positions(base, draw, 20, "torch_cpu").tolist() == torch_cpu


@given(BASES, st.integers(1, 64), st.integers(1, 300))
def test_vectorised_masks_equal_plain_integer_arithmetic(base, draw, length):
    seed = masks.derive(base, draw, 1)
    by_key = sorted(range(length), key=lambda i: masks.mix64((seed + i * masks.GOLDEN) % 2**64))
    expected = sorted(by_key[: masks.mask_count(base, draw, length)])
    assert masks.mask_positions(base, draw, length).tolist() == expected


@given(BASES, st.integers(1, 300), st.sampled_from(["splitmix", "torch_cpu", "torch_cuda"]))
def test_a_mask_is_a_non_empty_set_of_positions(base, length, prng):
    positions = masks.mask_positions(base, 1, length, prng).tolist()
    assert len(set(positions)) == len(positions) >= 1
    assert set(positions) <= set(range(length))


def test_a_gpus_draws_are_rebuilt_on_the_host():
    """The figures are `torch.rand` on an H200."""
    drawn = [0.7256225943565369, 0.4615428149700165, 0.0980536937713623, 0.17609435319900513]
    assert masks.torch_cuda_keys(2**63 + 42, 4).tolist() == drawn
