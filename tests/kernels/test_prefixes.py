"""Rows that begin alike, as a tree, and attention over it."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.data.prefixes import PrefixTree
from vlmcore.kernels.attention import Call, Packed
from vlmcore.kernels.branches import Branched

CPU = torch.device("cpu")
ROWS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=8)


def tree_of(rows, least):
    return PrefixTree.of(np.concatenate(rows), list(map(len, rows)), least)


@given(ROWS, st.integers(1, 4))
def test_tokens_share_a_place_only_if_all_before_them_is_alike(rows, least):
    tree = tree_of(rows, least)
    histories = [tuple(row[: n + 1]) for row in rows for n in range(len(row))]
    assert [histories[index] for index in tree.kept[tree.places]] == histories
    assert sum(tree.pieces) == len(tree.kept) and all(tree.pieces)
    if least == 1 and tree.shares_tokens:
        assert len(tree.kept) == len(set(histories))


def test_a_system_prompt_and_then_each_image_are_read_once():
    rows = [[*[1] * 20, *[image] * 30, question] for image in (-1, -2) for question in (7, 8, 9)]
    assert sorted(tree_of(rows, 16).pieces) == [*[1] * 6, 20, 30, 30]
    assert tree_of([[*[1] * 20, *[n] * 200] for n in (2, 3)], 16).is_flat  # which would not pay


@given(
    ROWS,
    st.none() | st.integers(0, 4),
    st.sampled_from([Branched.__call__, Branched._by_copies]),  # the second is a GPU's way
)
def test_attention_over_the_tree_equals_that_over_each_row(rows, reach, way):
    torch.manual_seed(0)
    tree, call = tree_of(rows, 2), Call(0, 0.3, reach)
    states = [torch.randn(len(tree.kept), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    found = way(Branched(tree.pieces, tree.parents, CPU), *states, call)[tree.places]
    apart = Packed.of(list(map(len, rows)), causal=True, device=CPU)
    expected, upstream = apart(*(x[tree.places] for x in states), call), torch.randn_like(found)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, states, upstream)],
        [expected, *torch.autograd.grad(expected, states, upstream)],
        atol=1e-4,
        rtol=1e-4,
    )
