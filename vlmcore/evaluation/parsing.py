"""An answer's text, from the outside in: its reply without reasoning, and the reply's final part.

Every pattern here and in the other rules is bounded or possessive, so time is linear in the length.
"""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import regex

# These scripts write no space between words, or (Hangul) none before a particle.
UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Hangul}"
)
LETTER = rf"[^\W\d_{UNSPACED}]"  # one that goes on a word
MARKUP = r"""[ \t*_`"'$]"""

_WORD = regex.compile(rf"[{UNSPACED}](?<!\W)\p{{M}}*+|[^\W_{UNSPACED}]++")
_THOUGHT = r"(?:think|thinking|thought|reasoning|seed:think)"
_OPENS_THOUGHT = regex.compile(rf"(?i)<{_THOUGHT}>|\[think\]|◁think▷|<\|channel\|>analysis")
_ENDS_THOUGHT = regex.compile(
    rf"(?i)</{_THOUGHT}>|\[/think\]|◁/think▷|<\|channel\|>final<\|message\|>"
)
_OPENS_ANSWER = regex.compile(r"(?i)<(?:final_)?answer>|<\|begin_of_box\|>")
_ENDS_ANSWER = regex.compile(r"(?i)</(?:final_)?answer>|<\|end_of_box\|>")
_BRACE = regex.compile(r"(\\(?:boxed|fbox) {0,3}\{)|\\.|[{}]")
_BETWEEN_BOXES = regex.compile(r"[\s$,\\()]{0,9}(?:or|and|,)[\s$\\()]{0,9}")
_STATEMENT = regex.compile(
    rf"""(?imx)
    (?: (?<!(?:wrong|incorrect|this|that|thought\ the)\ )
        \b(?:answer(?:\ to\ [^.:\n]{{1,30}}?)?|(?:correct|right|best)\ (?:option|choice)
            |respuesta(?:\ correcta)?|resposta|réponse|antwort|risposta|ответ)
        {MARKUP}{{0,4}}(?:(?:is|(?:would|should|must)\ be|es|est|ist|lautet|é|è)\b|(?=[:=]))
      | (?:答案|答え|正解|정답)(?:应该|應該)?(?:[是为為は은]|(?=:))
      | \b(?:actually|wait|sorry|correction)\b\W{{1,3}}(?:no\W{{1,3}})?it(?:'s|\ is|\ should\ be)
      | (?<=^|\ )\#{{4}}(?=\ ?[-$]?\d[\d,./]{{0,30}}\s*+\Z)
    )
    (?!{MARKUP}{{1,4}}(?:not|based|because)\b|n't)
    {MARKUP}{{0,4}}+[:=]?(?:\*\*(?=\s))?\s*+(?=\S)"""
)
_WRAPPED = regex.compile(
    r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it|sf)|mbox|boldsymbol) ?\{([^{}]{0,200})\}"
)
_LATEX = {r"\{,\}": ",", r"\\[,;: ]|~": " ", r"\^\{?\\circ\}?": "°"}
_LATEX |= {r"\\!|\\(?:left|right)\b|\\(?=[$%])|\\[()\[\]]": ""}
_SPELLINGS = [(regex.compile(pattern), text) for pattern, text in _LATEX.items()]
# NFKC would also make 102 of 10².
_FOLDED = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2018\u2019\u201c\u201d\u2212\u2010\u2011\u2013\u00a0\u2009\u202f\u3000", "''\"\"----    "
)

_SIDE = r"\s{0,20}(-?\d{1,9}(?:\.\d{1,20})?)\s{0,20}"
_CORNER = rf"[(\[]{_SIDE},{_SIDE}[)\]]"
_BOXES = [
    regex.compile(pattern)
    for pattern in (
        rf"(?|[(\[]{_SIDE}[, ]{_SIDE}[, ]{_SIDE}[, ]{_SIDE}[)\]]|{_CORNER}\D{{0,30}}{_CORNER})",
        rf"(?<![\w.])(?=[-\d]){_SIDE},{_SIDE},{_SIDE},{_SIDE}",
    )
]
_NAMED_SIDES = [
    regex.compile(rf"""(?i)\b(?:{names})\b["']?\s?[:=]\s?"?{_SIDE}""")
    for names in (
        "x_?(?:1|min)|left",
        "y_?(?:1|min)|top",
        "x_?(?:2|max)|right",
        "y_?(?:2|max)|bottom",
    )
]


class Final(NamedTuple):
    """The part of a reply that gives its answer."""

    text: str
    is_stated: bool  # it is boxed, or follows words such as "The answer is"


def reply_in(answer: str) -> str | None:
    """Without its reasoning, and without answer tags. None if it ends while it is reasoning."""
    reply = _ENDS_THOUGHT.split(answer)[-1]
    *before, reply = _OPENS_ANSWER.split(reply)
    if before and _ENDS_ANSWER.search(reply):
        reply = _ENDS_ANSWER.split(reply)[0]
    elif any(map(_OPENS_THOUGHT.search, (*before, reply))):
        return None
    return unicodedata.normalize("NFC", reply.strip())


def final_part(reply: str) -> Final:
    """Its last box or what follows its last statement of the answer, and else all of it."""
    reply = folded(reply)
    stated = max((found.end() for found in _STATEMENT.finditer(reply)), default=-1)
    boxes = list(boxes_in(reply))
    if not boxes or boxes[-1].end <= stated:
        return Final(reply[max(0, stated) :], stated >= 0)
    listed = [boxes.pop()]
    while boxes and _BETWEEN_BOXES.fullmatch(reply, boxes[-1].end, listed[-1].start):
        listed.append(boxes.pop())
    return Final(" or ".join(box.text for box in reversed(listed)), True)


class Boxed(NamedTuple):
    """What stands inside one `boxed` mark, and where."""

    start: int
    end: int
    text: str


def boxes_in(text: str) -> Iterator[Boxed]:
    """Each whole `\\boxed{}` that holds something, and no other box. Braces may nest."""
    opened: list[regex.Match[str]] = []
    last = -1
    for mark in _BRACE.finditer(text):
        if mark[1] or mark[0] == "{":
            opened.append(mark)
        elif mark[0] == "}" and opened and (start := opened.pop())[1] and start.start() > last:
            last = start.start()
            if content := text[start.end() : mark.start()].strip():
                yield Boxed(start.start(), mark.end(), content)


def boxed_in(text: str) -> str | None:
    """The content of the last box."""
    return boxes[-1].text if (boxes := list(boxes_in(text))) else None


def folded(text: str) -> str:
    """With ASCII for its wide forms, quotes, dashes and spaces."""
    return text.translate(_FOLDED)


def plain(text: str) -> str:
    """Without the LaTeX that only sets type."""
    text = _WRAPPED.sub(r"\1", _WRAPPED.sub(r"\1", folded(text)))
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    return text.strip()


def normal(text: str) -> str:
    """Without case, extra space and a final full stop."""
    text = " ".join(folded(text).casefold().split())
    return text[:-1].strip() if text.endswith((".", "。", "।")) else text


def words_of(text: str) -> list[str]:
    """In lower case. Where a script has no spaces, each character is a word."""
    return _WORD.findall(text.lower())


def box_in(text: str) -> tuple[float, ...] | None:
    """The first: as four sides by name, in brackets, as two corners, or as four bare numbers."""
    if len(named := [x[1] for side in _NAMED_SIDES if (x := side.search(text))]) == 4:
        return tuple(map(float, named))
    found = next(filter(None, (pattern.search(text) for pattern in _BOXES)), None)
    return tuple(map(float, found.groups())) if found else None
