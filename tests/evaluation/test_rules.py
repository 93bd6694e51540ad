"""Each built-in metric, on the cases that its benchmark's definition settles."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.errors import RowError
from vlmcore.evaluation.choices import options_in
from vlmcore.evaluation.rules import RULES, anls
from vlmcore.metrics import ANSWER_METRICS

LINES = "Which animal?\nA. a dog\nB. a cat\nC. red fox\nD. fox\nAnswer with the letter."


@pytest.mark.parametrize(
    ("rule", "answer", "references", "expected"),
    [
        ("exact", " Hong  kong.", ["Hong Kong"], 1),
        ("exact", "41.0", ["41"], 0),
        ("exact", "Crimson.", ["red", "crimson"], 1),
        ("numeric", "42%", ["40"], 1),
        ("numeric", "42.1", ["40"], 0),
        ("numeric", "$1,200.", ["1150"], 1),
        ("numeric", "-3", ["3"], 0),
        ("numeric", "0.01", ["0"], 0),
        ("numeric", "Yes.", ["yes"], 1),
        ("numeric", "1,2", ["12"], 0),
        ("boxed", r"\boxed{1} or \boxed{\frac{1}{2}}.", [r"So \boxed{\frac{1}{2}}"], 1),
        ("boxed", r"\boxed{Cat}", ["cat"], 1),
        ("boxed", r"\boxed{\$1,000.0}", ["1000"], 1),
        ("boxed", r"\boxed{1001}", ["1000"], 0),
        ("boxed", "cat", ["cat"], None),
        ("boxed", r"\boxed{cat", ["cat"], None),
        ("contains", "It is a Red car.", ["red"], 1),
        ("contains", "He is bored.", ["red"], 0),
        ("contains", "About 3.5 or 1,3", ["3"], 0),
        ("contains", "It is 3.", ["3"], 1),
        ("contains", "In C++, yes", ["c++"], 1),
        ("relaxed", "105", ["100"], 1),
        ("relaxed", "105.1", ["100"], 0),
        ("relaxed", "12%", ["0.12"], 1),
        ("relaxed", "12%", ["12"], 0),
        ("relaxed", "0.0", ["0"], 0),
        ("relaxed", "0", ["0"], 1),
        ("relaxed", "YES", ["yes"], 1),
        ("relaxed", "Yes.", ["yes"], 0),
        ("relaxed", "inf", ["inf"], 1),
        ("anls", "1970.", ["1970"], 0.8),
        ("anls", "itc ltd", ["ITC", "ITC Limited"], 0.63636),
        ("anls", "abxy", ["abcd"], 0.5),
        ("anls", "axyz", ["abcd"], 0),
        *(
            ("vqa", "Two.", ["2"] * n + ["3"] * (10 - n), score)
            for n, score in enumerate([0, 0.3, 0.6, 0.9, 1, 1])
        ),
        ("vqa", "The dog!", ["dog"], 1),
        ("vqa", "dont know", ["don't know"], 1),
        ("vqa", "1,000", ["1000"], 1),
        ("vqa", "15", ["1.5"], 0),
        ("yes_no", "There is not a cat.", ["no"], 1),
        ("yes_no", "A cat, yes. No dog.", ["Yes"], 1),
        ("yes_no", "Nothing but snow", ["no"], 0),
        ("yes_no", "", ["yes"], None),
        ("iou", "[0, 0, 10, 5]", ["[0, 0, 10, 10]"], 1),
        ("iou", "[0, 0, 10, 4.9]", ["[0, 0, 10, 10]"], 0),
        ("iou", '[{"bbox_2d": [1, 1, 10, 10], "label": "a"}]', ["(0,0),(10,10)"], 1),
        ("iou", "[10, 10, 0, 0]", ["[0, 0, 10, 10]"], 0),
        ("iou", "on the left", ["[0, 0, 10, 10]"], None),
    ],
)
def test_a_rules_score(rule, answer, references, expected):
    found = RULES[rule](answer, references, "")
    assert found is None if expected is None else float(found) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        *(("C", "C"), ("(c)", "C"), ("**B**", "B"), ("Answer: C", "C"), ("A", "A")),
        *(("A cat", "B"), ("A cat is on the mat.", "B"), ("The answer is A.", "A")),
        *(("I think it is B, not the dog", "B"), ("B. a dog", "B"), ("It is a red fox", "C")),
        *(("Fox.", "D"), (r"So \boxed{D}", "D"), ("Not A. The answer is (D)", "D")),
        *(("A or B", None), ("E", None), ("A horse", None), ("a dog and a cat", None)),
    ],
)
def test_the_option_that_an_answer_chooses(answer, letter):
    scores = {reference: RULES["choice"](answer, [reference], LINES) for reference in "ABCD"}
    assert scores == {reference: letter and reference == letter for reference in "ABCD"}


@pytest.mark.parametrize(
    "question",
    [
        "Which?\nA. red, or pink\nB. blue\nSay the letter.",
        "Which?\n(A) red, or pink\n(B) blue",
        "Which?\nOptions: A: red, or pink, B: blue",
        "Take vitamin A. Which?\nA) red, or pink\nB) blue",
    ],
)
def test_options_are_found_as_benchmarks_list_them(question):
    assert options_in(question) == {"A": "red, or pink", "B": "blue"}
    assert RULES["choice"]("B", ["Blue"], question)


@pytest.mark.parametrize("rule", ["yes_no", "choice", "iou", "fields"])
def test_a_reference_that_no_answer_could_match_is_an_error(rule):
    with pytest.raises(RowError, match="its answer 'maybe' is n"):
        RULES[rule]("maybe", ["maybe"], LINES)


def test_every_name_that_a_config_takes_has_a_rule():
    assert tuple(RULES) == ANSWER_METRICS


@given(st.text("abé", max_size=7), st.text("abé", min_size=1, max_size=7))
def test_anls_equals_the_plain_recursion(answer, reference):
    @cache
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        edits = distance(a[1:], b) + 1, distance(a, b[1:]) + 1
        return min(*edits, distance(a[1:], b[1:]) + (a[0] != b[0]))

    plain = 1 - distance(answer, reference) / max(len(answer), len(reference))
    assert anls(answer, [reference], "") == pytest.approx(plain if plain >= 0.5 else 0)
