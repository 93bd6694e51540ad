"""The metric `correct`: right in content, whatever the form. The reference's kind says how."""

from collections.abc import Sequence

import regex

from vlmcore.evaluation import fields, formulas
from vlmcore.evaluation.choices import letters_in, options_in, polarity_of
from vlmcore.evaluation.mentions import (
    Claim,
    Mention,
    affirmed,
    answer_among,
    in_last_sentence,
    occurrences,
    without_article,
)
from vlmcore.evaluation.numerals import Number, is_code, number_in, numbers_in
from vlmcore.evaluation.parsing import MARKUP, UNSPACED, Final, final_part, normal, plain, words_of

_POLAR = regex.compile(r"(?i)\W{0,4}(?:yes|no|true|false)(?:\W{0,4}$|[,.!]\s)")
_LETTERS = regex.compile(r"\(?[A-Z]\)?\.?")
_OPTION = regex.compile(r"\(?[A-Z][.)] ")
_IT_IS = regex.compile(r"(?i)^(?:it(?: is|'s| was)|(?:this|that|there|they) (?:is|are)) (?=\S)")
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_MOST_WORDS = 5
_PRONOUN = regex.compile(r"(?i)(?<=\b(?:the|this|that|which|no|each|any)(?: \w{1,12})? )one\b")
_NO_THINGS = regex.compile(r"(?i)(?<=\b(?:is|are|has|have|see|shows) )no(?= \w)")
_MATH = regex.compile(r"\$\$?([^$]{1,1000})\$|\\[(\[](.{1,1000}?)\\[)\]]", regex.DOTALL)
_UNSOLVED = regex.compile(r"[^=\\^√+]*+[\\^√+][^=]*+")
_LEAD_IN = regex.compile(r"\b(?:is|are|equals|gives|get)\b:?|:\s")
_SENTENCE_END = regex.compile(r"(?<=\w\w\W?)[.!]\s|[。\n]")
_EITHER = regex.compile(r"(\w{1,30}+)(?:, (\w{1,30}+))*+,? or (?:an? |the )?(\w{1,30}+)")
_ITEM = r"(?:an? |the )?[\w'-]{1,30}"
_END = rf"{MARKUP}{{0,4}}(?:[.!\n]|$)"
_LIST_GOES_ON = regex.compile(
    rf"(?i){MARKUP}{{0,4}}(?:[,.]? ?\(?(?:or|maybe|perhaps|possibly)\b|/\w|[、或]|还是"
    rf"|,? and {_ITEM}{_END}|, {_ITEM}(?:, | or | and ){_ITEM}(?:,|{_END}))"
)
_LIST_BEFORE = regex.compile(
    rf"(?i)(?<=(?:\bor(?: maybe| perhaps| possibly| it is| it's)?|, (?:maybe|perhaps|possibly)|\w/"
    rf"|[、或]|或者|还是|(?:^|, ){_ITEM}, {_ITEM},)(?: an?| the)?{MARKUP}{{0,4}})"
    rf"|(?<=\w,? and (?:an? |the )?)(?={_ITEM}{_END})|(?<=^{_ITEM}, )(?={_ITEM}, )"
)


def correct(answer: str, references: Sequence[str], question: str) -> float | None:
    """None if the answer has nothing of the references' kind."""
    if not answer:
        return None
    found = [_is_right(answer, reference, question) for reference in references]
    return None if all(own is None for own in found) else any(found)


def numbers_given(reply: str, question: str) -> frozenset[Number]:
    """The number that a reply gives as its answer, or all between which it does not settle."""
    final = final_part(reply)
    text = _NO_THINGS.sub("zero", plain(final.text))
    found = [Mention(*x) for x in numbers_in(text) if not _PRONOUN.match(text, x[0])]
    asked, words = {x[2] for x in numbers_in(plain(question))}, set(words_of(question))

    def counts_what_is_asked(claim: Claim) -> bool:
        return any(
            len(x) > 3 and x in words for x in words_of(text[claim.end : claim.end + 30])[:1]
        )

    return answer_among(
        Final(text, final.is_stated),
        found,
        *([in_last_sentence(text, found)] if "=" in text else []),
        lambda claim: not claim.values <= asked,
        lambda claim: (
            not all(number.is_word for number in claim.values) or counts_what_is_asked(claim)
        ),
        counts_what_is_asked,
    )


