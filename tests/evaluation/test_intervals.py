"""The sign-flip test against its definition, and how often it errs."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.evaluation import page
from vlmcore.evaluation.intervals import Auc, Ratio, estimates, numbered
from vlmcore.evaluation.scores import Comparison, Marks
from vlmcore.evaluation.verdict import verdict
from vlmcore.kernels.kto import auc
from vlmcore.store.runs import RunRecord, StepRecord
from vlmflow.tasks.reporting.results import final_metrics
from vlmflow.tasks.reporting.score_tables import score_tables


def interval(values, groups):
    return estimates([Ratio.mean(values)], numbered(groups))[0]


def compared(before, after, groups=None, shares_image=None, **more):
    marks = [
        Marks({}, "exact", Ratio.mean(values), **{name: own[n] for name, own in more.items()})
        for n, values in enumerate((before, after))
    ]
    groups = numbered(range(len(before)) if groups is None else groups)
    return Comparison(["before", "after"], marks, groups).scores(shares_image)


def test_the_interval_of_a_share_is_the_binomial_one():
    found, error = interval([1] * 120 + [0] * 280, range(400)), 1.96 * (0.3 * 0.7 / 400) ** 0.5
    assert found == pytest.approx((0.3, 0.3 - error, 0.3 + error), abs=0.004)


def test_asking_the_same_of_one_image_again_narrows_nothing():
    values = [1] * 12 + [0] * 28
    assert interval(np.repeat(values, 9), np.repeat(range(40), 9)) == interval(values, range(40))


def test_a_difference_is_paired():
    first = np.random.default_rng(0).random(50)
    [found] = estimates([Ratio.mean(first + 0.01).minus(Ratio.mean(first))], np.arange(50))
    assert found == pytest.approx([0.01] * 3)


def test_the_interval_holds_the_values_that_flipping_signs_does_not_reject():
    random = np.random.default_rng(0)
    groups = np.repeat(range(9), random.integers(1, 6, 9))
    values, signs = random.normal(size=len(groups)), np.array([*product((1, -1), repeat=9)])

    def is_rejected(value):
        sums = signs @ np.bincount(groups, values - value)
        return (np.abs(sums) >= abs(sums[0]) - 1e-12).mean() <= 0.05

    _, low, high = interval(values, groups)
    tried = low - 1e-6, low + 1e-6, high - 1e-6, high + 1e-6
    assert [*map(is_rejected, tried)] == [True, False, False, True]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.booleans()), min_size=1))
def test_a_difference_is_that_of_the_figures(rows):
    one, other, positive = map(np.array, zip(*rows, strict=True))
    first, last = Ratio(one * positive, one), Ratio(other * ~positive, other)
    assert last.minus(first).value == pytest.approx(last.value - first.value)
    plain = [auc(torch.from_numpy(x), torch.from_numpy(positive)) for x in (one, other)]
    if None not in plain:
        first, last = Auc(one, positive), Auc(other, positive)
        found = first.value, last.value, last.minus(first).value
        assert found == pytest.approx((*plain, plain[1] - plain[0]), abs=1e-6)


def right_or_wrong(sizes):
    """A model is as good at all of a group's rows, or with one row a group, has it or not."""

    def trial(random):
        groups = np.repeat(range(len(sizes)), sizes)
        skills = random.beta(2, 2, (2, len(sizes)))[:, groups]
        return *map(Ratio.mean, random.random(skills.shape) < skills), groups

    return trial


def repeated(random):
    groups = np.repeat(range(50), 5)
    return *map(Ratio.mean, (random.random((2, 50)) < 0.5)[:, groups]), groups


def continuous(random):
    return *map(Ratio.mean, random.lognormal(size=(2, 20))), np.arange(20)


def mentions(lengths):
    def trial(random):
        wholes = (random.poisson(length, 20) for length in lengths)
        return *(Ratio(random.binomial(own, 0.2), own) for own in wholes), np.arange(20)

    return trial


def ranking(positives, negatives, spread_before):
    def trial(random):
        positive = np.repeat([True, False], [positives, negatives])
        before, after = random.normal(size=(2, len(positive)))
        return Auc(before * spread_before, positive), Auc(after, positive), np.arange(len(positive))

    return trial


EQUAL_MODELS = {
    "50 rows, five times each": repeated,
    "6 images of 50 questions": right_or_wrong([50] * 6),
    "unequal groups": right_or_wrong([200, 60, 20, 9, 5, 3, 2, 1, 1, 1]),
    "50 rows": right_or_wrong([1] * 50),
    "20 continuous scores": continuous,
    "a ratio of totals": mentions((6, 6)),
    "a ratio of totals, of which one model says less": mentions((9, 3)),
    "auc against the untrained model": ranking(10, 10, 0),
    "auc with a rare class": ranking(7, 33, 0),
    "auc with three of each class": ranking(3, 3, 0),
    "auc of two models": ranking(15, 15, 5),
}


