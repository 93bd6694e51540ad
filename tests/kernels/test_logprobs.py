import torch
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.kernels.logprobs import segment_sums, target_log_probs


@given(st.integers(0, 12), st.integers(1, 200), st.booleans(), st.integers(0, 99))
def test_chunks_equal_full_logits(count, chunk_logits, has_bias, seed):
    torch.manual_seed(seed)
    inputs = [torch.randn(count, 6), torch.randn(17, 6), *([torch.randn(17)] * has_bias)]
    hidden, weight, bias = [*(x.requires_grad_() for x in inputs), None][:3]
    targets, upstream = torch.randint(17, (count,)), torch.randn(count)

    found, is_top = target_log_probs(hidden, weight, bias, targets, chunk_logits)
    logits = torch.nn.functional.linear(hidden, weight, bias)
    expected = logits.log_softmax(-1)[torch.arange(count), targets]

    torch.testing.assert_close(found, expected)
    assert torch.equal(is_top, logits.argmax(-1) == targets)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, weight = torch.randn(64, 4, requires_grad=True), torch.randn(50, 4)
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
