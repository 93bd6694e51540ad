import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.data.prefixes import PrefixTree
from vlmcore.kernels.attention import Call, Packed
from vlmcore.kernels.branches import Branched
from vlmcore.kernels.dpo import dpo_terms

CPU = torch.device("cpu")
ANSWER = st.tuples(st.floats(-30, 30), st.sampled_from([0.0, 0.1, 0.101, 0.5, 1.0]))


def plain_loss(answers, beta, tau, penalty):
    best = min(range(len(answers)), key=lambda index: answers[index][1])
    rest = [answer for index, answer in enumerate(answers) if index != best]
    weights = [math.exp(tau * (answers[best][1] - score)) for _, score in rest]
    rejected = sum(w * d for w, (d, _) in zip(weights, rest, strict=True)) / sum(weights)
    chosen = answers[best][0]
    return math.log1p(math.exp(-beta * (chosen - rejected - penalty * max(0, -chosen))))


@given(
    st.lists(st.lists(ANSWER, min_size=2, max_size=5), min_size=1, max_size=4),
    st.sampled_from([0, 10, 300]),
    st.sampled_from([0, 5]),
)
def test_rows_with_any_number_of_answers_follow_the_formula(rows, tau, penalty):
    padded = [row + [(0.0, math.inf)] * (5 - len(row)) for row in rows]
    d, score = torch.tensor(padded, dtype=torch.float64).unbind(2)
    terms = dpo_terms(d, score, 0.2, tau, penalty)
    expected = [plain_loss(row, 0.2, tau, penalty) for row in rows]
    assert terms["dpo_loss"].tolist() == pytest.approx(expected)
    means = [sum(abs(d) for d, _ in row) / len(row) for row in rows]
    assert terms["margin_abs"].tolist() == pytest.approx(means)


def branched(prompts, branches, device):
    tree = PrefixTree.flat(prompts).with_branches(branches)
    return Branched(tree.pieces, tree.parents, device)


def separate_attention(states, prompts, branches, call):
    """Each prompt alone, and each branch behind its prompt, one sequence at a time."""
    sizes = [*prompts, *(length for own in branches for length in own)]
    spans = torch.arange(sum(sizes), device=states[0].device).split(sizes)
    owners = [prompt for prompt, own in enumerate(branches) for _ in own]
    contexts = [span[:0] for span in spans[: len(prompts)]] + [spans[owner] for owner in owners]
    outputs = []
    for context, span in zip(contexts, spans, strict=True):
        whole = torch.cat([context, span])
        attention = Packed.of([len(whole)], True, whole.device)
        outputs.append(attention(*(x[whole] for x in states), call)[len(context) :])
    return torch.cat(outputs)


@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.lists(st.integers(0, 5), max_size=3)),
        min_size=1,
        max_size=3,
    ),
    st.none() | st.integers(0, 4),
    st.sampled_from([Branched.__call__, Branched._by_copies]),  # the second is a GPU's way
)
def test_branched_attention_equals_separate_sequences(rows, reach, way):
    torch.manual_seed(0)
    prompts, branches = zip(*rows, strict=True)
    tokens, call = sum(prompts) + sum(map(sum, branches)), Call(0, 0.3, reach)
    states = [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    found = way(branched(prompts, branches, CPU), *states, call)
    expected = separate_attention(states, prompts, branches, call)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, states, upstream)],
        [expected, *torch.autograd.grad(expected, states, upstream)],
    )