def short_form(reference: str) -> str:
    """What an answer must say: "red" for "It is red." and for a working that ends on it."""
    final = final_part(reference)
    short = _SENTENCE_END.split(final.text, maxsplit=1)[0] if final.is_stated else final.text
    return _IT_IS.sub("", short).strip("*` ")


def is_short(reference: str) -> bool:
    """Whether a right answer can be told by what it says, as a caption cannot."""
    short = short_form(reference)
    words = sum(0.5 if _UNSPACED.match(word) else 1 for word in words_of(short))
    is_formula = formulas.is_formula(plain(short))
    return words <= _MOST_WORDS or is_formula or bool(_POLAR.match(short) or _OPTION.match(short))


def _is_right(answer: str, reference: str, question: str) -> bool | None:
    if normal(answer) == normal(reference):
        return True
    if (wanted := fields.whole_json(reference)) is not None:
        if (given := fields.json_in(answer, type(wanted))) is not None:
            return fields.match(given, wanted).f1 == 1
        if isinstance(wanted, dict):
            return None
    options = options_in(question)
    short = short_form(reference)
    if (options or _LETTERS.fullmatch(short)) and (letters := letters_in(reference, options)):
        return chosen == letters if (chosen := letters_in(answer, options)) else None
    if _POLAR.match(short):
        said = polarity_of(answer, question)
        return None if said is None else said == polarity_of(short[:5].rstrip(", "))
    if (number := number_in(short)) and not is_code(short):
        if number.has_plain_unit and not (number.is_word and number.unit):
            return _gives_number(answer, number, short, question)
        if (bare := number_in(final_part(answer).text)) and not bare.unit:
            return bare == number  # 3 for "3 cats", which "3 dogs" is not
    elif formulas.is_formula(plain(short)):
        return _gives_formula(answer, short)
    return _gives_text(answer, short, question)


def _gives_number(answer: str, wanted: Number, spelled: str, question: str) -> bool | None:
    text = plain(final_part(answer).text)
    is_unsolved = formulas.is_formula(text) and _UNSOLVED.fullmatch(text) and not number_in(text)
    if is_unsolved or not (given := numbers_given(answer, question)):
        return _gives_formula(answer, spelled) or None
    number, *others = given
    # In "45.3 million" for 45.3, the scale is the unit that the figure is given in.
    if wanted.scale == 1 and (wanted.value.denominator > 1 or "illions" in question):
        number = number if number.rounds_to(wanted) else number.at(wanted.scale)
    return not others and number.rounds_to(wanted)


def _gives_formula(answer: str, wanted: str) -> bool:
    text = final_part(answer).text
    if spans := _MATH.findall(text):
        if regex.search(r"[$)\]],? or |\bnot \W{1,2}", text):
            return False
        text = "".join(spans[-1])
    else:
        text = _LEAD_IN.split(_SENTENCE_END.split(text.rstrip(". "))[-1])[-1]
    text, wanted = (own.strip("*`$. ") for own in (text, wanted))
    if normal(text) == normal(wanted):
        return True
    is_math = formulas.is_formula(plain(text)) or number_in(text)
    return (
        bool(is_math)
        and not regex.search(r"\b(?:or|not)\b", text)
        and formulas.are_equal(wanted, text)
    )


def _gives_text(answer: str, wanted: str, question: str) -> bool:
    """Its rivals are those that the question offers, and whatever is listed beside it."""
    final = final_part(answer)
    text = plain(final.text)
    text = _SENTENCE_END.split(text, maxsplit=1)[0] if final.is_stated else text
    wanted = without_article(normal(plain(wanted)).strip("!\"'"))
    rivals = {
        word
        for found in _EITHER.finditer(normal(question))
        if wanted in (offered := [*found.captures(1), *found.captures(2), found[3]])
        for word in offered
    }
    mentions = [Mention(*span, x) for x in rivals | {wanted} for span in occurrences(text, x)]
    if answer_among(Final(text, final.is_stated), mentions) != {wanted}:
        return False
    return any(
        claim.values == {wanted}
        and not (_LIST_BEFORE.match(text, claim.start) or _LIST_GOES_ON.match(text, claim.end))
        for claim in affirmed(text, mentions)
    )
