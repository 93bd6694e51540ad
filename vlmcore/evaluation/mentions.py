"""Which of the candidates that a reply mentions it gives as its answer.

The choice never looks at the reference, so that no reply is right for two different ones.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from vlmcore.evaluation.numerals import is_code, number_in, numbers_in
from vlmcore.evaluation.parsing import LETTER, MARKUP, Final, normal, plain

_MOST = 50  # mentions that are read at each end of a reply
_OPEN = r"""[\s*_`"'$(\[]{0,6}"""
_CLOSE = r"""[ *_`"'$)\]]{0,6}"""
_HEDGE = r"(?:maybe|perhaps|possibly|(?:it |there )?(?:could|might|may)(?: also| well)? be)"
_FILLER = (
    "a|an|the|be|in|at|on|of|to|any|option|choice|answer|think|believe|say|sure|it|it's|that|this"
    "|there|is|are|was|really|very|so|too|quite|exactly|actually|entirely|equal|see|show|have"
    "|contain|seem|appear|look|like|called|located|considered|choose|pick|review|es|la|el"
)
_NOT = (
    r"(?:\b(?:not|cannot|never|neither|nor|rather than|instead of|other than|unlike|except|without"
    r"|anything but|(?:less|more|fewer|greater) than"
    r"|thought|rules? out|eliminate|nicht|keine?|pas|não|не|no(?= \w))|n't)"
)


def _before(pattern: str) -> Callable[[str, int], Any]:
    return regex.compile(rf"(?i)(?<={pattern})").match


def _after(pattern: str) -> Callable[[str, int], Any]:
    return regex.compile(rf"(?i){pattern}").match


_DENIED = _before(rf"(?:{_NOT}(?:{MARKUP}{{1,3}}(?:{_FILLER})){{0,6}}|\bnon-|不[是选選]?|≠){_OPEN}")
_REFUTED = _after(
    rf"{_CLOSE}(?:\([^()]{{1,40}}\) ?)?(?:\?(?=\s+\S)|ではな|ではあり|不对|错误|是错"
    r"|(?:is|are|was|would be|seems|[-:])(?: \w{2,12}ly| also| both| all)? "
    r"(?:wrong|incorrect|impossible|unlikely|ruled out|no(?! \w)"
    r"|an?(?: \w{2,12})? (?:distractor|trap|mistake))"
    r"|(?:is|are|was|does|do|can|would)(?: ?not|n?'t) "
    r"(?:the|it|right|correct|true|possible|valid|likely|an option|fit|match|work|be)\b)"
)
_CONFIRMED = _after(
    rf"{_CLOSE}(?:(?:is|seems|must be)(?: the| my)? (?:correct|right|best|answer|pick|choice)"
    r"|fits|matches)\b"
)
_HEDGED = _before(rf"\b{_HEDGE}(?: an?| the)?{_OPEN}")
_ASSERTED = _before(
    r"(?:\b(?:is|are|was|were|be|has|have|equals|makes|gives|gets?|choose|pick|select"
    r"|go with|es|ist|est)"
    rf"|'s|[=≈是为选選有])(?: (?:an?|the|option|about|around|approximately|exactly))?:?{_OPEN}"
)
_IN_SENTENCE = r"(?:[^.!?。\n]|\.(?=\d)){0,150}"
_CONCLUDED = _before(
    r"(?:\b(?:so|therefore|thus|hence|finally|overall|in conclusion|together|altogether|total)\b"
    rf"|所以|因此){_IN_SENTENCE}"
)
_ASIDE = _before(
    rf"\b(?:because|since|whereas|while)\b[^,.\n]{{0,150}}|\w {MARKUP}?\([^()]{{0,80}}"
)
_BOLD = _before(r"(?<![\w*.:])\*\*[^*\n]{0,20}")
_STARTS = _before(rf"(?:^|[.!?]\s|[。\n]){_OPEN}")
_ENDS = _after(rf"{_CLOSE}(?:[.!,:;)](?!\w)|[。\n]|- |$)")
_LEADS = regex.compile(r"[^\w\n]{0,9}(?:[^\W\d]{1,15}[^\w\n.]{1,4}){0,4}")
_COMPUTED = _after(r"[^\n.,;=]{0,60}=")
_SENTENCE_END = regex.compile(r"[.!?]\s|[。\n]")
_LISTED = regex.compile(
    rf"(?i)(?:(?: \w{{1,20}}){{0,2}}\W{{1,6}}(?:or|{_HEDGE})"
    rf"|{_CLOSE}(?:[,、/&或和-]|或者|还是|,? ?(?:and|to)))"
    rf"(?:[ ,]{{1,2}}(?:{_HEDGE}|also|even|options?|an?|the))*+(?:(?!\n){_OPEN})"
)
_HAS_VERB = _after(rf"{_CLOSE}(?:is|are|was|has|have|does|would|can)(?:n't|not)?\b")


class Mention(NamedTuple):
    """Where a reply names a candidate."""

    start: int
    end: int
    value: Hashable


class Claim(NamedTuple):
    """One mention, or a list of them as in "A, B or C"."""

    start: int
    end: int
    values: frozenset[Any]


def answer_among(
    final: Final, mentions: Iterable[Mention], *preferred: Callable[[Claim], Any]
) -> frozenset[Any]:
    """The values that it gives: none if it denies them all, and several if it does not settle.

    `preferred` tells what else makes a claim more likely the answer than others.
    """
    text, claims = final.text, affirmed(final.text, mentions)
    leads = claims and final.is_stated and _LEADS.fullmatch(text, 0, claims[0].start)
    if leads and not _COMPUTED(text, claims[0].end):
        return claims[0].values
    signs: tuple[Callable[[Claim], Any], ...] = (
        lambda claim: _CONFIRMED(text, claim.end),
        lambda claim: _CONCLUDED(text, claim.start) and not _ASIDE(text, claim.start),
        lambda claim: _BOLD(text, claim.start),
        lambda claim: _STARTS(text, claim.start) and _ENDS(text, claim.end),
        lambda claim: not _ASIDE(text, claim.start),
        *preferred,
        lambda claim: _ASSERTED(text, claim.start),
        lambda claim: not _COMPUTED(text, claim.end),
    )
    for sign in () if claims and _HEDGED(text, claims[-1].start) else signs:
        claims = [*filter(sign, claims)] or claims
    return frozenset(value for claim in claims for value in claim.values)


def affirmed(text: str, mentions: Iterable[Mention]) -> list[Claim]:
    """Those that are denied neither where they stand nor later."""
    found = sorted(mentions, key=lambda mention: mention.start)
    del found[_MOST:-_MOST]
    claims: list[Claim] = []
    for start, end, value in found:
        between = claims and _LISTED.fullmatch(text, claims[-1].end, start)
        if between and not ("," in between[0] and _HAS_VERB(text, end)):
            claims[-1] = Claim(claims[-1].start, end, claims[-1].values | {value})
        else:
            claims.append(Claim(start, end, frozenset([value])))
    kept: list[Claim] = []
    for claim in claims:
        if is_denied(text, claim.start, claim.end):
            kept = [earlier for earlier in kept if not earlier.values <= claim.values]
        else:
            kept.append(claim)
    return kept


def is_denied(text: str, start: int, end: int) -> bool:
    return bool(_DENIED(text, start) or _REFUTED(text, end))


def in_last_sentence(text: str, mentions: Sequence[Mention]) -> Callable[[Claim], bool]:
    """Of the sentences that have a mention."""
    return lambda claim: (
        not _SENTENCE_END.search(text, claim.end, max(claim.end, mentions[-1].start))
    )


def occurrences(text: str, phrase: str) -> Iterator[tuple[int, int]]:
    """Where a `plain` text has the phrase as whole words, or the same number in any spelling."""
    number = number_in(phrase)
    if number and not number.unit and not number.is_word and not is_code(phrase):
        yield from ((start, end) for start, end, own in numbers_in(text) if own.equals(number))
    elif phrase := normal(plain(phrase)):
        yield from (found.span() for found in _pattern(phrase).finditer(text))


def without_article(phrase: str) -> str:
    return regex.sub(r"(?i)^(?:an?|the) (?=\w\w)", "", phrase)


@lru_cache(maxsize=4096)
def _pattern(phrase: str) -> regex.Pattern[str]:
    words = regex.split(rf"(?<={LETTER})-(?={LETTER})| |(?<=\d)(?={LETTER}|°)", phrase)
    is_open, is_closed = (regex.match(rf"{LETTER}|\d", phrase[at]) for at in (0, -1))
    before = rf"(?<!(?:{LETTER}|\d)_?)" * bool(is_open)
    before += r"(?<!\d[.,/:]|(?<!\w)-)" * phrase[0].isdigit()
    after = (
        rf"(?!_?(?:{LETTER}|\d)|\+\+|#)" * bool(is_closed) + r"(?![.,/:]\d)" * phrase[-1].isdigit()
    )
    between = r"(?:[\s*-]{1,9}|(?<=\d)(?!\d))"
    return regex.compile(f"(?fi){before}{between.join(map(regex.escape, words))}{after}")
