from hypothesis import given
from hypothesis import strategies as st

from vlmcore.data.packing import pack, pack_for_ranks

LENGTHS = st.lists(st.integers(1, 60), max_size=40)


@given(LENGTHS, st.integers(1, 100), st.integers(1, 5), st.booleans(), st.randoms())
def test_each_sequence_is_in_one_pack_that_fits(lengths, budget, ranks, padded, random):
    groups = random.choices([None, None, "a", "b"], k=len(lengths))
    by_rank = pack_for_ranks(lengths, budget, ranks, padded, groups)
    assert len(by_rank) == ranks and len({len(mine) for mine in by_rank}) == 1 and by_rank[0]
    for packs in ([own for mine in by_rank for own in mine], pack(lengths, budget, padded, groups)):
        assert sorted(index for own in packs for index in own) == list(range(len(lengths)))
        for sizes in ([lengths[index] for index in own] for own in packs if len(own) > 1):
            assert (max(sizes) * len(sizes) if padded else sum(sizes)) <= budget


def test_a_group_shares_a_pack_unless_a_rank_would_be_idle():
    lengths, groups = [30, 29, 10, 9], ["a", "b", "a", "b"]
    assert pack(lengths, 60, groups=groups) == pack(lengths, 60, True, groups) == [[0, 2], [1, 3]]
    assert pack_for_ranks([10] * 4, 100, 2, groups=[*"aabb"]) == [[[0, 1]], [[2, 3]]]
    assert pack_for_ranks([10] * 4, 100, 4, groups=[*"aaaa"]) == [[[0]], [[1]], [[2]], [[3]]]


@given(LENGTHS, st.integers(60, 200))
def test_at_most_one_pack_is_half_empty(lengths, budget):
    loads = [sum(lengths[index] for index in indexes) for indexes in pack(lengths, budget)]
    assert sum(load <= budget / 2 for load in loads) <= 1


@given(LENGTHS, st.integers(1, 5))
def test_ranks_differ_by_at_most_one_sequence(lengths, ranks):
    loads = [sum(lengths[i] for i in mine[0]) for mine in pack_for_ranks(lengths, 10**6, ranks)]
    assert max(loads) - min(loads) <= max(lengths, default=0)


def test_no_rank_gets_the_heaviest_pack_of_every_round():
    lengths = [100, 90, 80, 70]
    by_rank = pack_for_ranks(lengths, 100, 2)
    assert [sum(lengths[index] for [index] in mine) for mine in by_rank] == [170, 170]


def test_padded_batches_group_like_lengths():
    assert pack([50, 5, 49, 6, 4], 100, padded=True) == [[0, 2], [3, 1, 4]]
