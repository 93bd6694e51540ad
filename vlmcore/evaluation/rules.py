"""The built-in metrics. Each gives an answer a score from 0 to 1, or None if it cannot be parsed.

Answers and references come without their reasoning. A rule raises `RowError` for a reference that
it cannot score any answer by.
"""

import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from statistics import fmean

from rapidfuzz.distance import Indel, Levenshtein

from vlmcore.data.values import quoted, to_flag
from vlmcore.errors import RowError
from vlmcore.evaluation import formulas
from vlmcore.evaluation.choices import letters_in, options_in, polarity_of
from vlmcore.evaluation.content import correct, is_short, numbers_given
from vlmcore.evaluation.fields import Match, json_in, match, whole_json
from vlmcore.evaluation.mentions import occurrences
from vlmcore.evaluation.numerals import number_in
from vlmcore.evaluation.parsing import (
    box_in,
    boxed_in,
    final_part,
    normal,
    plain,
    reply_in,
    words_of,
)

VERSION = 2
"""In the key of whatever a rule rewarded. Raise it when any answer would get another score."""

Rule = Callable[[str, Sequence[str], str], float | None]
"""Takes the answer, the references and the question."""

_TOLERANCE = Fraction(1, 20)
_MOSTLY = 0.75
_EXACT = Fraction(1, 10**5)  # how near a decimal must be to a fraction
_NUMBER_WORDS = {"none": "0"} | {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
}


def exact(answer: str, references: Sequence[str], _question: str) -> float:
    return normal(answer) in map(normal, references)


def numeric(answer: str, references: Sequence[str], question: str) -> float:
    wanted = list(filter(None, (number_in(final_part(own).text) for own in references)))
    given = numbers_given(answer, question) if wanted else ()
    is_close = any(number.is_within(_TOLERANCE, own) for number in given for own in wanted)
    return (is_close and len(given) == 1) or exact(answer, references, question)


def boxed(answer: str, references: Sequence[str], _question: str) -> float | None:
    if (given := boxed_in(answer)) is None:
        return None
    return any(_is_equal(given, boxed_in(own) or final_part(own).text) for own in references)


def has_boxed(answer: str, _references: Sequence[str], _question: str) -> float:
    return boxed_in(answer) is not None


def contains(answer: str, references: Sequence[str], _question: str) -> float:
    return any(any(occurrences(plain(answer), reference)) for reference in references)


def relaxed(answer: str, references: Sequence[str], _question: str) -> float:
    """ChartQA's (Masry et al., arXiv 2203.10244), in which even a final full stop counts."""

    def number(text: str) -> float | None:
        try:
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    return any(
        _is_close(number(answer), number(wanted) or None) or answer.lower() == wanted.lower()
        for wanted in references
    )


def anls(answer: str, references: Sequence[str], _question: str) -> float:
    """DocVQA's (Biten et al., arXiv 1905.13648)."""
    given, *wanted = (" ".join(text.lower().split()) for text in (answer, *references))
    best = max(Levenshtein.normalized_similarity(given, text) for text in wanted)
    return best if best >= 0.5 else 0.0


def vqa(answer: str, references: Sequence[str], _question: str) -> float:
    """Antol et al.'s (arXiv 1505.00468). One reference stands for ten that agree."""
    agrees = [_as_in_vqa(answer) == _as_in_vqa(reference) for reference in references]
    if len(agrees) == 1:
        return agrees[0]
    return round(fmean(min(1, (sum(agrees) - left_out) / 3) for left_out in agrees), 12)


def yes_no(answer: str, references: Sequence[str], _question: str) -> float | None:
    wanted = is_yes(references[0])
    return None if (given := says_yes(answer, references[0])) is None else given == wanted


def choice(answer: str, references: Sequence[str], question: str) -> float | None:
    options = options_in(question)
    if not any(wanted := [letters_in(reference, options) for reference in references]):
        raise RowError(
            f"its answer {quoted(references[0])} is neither the letter nor the text of one of its "
            "question's options"
        )
    given = letters_in(answer, options)
    return given in wanted if 0 < len(given) <= max(map(len, wanted)) else None


def iou(answer: str, references: Sequence[str], _question: str) -> float | None:
    if not (wanted := list(filter(None, map(box_in, references)))):
        raise RowError(f"its answer {quoted(references[0])} is not a box, as in [x1, y1, x2, y2]")
    if (given := box_in(final_part(answer).text) or box_in(answer)) is None:
        return None
    return any(_overlap(given, box) >= 0.5 for box in wanted)


def fields(answer: str, references: Sequence[str], _question: str) -> float | None:
    """F1 over the leaves of a JSON answer."""
    found = best_match(answer, references)
    return found.f1 if found.given else None


