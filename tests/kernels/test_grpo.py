import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shared import shared
from vlmcore.kernels import sampling
from vlmcore.kernels.grpo import TokenLoss, advantages, latent_log_probs


@pytest.fixture(scope="module")
def published():
    return json.loads(shared("reference/grpo.json").read_text())


def test_advantages_and_latent_log_probs_are_the_published_ones(published):
    own = published["advantages"]
    found = advantages(torch.tensor(own["rewards"]))
    torch.testing.assert_close(found, torch.tensor(own["expected"]), atol=2e-6, rtol=0)
    own = published["latent_log_probs"]
    found = latent_log_probs(torch.tensor(own["latents"]), torch.tensor(own["means"]), own["sigma"])
    assert found.tolist() == pytest.approx(own["expected"])


@pytest.mark.parametrize("case", [0, 1])
def test_the_loss_and_its_gradient_are_the_published_ones(published, case):
    own = published["one_answer"]
    expected, policy = own["cases"][case], torch.tensor(own["policy"], requires_grad=True)
    loss = TokenLoss(*(own[name] for name in ("clip_low", "clip_high", "clip_dual", "kl_weight")))
    others = own["sampled"], own["reference"], [expected["advantage"]] * len(policy)
    terms = loss.terms(policy, *map(torch.tensor, others))
    terms["loss"].mean().backward()
    for name in ("loss", "policy_loss"):
        assert terms[name].mean().item() == pytest.approx(expected[name], abs=2e-6)
    assert terms["kl"].tolist() == pytest.approx(expected["kl"], abs=2e-6)
    assert policy.grad.tolist() == pytest.approx(expected["gradient"], abs=2e-6)
    assert terms["clipped_share"].tolist() == [[0, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 1]][case]


@given(st.floats(-1e9, 1e9), st.integers(2, 64))
def test_equal_rewards_have_no_advantage_at_all(reward, group):
    assert not advantages(torch.full((group,), reward, dtype=torch.float64)).any()


@pytest.mark.parametrize("top_p", [1, 0.9, 0.6, 0.01])
def test_tokens_are_drawn_by_their_share_of_the_nucleus(monkeypatch, top_p):
    chances, count = torch.tensor([0.05, 0.4, 0.0, 0.15, 0.3, 0.1]), 20000
    logits = (0.5 * chances.log()).expand(count, -1)
    uniform = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = sampling.draw(logits, uniform, 0.5, top_p)
    kept = chances * (chances >= {1: 0, 0.9: 0.1, 0.6: 0.3, 0.01: 0.4}[top_p])
    shares = found.bincount(minlength=6) / count
    assert torch.equal(shares > 0, kept > 0) and (shares - kept / kept.sum()).abs().max() < 0.012
    monkeypatch.setattr(sampling, "picks_rows", lambda _: False)
    assert torch.equal(sampling.draw(logits, uniform, 0.5, top_p), found)
