"""A question's options, and those that a reply chooses: lettered ones, or yes and no."""

from collections.abc import Mapping
from string import ascii_uppercase as LETTERS

import regex

from vlmcore.evaluation.mentions import Mention, answer_among, occurrences, without_article
from vlmcore.evaluation.parsing import (
    LETTER,
    Final,
    boxes_in,
    final_part,
    folded,
    normal,
    plain,
    words_of,
)

_OPTION = regex.compile(r"(?:^|(?<=[\s,;]))\(?([A-Z])[.):][ \t]*")
_AFTER_A_LETTER = "is|was|has|does|would|seems|and|or|because|since|as|but|fits|matches"
_LETTER = regex.compile(
    rf"""(?x)(?<!{LETTER}|[\d°]|\w['-]|\w\.(?=.\.))
    (?: [B-HJ-Z]
        # Before a word in lower case, I is a pronoun, and A an article where it begins a sentence.
      | [AI](?!\ [a-z\d])|[AI](?=\ (?:{_AFTER_A_LETTER})\b)|(?<=[a-z,]\ )A|(?<=(?i:option)\ )I
      | (?<=\()[a-z](?=\))|(?<=(?i:option|choice)\ )[a-z]|(?<=^\W{{0,4}})(?:[a-z](?!\ \w)|[b-hj-z])
      | (?<=^\W{{0,4}}[a-z](?:,|\ or|\ and)\ )[a-z](?!\ \w) )
    (?!{LETTER}|[\d+\#]|['.-]{LETTER}(?<![A-Z]\.[A-Z](?=[a-z])))"""
)
_ONLY_LETTERS = regex.compile(r"(?i)\W{0,4}(?:option )?[a-z](?:\W{1,3}(?:and )?[a-z]){0,25}\W{0,4}")
_STATED_A = regex.compile(r"(?<=\bis )A(?= [a-z])")

_YES = "yes|yeah|yep|yup|true|sí|oui|ja|sim|да"
_NO = "nope|nah|false|nein|нет|não(?! \\w)|non(?![ -]\\w)"
_NO += r"|no(?![ -]\w)|no(?= (?:there|it|the|he|she|they|this|that|i|or|and|because|not)\b)"
_POLAR = regex.compile(
    rf"(?i)\b(?:(?P<yes>{_YES})|{_NO})\b|^\W{{0,4}}"
    r"(?:不是|不对|没有|否|いいえ|incorrect|(?P<yes>是的?|对|有|はい|correct|sure|indeed"
    r"|(?:absolutely|certainly|definitely|of course)(?! \w)))(?!\w)"
)
_UNSURE = regex.compile(
    r"(?i)(?:not|n't|unable to|impossible to|hard to|no way to)(?: \w{1,12}){0,2} "
    r"(?:tell|say|know|sure|determined?|certain|clear|answer|enough|idea)\b"
    r"|\b(?:unclear|unsure|uncertain|maybe|perhaps|sorry|no idea)\b"
)
_NEGATION = regex.compile(r"(?i)\b(?:no|not|none|never|cannot)\b|n't")
_ASKING = frozenset(
    """is are was were do does did can there a an any the this that it in of image picture photo
    you see""".split()  # noqa: SIM905
)


def options_in(question: str) -> dict[str, str]:
    """The last list of options that counts up from A, on lines of their own or in one."""
    found: list[regex.Match[str]] = []
    counting: list[regex.Match[str]] = []
    for mark in _OPTION.finditer(question):
        if LETTERS[len(counting) :].startswith(mark[1]):
            counting.append(mark)
        elif mark[1] == "A" and question[mark.start() - 1] == "\n":
            counting = [mark]
        found = counting if len(counting) > 1 else found
    ends = [*(mark.start() for mark in found[1:]), len(question)]
    texts = (question[mark.end() : end] for mark, end in zip(found, ends, strict=False))
    return {
        a: text.partition("\n")[0].strip(" ,;") for a, text in zip(LETTERS, texts, strict=False)
    }


def letters_in(reply: str, options: Mapping[str, str]) -> frozenset[str]:
    """The options that a reply chooses, by their letters or their texts."""
    final = final_part(_STATED_A.sub("(A)", _without_working(folded(reply), options)))
    text, letters = plain(final.text), set(options or LETTERS)
    same = [letter for letter, own in options.items() if normal(plain(own)) == normal(text)]
    if len(same) == 1 and normal(text).upper() not in letters:
        return frozenset(same)
    found = [Mention(x.start(), x.end(), x[0].upper()) for x in _LETTER.finditer(text)]
    found = [mention for mention in found if mention.value in letters]
    for letter, own in options.items():
        found += [Mention(*span, letter) for span in occurrences(text, without_article(own))]
    mentions: list[Mention] = []
    # "dark red" names neither "red" nor "dark", and "vitamin C" no letter.
    for mention in sorted(found, key=lambda x: (x.start, -x.end)):
        last = mentions[-1] if mentions else Mention(-9, -9, None)
        between = text[last.end : mention.start] if mention.start - last.end < 6 else "…"
        if last.end - last.start == 1 and between and not between.strip(" .):(*"):
            mentions[-1] = last._replace(end=mention.end)  # a letter, and then its text
        elif mention.start >= last.end:
            mentions.append(mention)
    return answer_among(Final(text, final.is_stated), mentions)


def _without_working(reply: str, options: Mapping[str, str]) -> str:
    """Without the boxes that hold no option."""
    kept: list[str] = []
    at = 0
    texts = [normal(plain(text)) for text in options.values()]
    for start, end, content in boxes_in(reply):
        text = normal(plain(content))
        if not (_ONLY_LETTERS.fullmatch(text) or any(own and own in text for own in texts)):
            kept, at = [*kept[-50:], reply[at:start]], end
    return "".join([*kept, reply[at:]])


def polarity_of(reply: str, question: str = "") -> bool | None:
    """Yes or no, in those words or by a sentence that denies or repeats what was asked."""
    final = final_part(reply)
    text = plain(final.text)
    first = regex.split(r"[.!]\s|\n|\bbut\b", text, maxsplit=1)[0]
    mentions = [Mention(x.start(), x.end(), bool(x["yes"])) for x in _POLAR.finditer(text)]
    if said := answer_among(Final(text, final.is_stated), mentions):
        return next(iter(said)) if len(said) == 1 else None
    if _UNSURE.search(first) or "?" in first:
        return None
    if _NEGATION.search(first):
        return "false" in first.lower()
    asked = set(words_of(question.partition("?")[0])) - _ASKING
    is_repeated = asked <= set(words_of(first))
    return True if is_repeated and (asked or first.lower().startswith("there ")) else None
