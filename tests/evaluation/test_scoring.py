"""Answers as models really write them. The expected scores are model-labelled."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vlmcore.config.evaluation import Scoring
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.rules import RULES, metric_for

CASES = list(map(json.loads, Path(__file__).with_name("scoring.jsonl").read_text().splitlines()))
VEHICLES = "Which?\nA. lorry\nB. tram\nC. ferry\nD. bicycle"


def score(metric, reference, answer, question=""):
    row = {"question": question, "answer": reference}
    return AnswerEvaluator(Scoring(metric=metric)).score(row, answer)


def wrongly_scored(metric, reference, right, wrong, question=""):
    cases = [(answer, 1) for answer in right] + [(answer, 0) for answer in wrong]
    return [text for text, own in cases if (score(metric, reference, text, question) or 0) != own]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['metric']}: {case['kind']}")
def test_a_reported_fault(case):
    lines = (f"{a}. {text}" for a, text in zip("ABCDEFGHIJ", case.get("options", ()), strict=False))
    asked = case["answer"], case["prediction"], "\n".join(["Which?", *lines])
    assert (score(case["metric"], *asked) or 0) == case["score"]
    if case["metric"] not in ("iou", "has_boxed"):
        assert (score("correct", *asked) or 0) == case["score"]


@pytest.mark.parametrize("metric", ["choice", "correct"])
def test_one_option_is_chosen(metric):
    right = [
        *("b", "b) tram", "B) tram", "**B. tram**", "[B]", "Option B", "option b", "The tram."),
        *("It isn't A, it's B.", "Not A but B", "A and C are wrong, so B.", "B, not C"),
        *("Neither A nor C fits. It is B.", "I would go with B, since A has tyres."),
        *("The answer is A. Wait, no, it's B.", "The correct option is B: a lorry has tyres."),
        *("Answer:\n\nB", '{"answer": "B"}', "The answer is B, and A is wrong."),
        *("Option A has tyres. Option B is correct. Option C floats.", "Die Antwort ist B."),
        *("A lorry has tyres and a ferry floats. Therefore, a tram.", "정답은 B입니다"),
        *("B\n\nA lorry has tyres, and C floats.", "不是A\uff0c是B。", "La bonne réponse est b."),
        *("Answer: B\nsince \\boxed{v = 40}", "\\boxed{B. \\text{tram}}", "The answer is $B$."),
        *("[THINK]A?[/THINK]B", "<|begin_of_box|>B<|end_of_box|>", "It is a tram. A is wrong."),
        *("A: no. B: yes. C: no. The answer is **B**.", "I pick B rather than D."),
        *("I first thought the answer is A, but it is B.", "A. lorry - no\nB. tram - yes"),
        *("A common trap is C. The answer is B.", "B. This answer is based on the rails."),
    ]
    wrong = [
        *("A or B", "B or C", "B/C", "B and C", "Either B or D.", "The answer is B or maybe C."),
        *("B is wrong.", "I don't think it is B.", "It can't be B", "It is not a tram."),
        *("A. lorry\nB. tram\nC. ferry\nD. bicycle", "Answer: B. No, the answer is C.", "不是B"),
        *("B looks tempting, but the answer is D.", "The answer is not A or B.", "B2B", ""),
        *("\\boxed{A} or \\boxed{B}", "It could be B. It might be C.", "<thinking>B"),
        *("Anything but B.", "None of A, B, C or D.", "Answer: BC", "No es B.", "Bではありません"),
        *("B is a trap. The answer is unclear.", "Option B is incorrect; C is right."),
    ]
    assert not wrongly_scored(metric, "B", right, wrong, VEHICLES)


@pytest.mark.parametrize(
    ("reference", "right", "wrong", "question"),
    [
        (
            "12",
            [
                *("There are 12 apples.", "Twelve.", "**12**", "12.0", "about 12 kg", "x = 12"),
                *("3 * 4 = 12", "16 - 7 = 9 are left. With 3 more she has 12 eggs.", "一共有12个"),
                *("It is 12, not 13.", "12 (3 rows of 4)", "12, because 3 rows have 4 each."),
                *("The answer is 3 + 9 = 12.", "Tom has 4, and Ann 8. Together they have 12."),
                *("#### 12", "\\boxed{2^2 \\cdot 3}", "In 2019 the value was 12.", "$12", "24/2"),
                *("Answer: 12\nCheck: 12 - 9 = 3", "1. Count 3 rows.\n2. Multiply by 4.\nSo 12."),
                "\uff11\uff12",
            ],
            [
                *("12 or 13", "11, 12, 13", "Maybe 11. Maybe 12.", "It is not 12.", "-12", "120"),
                *("between 12 and 14", "10-12", "1.2", "12:30", "12/05/2020", "\\sqrt{12}", "12x"),
                *("12 + 3 = 15", "12 million", "B12", "12^2", "11\n12", "I first got 12, so 14."),
                *("The answer is 12, or perhaps 13.", "minus twelve", "2^{12}", "12π"),
            ],
            "",
        ),
        ("3", ["I see 2 dogs and 3 cats.", "图中有三只猫"], ["3 dogs and 2 cats", "3.4"], "cats?"),
        ("45", ["2019 had 45."], ["In 2019, 54."], "How many in 2019?"),
        ("0", ["There are no cats.", "None.", "zero"], ["0.4", "I do not know."], ""),
        ("1", ["One.", "There is one cat."], ["The red one.", "3/4"], ""),
        ("3.14", ["3.14159", "3,14", "22/7"], ["3.1", "3.15", "-3.14", "314"], ""),
        ("1/3", ["0.333", "\\frac13", "33.3%", "⅓"], ["0.3", "1", "3"], ""),
        ("3.5", ["3 1/2", "3½", "3\\frac{1}{2}"], ["31/2"], ""),
        ("50%", ["0.5", "50", "fifty percent", "half"], ["0.5%", "5%"], ""),
        ("1200000", ["1.2 million", "1.200.000", "12,00,000", "1.2e6", "120万"], ["1.2"], ""),
        ("1234.5", ["1.234,50 €", "1 234,5", "1'234.50", "USD 1,234.50"], ["1,234"], ""),
        ("45.3", ["It was 45.3 million."], ["45 million"], ""),
        ("12 kg", ["12", "It weighs 12 kilograms."], ["13 kg"], ""),
        ("5 March", ["It was on 5 March."], ["5 April"], ""),
        ("2020-01-05", ["It is 2020-01-05."], ["2020-05-01"], ""),
        ("04109", ["The code is 04109."], ["4109"], ""),
        (
            "Lisbon",
            [
                *("The capital is Lisbon.", "Lisbon, Portugal", "It is Lisbon, not Porto."),
                *("Not Porto but Lisbon", "Lisbon is the capital and largest city.", '"lisbon"'),
                *("Porto is big.\nAnswer: Lisbon", "There is no doubt that it is Lisbon."),
            ],
            [
                *("Lisbon or Porto", "Porto or Lisbon", "It is not Lisbon.", "Lisbon/Porto"),
                *("Porto, Faro, Lisbon", "Lisbon, Porto, Faro", "Porto, Lisbon, Faro", "Lisbonne"),
                *("Lisbon is big. The answer is Porto.", "Lisbon? No, Porto.", "Lisbon and Porto"),
                *("Porto rather than Lisbon", "I don't think it's Lisbon", "Lisbon is incorrect."),
            ],
            "",
        ),
        (
            "positive",
            [
                "The review is positive.",
                "Positive. It has nothing negative.",
                "Not negative: positive",
            ],
            ["It is negative, with a positive start.", "not very positive", "positive, negative"],
            "Is this review positive or negative?",
        ),
        ("the Eiffel Tower", ["It is Eiffel  tower."], ["a tower"], ""),
        ("It is red.", ["red", "The car is red."], ["It is blue."], ""),
        ("42", ["It is 42, up from 40."], ["less than 42", "I count 42... no, 43."], ""),
        ("t-shirt", ["A T shirt."], ["shirt"], ""),
        ("toxic", ["It is toxic."], ["non-toxic", "not_toxic"], ""),
        ("C++", ["It is written in C++."], ["C"], ""),
        ("北京", ["首都是北京。"], ["不是北京", "北京或上海"], ""),
        ("दिल्ली", ["राजधानी दिल्ली है।"], ["दिल"], ""),
        (
            "yes",
            [
                "Yeah.",
                "True",
                "There is a dog on the mat.",
                "I see a dog, so yes.",
                "是的\uff0c有。",
            ],
            ["Yes and no.", "There is a cat.", "Is there a dog?", "Maybe.", "That is not true."],
            "Is there a dog in the image?",
        ),
        (
            "No, there is none.",
            ["There isn't a dog.", "No there is not", "False", "**Answer:** no"],
            ["I do not know.", "I'm not sure.", "Yes, no doubt.", "yes or no"],
            "Is there a dog in the image?",
        ),
        (
            "\\frac{\\sqrt{2}}{2}",
            ["So it is $\\frac{1}{\\sqrt{2}}$.", "\\boxed{\\dfrac{\\sqrt2}{2}}", "√2/2"],
            ["$\\sqrt{2}$", "$1$ or $\\frac{\\sqrt{2}}{2}$", "2"],
            "",
        ),
        ("x^2 + 2x + 1", ["The answer is (x+1)^2."], ["x^2 + 2x", "x^2 + 2x + 1 + y"], ""),
        (
            '{"a": [1, 2]}',
            ['Here: {"a": [1.0, 2]}.'],
            ['{"a": [2, 1]}', '{"a": [1, 2], "b": 0}'],
            "",
        ),
        ("4 and 5 make 9.\n#### 9", ["It is 9."], ["4 and 5"], ""),
        ("A, C", ["C and A", "Answer: A, C"], ["A", "A, B, C"], VEHICLES),
        ("A", ["The answer is A given its trailer.", "a"], ["A ferry.", "A boat"], VEHICLES),
    ],
)
def test_content_is_right_whatever_its_form(reference, right, wrong, question):
    assert not wrongly_scored("correct", reference, right, wrong, question)


@pytest.mark.parametrize(
    ("metric", "reference", "right", "wrong"),
    [
        ("boxed", "2", ["\\boxed{x = 2}", "\\fbox{2}", "\\boxed{2^\\circ}"], ["\\boxed{2x}"]),
        ("boxed", "2", ["\\boxed{\\sqrt{4}}"], ["\\boxed{2\\pi}", "\\boxed{2 \\text{ or } 3}"]),
        ("boxed", "listen", ["\\boxed{\\textbf{Listen}}"], ["\\boxed{silent}"]),
        ("boxed", "\\{1,2\\}", ["\\boxed{\\{2, 1\\}}"], ["\\boxed{1.2}"]),
        ("boxed", "(1,2)", ["\\boxed{( 1 , 2 )}"], ["\\boxed{(2,1)}", "\\boxed{1.2}"]),
        ("boxed", "0.5", ["\\boxed{\\frac12}", "\\boxed{50\\%}"], ["\\boxed{0.51}"]),
        ("numeric", "100", ["The total is about 103 kg.", "1e2"], ["99 or 200", "not 100", "106"]),
        ("contains", "5", ["Five.", "3-5", "- 5", "It is $5.00"], ["5:30", "1.5.2", "-$5", "15"]),
        ("boxed", "B", ["\\boxed{\\text{(B)}}"], ["\\boxed{(C)}"]),
        ("contains", "20 °C", ["It is 20°C."], ["It is 120 °C."]),
        ("contains", "서울", ["수도는 서울입니다"], ["부산"]),
        ("contains", "cat", ["这是cat。", "_cat_"], ["cats", "cat_food"]),
        ("yes_no", "False", ["The claim is false.", "0", "No"], ["True.", "I cannot tell."]),
        ("exact", "Lisbon", ["◁think▷x◁/think▷Lisbon"], ["**Lisbon**", "It is Lisbon."]),
        (
            "iou",
            "[10, 20, 30, 40]",
            ["xmin=10 xmax=30 ymin=20 ymax=40", "[10 20 30 40]", "[0,0,1,1]? Answer: 10,20,30,40"],
            ["[20, 10, 40, 30]"],
        ),
    ],
)
def test_other_spellings(metric, reference, right, wrong):
    assert not wrongly_scored(metric, reference, right, wrong)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('Sure:\n```json\n{"items": [{"n": "tea"}], "total":"$3.50", "zip": "01"}\n```', 1),
        ('{"total": 3.5, "zip": 1, "items": [{"n": "Tea"}]}', 2 / 3),
        ('{"total": 3.5}', 1 / 2),
        ('{"total": 3.5, "zip": "01", "items": [{"n": "Tea"}, {"n": "Bun"}]}', 6 / 7),
        ('In the form {"total": ...} it is {"total": 35e-1}.', 1 / 2),
        ("{}", 0),
        ('{"items": [{"n": "Tea"}], "total": 3', None),
        ("total: 3.5", None),
    ],
)
def test_fields_is_f1_over_leaves(answer, expected):
    reference = '{"total": 3.5, "zip": "01", "items": [{"n": "Tea"}]}'
    assert score("fields", reference, answer) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("references", "metric"),
    [
        (['{"a": 1}', '```json\n[{"a": 2}]\n```', "[]"], "fields"),
        (['{"a": 1}', "none"], "correct"),
        (["red", "12", "New York", "北京", "It is a small red car.", "a b c d e f g"], "correct"),
        (["First add 4 and 5, which gives 9 in all.\n#### 9"], "correct"),
        (["<think>Let me look at this for a while.</think>B"], "correct"),
        (
            ["Yes, there is a dog on the mat by the door.", "C. It floats on the water there"],
            "correct",
        ),
        (["A man rides a horse along the beach.", "Two dogs."], "rouge_l"),
        (["一个男人在海边骑着一匹棕色的马。"], "rouge_l"),
        (["[1, 2, 30, 40]", '[{"bbox_2d": [5, 5, 9, 9], "label": "cat"}]'], "iou"),
    ],
)
def test_the_references_choose_the_metric(references, metric):
    assert metric_for(references, has_images=True) == metric


def test_rouge_l_gives_rouge_scores_figures_in_english_and_reads_other_scripts():
    reference = "The cat's on the mat, and 2 dogs sit by the door."
    answers = "Two dogs sit on the mat by the CAT.", "door the by", "...", reference
    found = [score("rouge_l", reference, answer) for answer in answers]
    assert found == pytest.approx([10 / 22, 4 / 16, 0, 1])
    assert score("rouge_l", "猫在垫子上。", "狗在垫子上") == pytest.approx(0.8)
    assert score("rouge_l", "Кошка спит дома", "кошка ест дома") == pytest.approx(2 / 3)
    assert score("rouge_l", "बिल्ली सो रही", "बिल्ली खा रही") == pytest.approx(2 / 3)


def test_chrf_and_cer():
    assert RULES["chrf"]("abc", ["xyz", "abc"], "") == 1 > RULES["chrf"]("abd", ["abc"], "") > 0
    assert [RULES["cer"](text, ["abcd"], "") for text in ("abcd", "abd", "x" * 9)] == [0, 0.25, 1]


def test_an_error_rate_is_turned_round_as_a_reward():
    rewards = [score("cer", "abcd", text) or 0 for text in ("abcd", "abd", "<think>abcd")]
    assert rewards == [1, 0.75, 0]


def test_a_formula_that_cannot_be_computed_is_wrong_also_off_the_main_thread():
    answers = "\\boxed{9^{9^{9^9}}}", "\\boxed{\\sqrt{9}}"
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(lambda text: score("boxed", "3", text), answers)) == [0, 1]


@pytest.mark.parametrize(
    "unit",
    [
        " ",
        "1",
        "1,",
        "1 ",
        "A ",
        "B, ",
        "not ",
        "{",
        '{"a":',
        "\\boxed{",
        "$",
        "\\(",
        "answer: ",
        "[",
    ],
)
def test_time_is_linear_in_a_degenerate_answers_length(unit):
    references = {"fields": ['{"a": 1}'], "iou": ["[1, 2, 3, 4]"], "yes_no": ["true"]}
    references |= {"correct": ["B", "12", "yes", "not a", "x^2", '{"a": 1}'], "choice": ["B"]}
    for metric in RULES:
        for reference in references.get(metric, ["12"]):
            score(metric, reference, "x")
            began = time.process_time()
            score(metric, reference, f"x {unit * (50_000 // len(unit))} x", VEHICLES)
            assert time.process_time() - began < 2, (metric, reference)