def rouge_l(answer: str, references: Sequence[str], _question: str) -> float:
    """The F-measure of Lin (2004).

    `Indel`'s similarity is 2 LCS / (m + n), for which rouge-score takes seconds on a long answer.
    """
    given, *wanted = map(words_of, (answer, *references))
    return max(Indel.normalized_similarity(given, own) for own in wanted) if given else 0.0


def chrf(answer: str, references: Sequence[str], _question: str) -> float:
    """Popović's (2015), as sacreBLEU gives it for one sentence."""
    from sacrebleu import sentence_chrf

    return sentence_chrf(answer, references).score / 100


def cer(answer: str, references: Sequence[str], _question: str) -> float:
    """The character error rate, up to 1, so that one answer that runs on outweighs no others."""
    import jiwer

    return min(1.0, *(jiwer.cer(reference, answer) for reference in references))


RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (
        *(correct, fields, exact, boxed, numeric, contains, relaxed, anls, vqa, yes_no, choice),
        *(iou, rouge_l, chrf, cer, has_boxed),
    )
}


def metric_for(references: Sequence[str], has_images: bool) -> str:
    """The metric that suits a set's references, one for each row."""
    replies = [reply_in(text) or text for text in references]
    documents = list(map(whole_json, replies))
    if has_images and all(map(_is_one_box, replies)):
        return "iou"
    if all(isinstance(own, dict | list) for own in documents):
        return "fields"
    pairs = zip(replies, documents, strict=True)
    short = fmean(own is not None or is_short(reply) for reply, own in pairs)
    return "correct" if short >= _MOSTLY else "rouge_l"


def best_match(answer: str, references: Sequence[str]) -> Match:
    if not (wanted := [own for own in map(whole_json, references) if own is not None]):
        raise RowError(f"its answer {quoted(references[0])} is not a JSON object or list")
    matches = (match(json_in(answer, type(own)), own) for own in wanted)
    return max(matches, key=lambda found: found.f1)


def says_yes(answer: str, reference: str) -> bool | None:
    """As POPE reads it (Li et al., arXiv 2305.10355), which knows no true and false."""
    if (flag := to_flag(normal(answer).strip("*"))) is not None:
        return flag
    if to_flag(normal(reference)) is not None:
        return polarity_of(answer)
    first_sentence = re.split(r"[.!?]", answer, maxsplit=1)[0]
    return not re.search(r"\bnot?\b", first_sentence, re.IGNORECASE) if answer.strip() else None


def is_yes(reference: str) -> bool:
    text = normal(reference)
    flag = {"yes": True, "no": False}.get(re.split(r"\W", text)[0], to_flag(text))
    if flag is None:
        raise RowError(f"its answer {quoted(reference)} is neither yes nor no")
    return flag


def _is_close(given: float | None, wanted: float | None) -> bool:
    if given is None or wanted is None:
        return False
    gap, allowed = abs(given - wanted), float(_TOLERANCE) * abs(wanted)
    return gap <= allowed or math.isclose(gap, allowed)


def _is_equal(given: str, wanted: str) -> bool:
    """As text, as numbers or as formulas."""
    texts = [re.sub(r"^\((\w)\)$", r"\1", plain(text).strip("$")) for text in (given, wanted)]
    if normal(texts[0]) == normal(texts[1]):
        return True
    one, other = map(number_in, texts)
    if one and other:
        is_alike = one.unit == other.unit or one.has_plain_unit or other.has_plain_unit
        return is_alike and (one.equals(other) or (not other.step and one.is_within(_EXACT, other)))
    are_formulas = all(number_in(text) or formulas.is_formula(text) for text in texts)
    return are_formulas and formulas.are_equal(wanted.strip("$"), given)


def _as_in_vqa(text: str) -> str:
    """Without case, punctuation and articles, and with small numbers as digits."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|(?<=n)'(?=t\b)|'(?=(ve|re|d|ll)\b)", "", text.lower())
    words = re.sub(r"[;/\[\]\"{}()=+\\_\-><@`,?!]", " ", text).split()
    return " ".join(_NUMBER_WORDS.get(w, w) for w in words if w not in ("a", "an", "the"))


def _is_one_box(reference: str) -> bool:
    box, numbers = box_in(reference), re.findall(r"(?<![\w.])\d[\d.]*", reference)
    return bool(box and len(numbers) == 4 and box[0] < box[2] and box[1] < box[3])


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    def area(box: Sequence[float]) -> float:
        return max(0, box[2] - box[0]) * max(0, box[3] - box[1])

    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    return shared and shared / (area(one) + area(other) - shared)
