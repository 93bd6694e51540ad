import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from vlmcore.kernels.logprobs import PLAIN, Finish, segment_sums, target_log_probs
from vlmcore.kernels.reduction import Reduction, reduce_logits

HEADS = st.sampled_from(["frozen", "trained", "trained evenly"])


def head(count, has_bias, kind):
    hidden, weight, bias = torch.randn(count, 6), torch.randn(17, 6), torch.randn(17)
    inputs = [hidden] if kind == "frozen" else [hidden, weight, *[bias] * has_bias]
    return (hidden, weight, bias if has_bias else None), [x.requires_grad_() for x in inputs]


@given(
    st.integers(0, 12),
    st.integers(1, 200),
    st.booleans(),
    HEADS,
    st.sampled_from([PLAIN, Finish(0.5, 3.0)]),
    st.integers(0, 99),
)
def test_chunks_equal_full_logits(count, chunk_logits, has_bias, kind, finish, seed):
    torch.manual_seed(seed)
    (own, inputs), evenly = head(count, has_bias, kind), kind == "trained evenly"
    targets = torch.randint(17, (count,))
    upstream = torch.randn(1).expand(count) if evenly else torch.randn(count)

    found, is_top = target_log_probs(*own, targets, chunk_logits, finish, evenly)
    logits = finish(torch.nn.functional.linear(*own))
    expected = logits.log_softmax(-1)[torch.arange(count), targets]

    torch.testing.assert_close(found, expected)
    assert torch.equal(is_top, logits.argmax(-1) == targets)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
        atol=1e-4,
        rtol=1e-4,
    )


@given(st.integers(0, 12), st.integers(1, 200), st.booleans(), HEADS, st.integers(0, 99))
def test_a_reduction_with_a_mix_has_the_plain_gradient(count, chunk_logits, has_bias, kind, seed):
    def figures(logits):
        return torch.stack([logits.logsumexp(-1), logits[:, 0].square(), logits.mean(-1)], 1)

    torch.manual_seed(seed)
    (own, inputs), mix = head(count, has_bias, kind), (0.0, 4.0, 0.5)
    found = reduce_logits(*own, Reduction(figures, mix=mix), chunk_logits)
    expected = figures(torch.nn.functional.linear(*own))
    upstream = -0.3 * torch.tensor(mix).expand(count, -1)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, inputs, upstream)],
        [expected, *torch.autograd.grad(expected, inputs, upstream)],
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("kind", "products"), [("frozen", 2), ("trained evenly", 3), ("trained", 4)]
)
def test_the_logits_are_made_once_where_the_loss_allows(kind, products):
    own, _ = head(10, False, kind)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        found, _ = target_log_probs(*own, torch.zeros(10).long(), 51, evenly="evenly" in kind)
        found.sum().backward()
    assert counter.get_total_flops() == products * 2 * 10 * 6 * 17


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, weight = torch.randn(64, 4, requires_grad=True), torch.randn(50, 4, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda _: None):
        target_log_probs(hidden, weight, None, torch.zeros(64, dtype=torch.long))
    assert max(kept) == hidden.numel() < 64 * 50


def test_bfloat16_gives_float32():
    hidden, weight = torch.randn(3, 4).bfloat16(), torch.randn(5, 4).bfloat16()
    assert target_log_probs(hidden, weight, None, torch.tensor([0, 1, 2]))[0].dtype == torch.float32


def test_segment_sums():
    values = torch.arange(6.0, requires_grad=True)
    sums = segment_sums(values, torch.tensor([1, 0, 5]))
    assert sums.tolist() == [0, 0, 15]
    assert torch.autograd.grad(sums, values, torch.tensor([1.0, 2, 3]))[0].tolist() == [1] + [3] * 5
