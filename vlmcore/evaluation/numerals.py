"""The one number parser: digits in any grouping, fractions, words, signs, scales and units."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from unicodedata import numeric

import regex

from vlmcore.evaluation.parsing import LETTER, UNSPACED, normal, plain

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_SCALES = {"%": -2, "percent": -2, "per cent": -2, "thousand": 3, "k": 3, "万": 4, "萬": 4}
_SCALES |= {"million": 6, "亿": 8, "億": 8, "billion": 9, "bn": 9, "trillion": 12}
_UNITS = r"""(?:[kcmµn]?m|[km]?g|m?l|m?s|h|hrs?|min|sec|ft|in|mi|lbs?|oz|mph|[km]?w|kwh|v|n|j|t|px
    |k?cal|[kmg]?hz|[kmgt]b|usd|eur|gbp|°\ ?[cf]?|dollars?|euros?|pounds?|cents?|degrees?
    |(?:kilo|centi|milli)?(?:gram|met(?:er|re)|lit(?:er|re))s?|miles?|feet|ton(?:ne)?s?|st|nd|rd|th
    |inch(?:es)?|(?:second|minute|hour|day|week|month|year|unit)s?)(?:\^?[23²³]|/[a-z]{1,3})?"""
_UNIT = regex.compile(rf"(?ix){_UNITS}(?!{LETTER})|\p{{Sc}}")

_WORD = "|".join(sorted([*_WORDS, "hundred"], key=len, reverse=True))
_HAN = "零一二两兩三四五六七八九十"
_NUMBER = regex.compile(
    rf"""(?ix)
    (?<!{LETTER}|\d|{LETTER}[-_]|\d[.,:/]|[√^]|\^-|[\^_\w}}]\{{-?|√\()
    (?P<minus>(?<![)%])-|minus\ |negative\ )? (?:\p{{Sc}}\ ?|usd|eur)? (?P<minus>(?<=\p{{Sc}})-)?
    (?: (?:(?P<whole>\d{{1,9}})\ ?)?
        (?: \\[dt]?frac\ ?(?|\{{(?P<over>-?\d{{1,30}})\}}|(?P<over>\d))
                          (?|\{{(?P<under>\d{{1,30}})\}}|(?P<under>\d))
          | (?<!\d)(?P<over>\d{{1,30}})\ ?[/\u2044]\ ?(?P<under>\d{{1,30}})
          | (?P<glyph>[¼-¾⅐-⅞]) )
      | (?> (?P<digits>[1-9]\d{{0,2}}(?:,\d\d){{0,5}}(?:[,'\ ]\d{{3}}(?!\d)){{1,20}})
            (?:[.,](?P<decimals>\d{{1,60}}))?
          | (?P<digits>\d{{1,3}}(?:\.\d{{3}}){{1,20}}(?=,\d)|\d{{1,3}}(?:\.\d{{3}}){{2,20}})
            (?:,(?P<decimals>\d{{1,60}}))?
          | (?P<digits>\d{{1,200}})(?:[.,](?P<decimals>\d{{1,60}}))?
          | \.(?P<decimals>\d{{1,60}}) )
        (?:e(?P<power>[-+]?\d{{1,3}})
          |\ ?(?:[x\u00d7*]|\\times|\\cdot)\ ?10\^\{{?(?P<power>-?\d{{1,3}})\}}?)?+
      | (?P<words>(?:{_WORD})(?:(?:[-\ ]|(?<=hundred)\ and\ )(?:{_WORD})\b){{0,4}}+|none|half)\b
      | (?<![{_HAN}百千第])(?P<glyph>[{_HAN}])(?![{_HAN}百千共些样般定])
    )
    (?!\d|[.,:/]\d|\ ?[\^√π]|\ ?\\(?:pi|sqrt)|[²³⁰-⁹])
    (?:\ ?(?P<scale>{"|".join(map(regex.escape, _SCALES))})(?!{LETTER}))?+
    (?:\ ?(?P<unit>(?!in\ ){_UNITS}(?!{LETTER})|\p{{Sc}}(?!\d))|(?!{LETTER}))"""
)
_BEFORE = regex.compile(r"(?i)[\s*_`$\"']{0,9}+(?:[a-z] ?= ?|≈ ?|\+|rs\.? ?|[a-z]{1,3}(?=\$))?")
_AFTER = regex.compile(
    rf"(?i)(?: {{0,3}}+(?!(?:pi|or|and|squared|cubed)\b)"
    rf"(?:{LETTER}{{2,30}}+|[{UNSPACED}]{{1,6}}+)){{0,3}}+"
    r"[\s*_`$\"'.。]{0,9}"
)
_MARKS = "*_`\"'$.。 "
_LONGEST = 400


@dataclass(frozen=True)
class Number:
    """A number as a text states it, with its precision and its unit."""

    value: Fraction  # with its scale: 12% is 0.12
    scale: Fraction = field(default=Fraction(1), compare=False)
    step: Fraction = field(default=Fraction(0), compare=False)  # its last digit's. 0 for a fraction
    unit: str = field(default="", compare=False)  # or whatever it counts, after `number_in`
    is_word: bool = field(default=False, compare=False)

    @property
    def has_plain_unit(self) -> bool:
        """Whether it has none, or a unit of measure or money."""
        return not self.unit or bool(_UNIT.fullmatch(self.unit))

    def beside(self, other: "Number") -> Iterator["Number"]:
        """Its readings in `other`'s terms. Where only one is a percentage, 12% is also 12."""
        yield self
        if {self.scale, other.scale} == {Fraction(1, 100), 1}:
            yield self.at(other.scale)

    def at(self, scale: Fraction) -> "Number":
        factor = scale / self.scale
        return replace(self, value=self.value * factor, scale=scale, step=self.step * factor)

    def equals(self, other: "Number") -> bool:
        return other in self.beside(other)

    def is_within(self, share: Fraction, wanted: "Number") -> bool:
        most = share * abs(wanted.value)
        return any(abs(own.value - wanted.value) <= most for own in self.beside(wanted))

    def rounds_to(self, wanted: "Number") -> bool:
        """At `wanted`'s precision, but 3.4 is not 3. A fraction may be given to two decimals."""
        for own in self.beside(wanted):
            step = wanted.step or (own.step if own.step <= Fraction(1, 100) else 0)
            most = step / 2 if step < wanted.scale else min(step / 2, abs(wanted.value) / 20)
            if -most <= abs(own.value) - abs(wanted.value) < most and own.value * wanted.value >= 0:
                return True
        return self.equals(wanted)


def numbers_in(text: str) -> Iterator[tuple[int, int, Number]]:
    """Where each number of a `plain` text starts and ends. None is part of a date or a name."""
    for found in _NUMBER.finditer(text):
        if number := _read(found):
            yield found.start(), found.end(), number


def number_in(text: str) -> Number | None:
    """If the text is one number, and at most what it measures or counts."""
    if len(text) > _LONGEST:
        return None
    text = plain(text)
    start = lead.end() if (lead := _BEFORE.match(text)) else 0
    found = _NUMBER.match(text := text[start:])
    if not found or not _AFTER.fullmatch(text, found.end()) or not (number := _read(found)):
        return None
    money = regex.search(r"\p{Sc}", found[0])
    unit = number.unit or (money[0] if money else "")
    return replace(number, unit=normal(f"{unit} {text[found.end() :].strip(_MARKS)}"))


def is_code(text: str) -> bool:
    """Whether digits are a name, such as the postcode 04109."""
    return bool(re.fullmatch(r"0\d+", normal(text)))


def _read(found: regex.Match[str]) -> Number | None:
    step, power = Fraction(0), Fraction(10) ** int(found["power"] or 0)
    if words := (found["words"] or "").lower():
        value, step = _from_words(words), Fraction(words != "half")
    elif found["glyph"] or found["under"]:
        if found["under"] and not int(found["under"]):
            return None
        value = int(found["whole"] or 0) + (
            Fraction(numeric(found["glyph"], 2)).limit_denominator(10)
            if found["glyph"]
            else Fraction(int(found["over"]), int(found["under"]))
        )
    else:
        decimals = found["decimals"] or ""
        step = power / 10 ** len(decimals)
        value = int(re.sub(r"\D", "", found["digits"] or "") + decimals) * step
    scale = Fraction(10) ** _SCALES.get((found["scale"] or "").lower(), 0)
    is_word = bool(words or (found["glyph"] or "").isalpha())
    value *= -scale if found["minus"] else scale
    return Number(value, scale, step * scale, found["unit"] or "", is_word)


def _from_words(words: str) -> Fraction:
    total = Fraction(words == "half", 2)
    for word in re.split(r"[- ]", words):
        total = (total or 1) * Fraction(100) if word == "hundred" else total + _WORDS.get(word, 0)
    return total
