import torch
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.kernels.attention import Call, Packed


def dense_attention(query, key, value, lengths, causal, reach):
    row = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(row))[:, None] - torch.arange(len(row))
    visible = (row[:, None] == row) & (distance.abs() <= (len(row) if reach is None else reach))
    visible &= (distance >= 0) | (not causal)
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    weights = scores.masked_fill(~visible.to(query.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.booleans(),
    st.none() | st.integers(0, 4),
    st.sampled_from([1, 2, 4]),
)
def test_packed_attention_equals_a_dense_mask(lengths, causal, reach, kv_heads):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(sum(lengths), 4, 8), torch.randn(2, sum(lengths), kv_heads, 8)
    found = Packed.of(lengths, causal, query.device)(query, key, value, Call(0, 0.3, reach))
    torch.testing.assert_close(found, dense_attention(query, key, value, lengths, causal, reach))
