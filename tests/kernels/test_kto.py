import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.published_kto import LOSSES
from vlmcore.kernels.kto import auc, kto_loss


@pytest.mark.parametrize(("margins", "labels", "settings", "expected", "slopes"), LOSSES)
def test_loss_and_slope_are_the_published_ones(margins, labels, settings, expected, slopes):
    margin = torch.tensor(margins, requires_grad=True)
    loss, _ = kto_loss(margin, torch.tensor(labels).bool(), *settings)
    loss.backward()
    assert loss.item() == pytest.approx(expected, abs=1e-6)
    assert margin.grad.tolist() == pytest.approx(slopes, abs=1e-7)


@pytest.mark.parametrize("label", [True, False])
def test_a_step_of_one_class_is_finite(label):
    _, metrics = kto_loss(torch.tensor([1e4, -3.0]), torch.tensor([label, label]), 0.1)
    assert all(torch.tensor(list(metrics.values())).isfinite())
    assert ("margin_desirable" in metrics) == label != ("margin_undesirable" in metrics)


def test_metrics():
    margin, desirable = torch.tensor([100.0, -40.0, 0.0]), torch.tensor([True, False, True])
    _, metrics = kto_loss(margin, desirable, 0.1)
    expected = {"z0": 20, "margin_abs": 140 / 3, "margin_desirable": 50, "margin_undesirable": -40}
    expected |= {"beta_margin_abs": 14 / 3, "s_abs": 16 / 3, "s_above_6": 1 / 3, "s_above_8": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=20))
def test_auc_equals_counting_pairs(rows):
    pairs = [(a > b) + (a == b) / 2 for a, p in rows for b, q in rows if p and not q]
    scores, labels = map(torch.tensor, zip(*rows, strict=True))
    assert auc(scores, labels) == (pytest.approx(sum(pairs) / len(pairs)) if pairs else None)
