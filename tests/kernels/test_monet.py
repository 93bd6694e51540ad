"""Monet's kernels, against the reference values and against plain loops."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from vlmcore.kernels.attention import Call
from vlmcore.kernels.cache import Cache, CacheSpan
from vlmcore.kernels.latent_losses import alignment, pooled, weighted_cross_entropy
from vlmcore.kernels.latent_visibility import (
    Role,
    Visibility,
    curriculum_share,
    masked_tokens,
    uniform_share,
)
from vlmcore.kernels.visibility import visible
from vlmcore.recipes.monet.budgets import fitted

TEACHER = [
    [[-1.53, -0.75, -0.65, -1.61], [-0.1, -0.61, -0.98, -1.61], [0.44, 1.17, 1.77, -0.1]],
    [[0.14, -1.58, -0.32, -0.3], [-0.8, 0.34, 0.28, 1.72], [-0.06, 0.91, -1.39, 2.69]],
]
STUDENT = [
    [[-1.88, -0.78, 2.02, -0.09], [0.1, -1.22, 0.73, 1.17], [-0.03, -1.02, -0.6, -1.01]],
    [[-0.21, -0.01, 1.67, 0.01], [-0.7, -0.19, -1.0, -0.83], [-0.46, -0.56, 0.4, -0.98]],
]


@pytest.mark.parametrize(("axis", "expected"), [("hidden", 1.391057), ("positions", 1.161614)])
def test_alignment_gives_the_reference_value_whatever_shares_its_pack(axis, expected):
    student, teacher, other = torch.tensor(STUDENT), torch.tensor(TEACHER), torch.randn(2, 2, 4)
    rows = alignment(
        torch.cat([other, student], 1), torch.cat([other, teacher], 1), [2, 0, 3], axis
    )
    assert rows.mean(1).tolist() == pytest.approx([0, 0, expected], abs=1e-6)


@pytest.mark.parametrize(
    ("sizes", "row", "image", "expected"),
    [
        ([(640, 480), (200, 100)], 2000, 1280, [(640, 480), (200, 100)]),
        ([(1920, 1080), (800, 600)], 1500, 1280, [(1288, 728), (532, 392)]),
        ([(4000, 3000), (100, 60)], 2000, 1280, [(1148, 840), (28, 28)]),
        ([(1400, 1400), (700, 420), (300, 900)], 1000, 500, [(616, 616), (364, 224), (140, 476)]),
    ],
)
def test_budgets_give_the_reference_sizes(sizes, row, image, expected):
    assert fitted(sizes, row, image, 28) == expected


def test_a_budget_keeps_a_thin_image_within_qwens_aspect_limit():
    assert fitted([(56 * 199, 56)], 700, 700, 28) == [(28 * 200, 28)]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.integers(0, 99))
def test_weighted_cross_entropy_is_each_rows_weighted_mean(counts, seed):
    torch.manual_seed(seed)
    logits, targets = torch.randn(sum(counts), 7), torch.randint(7, (sum(counts),))
    weights = torch.rand(7) + 0.1
    log_probs = -cross_entropy(logits, targets, reduction="none")
    found = weighted_cross_entropy(log_probs, weights[targets], torch.tensor(counts))
    rows = zip(logits.split(counts), targets.split(counts), strict=True)
    expected = [cross_entropy(x, y, weights).item() if len(y) else 0 for x, y in rows]
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_pooling_leaves_no_bin_empty():
    states = torch.arange(4.0)[None, :, None]
    assert pooled(states, 2).flatten().tolist() == [0.5, 2.5]
    assert pooled(states[:, :2], 4).flatten().tolist() == [0, 0, 1, 1]


# Question text and image, then twice: text, a helper with its delimiters, a block, an observation.
ROW = "qIIq" + "a(hh)[ll]<oo>" * 2 + "a"
ROLES = {"q": Role.QUESTION, "I": Role.QUESTION_IMAGE, "a": Role.ANSWER, "h": Role.HELPER_IMAGE}
ROLES |= {"(": Role.HELPER_DELIMITER, ")": Role.HELPER_DELIMITER, "l": Role.LATENT}
ROLES |= {"[": Role.LATENT_START, "]": Role.LATENT_END, "o": Role.OBSERVATION}
ROLES |= {"<": Role.OBSERVATION_START, ">": Role.OBSERVATION_END}


@pytest.mark.parametrize(
    ("settings", "query", "sees"),
    [
        ({}, 20, "qIIqa(..)[ll]<oo>a(hh"),
        ({}, 21, "qIIqa(..)[ll]<oo>a(..)"),
        ({}, 22, "qIIqa(..)[ll]<oo>a(..)["),
        ({}, 24, "qIIqa(..)[ll]<oo>a(hh)[ll"),
        ({}, 30, "qIIqa(..)[ll]<oo>a(..)[ll]<oo>a"),
        ({"helper_images_visible": True}, 30, ROW),
        ({"hide_latents": True}, 25, "qIIqa(..)[..]<oo>a(..)[ll]"),
        ({"hide_latents": True}, 26, "qIIqa(..)[..]<oo>a(..)[..]<"),
        ({"hide_question_images": True}, 2, "qII"),
        ({"hide_question_images": True}, 9, "q..qa(..)["),
        ({"hide_question_images": True}, 10, "qIIqa(hh)[l"),
        ({"hide_question_images": "strict"}, 10, "qIIqa(hh)[l"),
        ({"hide_question_images": "strict"}, 11, "q..qa(hh)[.l"),
        ({"hide_question_images": "strict"}, 25, "q..qa(..)[.l]<oo>a(..)[.l]"),
        ({"latents_see": "own_image"}, 24, "...................hh..ll"),
        ({"observations_see": "no_question_images"}, 14, "q..qa(..)[ll]<o"),
        ({"observations_see": "no_question_images"}, 17, "qIIqa(..)[ll]<oo>a"),
        ({"observations_see": "question_text_and_latents"}, 28, "q..q......ll...........ll.<oo"),
        ({"masked": 2}, 3, "qIIq"),
        ({"masked": 2}, 4, "qI.qa"),
        ({"masked": 2}, 10, "qIIqa(hh)[l"),
        ({"masked": 2}, 14, "qI.qa(..)[ll]<o"),
    ],
)
def test_what_a_token_sees(settings, query, sees):
    settings, indexes = {"helper_images_visible": False} | settings, torch.arange(len(ROW))
    masked = indexes == settings.pop("masked") if "masked" in settings else None
    roles = torch.tensor([ROLES[letter] for letter in ROW])
    rule = Visibility(**settings).rule(roles, (indexes >= 17).long(), masked)
    row = visible(rule, indexes[:, None], indexes[None])[query]
    assert (
        "".join(c if shown else "." for c, shown in zip(ROW, row, strict=True)).rstrip(".") == sees
    )


def test_the_mask_follows_its_curriculum():
    linear, cosine = (
        [curriculum_share(step, 5, 0.7, 0, shape) for step in range(1, 6)]
        for shape in ("linear", "cosine")
    )
    assert linear == pytest.approx([0.7, 0.525, 0.35, 0.175, 0])
    assert cosine == pytest.approx([0.7, 0.5975, 0.35, 0.1025, 0], abs=1e-4)


def test_mask_draws_are_uniform_and_change_with_the_step_and_the_row():
    shares = [uniform_share(7, step, 0.6) for step in range(2000)]
    assert np.quantile(shares, [0, 0.25, 0.5, 1]) == pytest.approx([0, 0.15, 0.3, 0.6], abs=0.02)
    draws = [masked_tokens(base, step, 40, 0.25) for base in range(40) for step in range(25)]
    assert {len(set(draw)) for draw in draws} == {10}
    assert len({frozenset(draw) for draw in draws}) == len(draws)
    assert np.bincount(np.concatenate(draws)) / len(draws) == pytest.approx([0.25] * 40, abs=0.05)


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_a_cache_filled_span_by_span_equals_dense_attention(pieces, reach, restricted):
    torch.manual_seed(0)
    lengths, call = list(map(sum, pieces)), Call(0, 0.4, reach)
    total, offsets = sum(lengths), np.cumsum([0, *lengths])
    query, key, value = torch.randn(total, 4, 8), torch.randn(total, 2, 8), torch.randn(total, 2, 8)
    allowed = torch.rand(total, total) < 0.6 if restricted else torch.ones(total, total).bool()
    rule = (lambda q, k: allowed[q, k]) if restricted else None
    mask = allowed & torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()
    mask = (mask.tril() | torch.eye(total).bool()).triu(-(reach or total))
    scores = 0.4 * torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1))
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))

    cache = Cache(lengths, query.device)
    for turn in range(max(map(len, pieces))):
        spans = [
            CacheSpan(row, sum(own[:turn]), sum(own[: turn + 1]))
            for row, own in enumerate(pieces)
            if turn < len(own)
        ]
        at = torch.cat([offsets[row] + torch.arange(start, end) for row, start, end in spans])
        for write in (True, False):
            found = cache.spans(spans, rule, write)(query[at], key[at], value[at], call)
            torch.testing.assert_close(found, expected[at], atol=1e-5, rtol=1e-5)
