import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.store import key_index
from vlmcore.store.key_index import ABSENT, KeyIndex, hashes_of

KEYS = st.lists(st.sampled_from(["", "é", *"abcdefg"]), max_size=12)


@given(st.lists(KEYS, max_size=3), KEYS, st.booleans())
def test_it_answers_as_a_list_does(batches, others, is_mapped):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(key_index, "MAPPED_FROM", 1 if is_mapped else 100)
        patch.setattr(key_index, "_AT_ONCE", 4)
        index, keys = KeyIndex(), [key for batch in batches for key in batch]
        for batch in batches:
            index.add(hashes_of(batch))
        firsts = {key: keys.index(key) for key in keys}
        assert index.first_rows(others).tolist() == [firsts.get(key, ABSENT) for key in others]
        assert index.rows_with("a") == [row for row, key in enumerate(keys) if key == "a"]
        assert index.distinct().tolist() == [*firsts.values()]
        lacking = index.distinct(but_not_in=KeyIndex().add(hashes_of(others)))
        assert lacking.tolist() == [row for key, row in firsts.items() if key not in others]


def test_keys_that_share_half_of_their_hash_stay_apart():
    index = KeyIndex().add(np.array([[7, 1], [7, 2], [7, 1], [7, 3]], np.uint64))
    other = KeyIndex().add(np.array([[7, 9], [7, 3]], np.uint64))
    assert index.distinct().tolist() == [0, 1, 3]
    assert index.distinct(but_not_in=other).tolist() == [0, 1]