def share_of_verdicts(trial, trials):
    random, count = np.random.default_rng(0), 0
    for _ in range(trials):
        before, after, groups = trial(random)
        [(_, low, high)] = estimates([after.minus(before)], groups)
        count += not low <= 0 <= high
    return count / trials


@pytest.mark.parametrize("case", EQUAL_MODELS)
def test_equal_models_differ_in_at_most_one_verdict_of_twenty(case):
    trials = 4000
    assert share_of_verdicts(EQUAL_MODELS[case], trials) <= 0.05 + 2 * (0.05 * 0.95 / trials) ** 0.5


def gaining(rows, gain):
    """5% of the rows get worse, and `gain` more than that get better."""

    def trial(random):
        change = random.choice([-1, 1, 0], rows, p=[0.05, 0.05 + gain, 0.9 - gain])
        return Ratio.mean(change < 0), Ratio.mean(change > 0), np.arange(rows)

    return trial


@pytest.mark.parametrize(("rows", "gain", "power"), [(50, 0.2, 0.66), (200, 0.1, 0.89)])
def test_the_power_is_the_manuals(rows, gain, power):
    assert share_of_verdicts(gaining(rows, gain), 200) == pytest.approx(power, abs=0.08)


@pytest.mark.parametrize(("changed", "outcome"), [(0, "chance"), (5, "chance"), (6, "better")])
def test_the_outcome_is_what_the_interval_says(changed, outcome):
    scores = compared([0] * 40, [1] * changed + [0] * (40 - changed))
    [found] = scores["differences"]
    assert (found["outcome"], found["low"] > 0) == (outcome, outcome == "better")
    assert ("could have shown a gain of about 0.2 " in verdict(scores, True)) == (changed < 6)


def test_one_row_twenty_times_shows_nothing():
    assert verdict(compared([0] * 20, [1] * 20, groups=[0] * 20), True) == (
        "exact on 20 held-out rows in 1 group: 0.000 before, 1.000 after. The change, +1.000 (95% "
        "interval -1.000 to +1.000), is within chance. These rows are too few to show a gain of "
        "any size."
    )


@pytest.mark.parametrize(("known_before", "outcome"), [(20, "form"), (0, "better")])
def test_a_gain_in_the_strict_metric_alone_is_one_of_form(known_before, outcome):
    after = [1] * 20 + [0] * 20
    content = Ratio.mean([1] * known_before + [0] * (40 - known_before)), Ratio.mean(after)
    scores = compared([0] * 40, after, content=content)
    assert scores["differences"][0]["outcome"] == outcome
    said = verdict(scores, True)
    assert ("A gain" in said) == (outcome == "better")
    assert f"By correct: {known_before / 40:.3f} before, 0.500 after" in said


def test_each_part_is_shown_before_and_after():
    has_tax = np.arange(20) < 10
    parts = [
        {"total": Ratio.mean([right] * 20), "items[0]/<tax>": Ratio(has_tax * 0.5, has_tax)}
        for right in (0, 1)
    ]
    scores = compared([0.25] * 20, [0.75] * 20, parts=parts) | {"verdict": "", "warnings": []}
    [(header, rows)] = score_tables(scores, with_models=False)
    assert header == ["exact", "before", "after", "change (95% interval)"]
    assert rows == [
        ["total", "0.000", "1.000", "+1.000 (+1.000 to +1.000), better"],
        ["items[0]/<tax>", "0.500", "0.500", "+0.000 (+0.000 to +0.000), within chance"],
    ]
    assert "exact: items[0]/&lt;tax&gt;\n<td>0.5<td>0.5" in page.render(scores, [], "").decode()
    step = StepRecord(name="score", state="completed", scores=scores)
    logged = final_metrics(RunRecord(run="a", identity="", config={}, source={}, steps=[step]))
    assert logged["eval/exact_before/total"] == 0 and logged["eval/exact/items_0_tax_"] == 0.5


@pytest.mark.parametrize(
    ("new", "outcome", "words"),
    [
        ([1] * 10, "better", "Without 30 rows that share an image with training: 0.500 before, 1."),
        ([0.5] * 10, "chance", "0.500 after, +0.000 (95% interval +0.000 to +0.000)."),
        ([0] * 10, "worse", "It got worse: -0.500"),
        ([], "chance", "Every row shares an image with training"),
    ],
)
def test_the_verdict_is_the_more_cautious_with_and_without_shared_images(new, outcome, words):
    after = [1] * 30 + new
    scores = compared([0.5] * len(after), after, shares_image=np.arange(len(after)) < 30)
    [found] = scores["differences"]
    assert found["outcome"] == outcome and words in verdict(scores, True)
    assert (found["low"] <= 0 <= found["high"]) == (outcome == "chance")
