"""Object classes and the words for them, and finding those words in a text."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import simplemma

from vlmcore.data.text import FENCE
from vlmcore.data.web import DownloadError, download
from vlmcore.encodings import decoded
from vlmcore.errors import InputError, redact
from vlmcore.hashing import digest
from vlmcore.recipes.chair_dpo.config import is_address

BUILT_IN = Path(__file__).with_name("vocabulary.txt")
MAX_BYTES = 2**20

_WORD = re.compile(r"(?:[^\W_]|[\u0300-\u036f])+")  # an accent may be a character of its own
_NAME = re.compile(r"[^\W\d_][\w '\u2019./&()-]*")
_HEADING = re.compile(r"(class(es)?|category|object|label|name|synonyms?)([ _]?(name|\d+))?")
_JOINS_WORDS = re.compile(r"[^\S\n]+|[-_\u2010\u2011]")
_PLURAL_ENDINGS = ("s", "men", "children", "geese", "mice", "oxen", "feet", "teeth")
_NOT_OBJECTS = [("train", "track"), ("home", "plate")]
_SHORT_FOR = {("bow", "tie"): ("tie",), ("toilet", "seat"): ("toilet",)}
_ANIMALS = {
    *("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"),
    *("animal", "cub"),
}
# Before one of these words or classes, the word only describes it.
_DESCRIBES = {"baby": _ANIMALS, "adult": _ANIMALS, "passenger": {"airplane", "train"}}

Words = tuple[str, ...]


class ObjectMention(NamedTuple):
    """Where a text names a class."""

    start: int
    end: int
    name: str  # the class


@lru_cache(maxsize=2**16)
def _lemma(word: str) -> str:
    """Only plurals are lemmatised: "seated" is no seat, and "skiing" no ski."""
    word = unicodedata.normalize("NFKC", word).casefold()
    if not word.endswith(_PLURAL_ENDINGS):
        return word
    lemma = simplemma.lemmatize(word, lang="en").casefold()
    # The lemmatiser leaves a plural that it does not know, such as "tvs", as it is.
    return lemma if lemma.endswith(("ss", "us")) or len(lemma) < 3 else lemma.removesuffix("s")


def _words(name: str) -> Words:
    return tuple(map(_lemma, _WORD.findall(name)))


@dataclass(frozen=True)
class Vocabulary:
    """The classes that CHAIR counts."""

    name: str  # for reports
    classes: dict[Words, str]  # by the lemmas of each name and synonym

    @classmethod
    def read(cls, source: str | None) -> Self:
        """From a path or an address. `None` is the built-in one."""
        if source is None:
            return cls.parse(BUILT_IN.read_bytes(), "built-in")
        return cls.parse(fetch(source), redact(source))

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        text = decoded(content, name)
        classes: dict[Words, str] = {}
        for number, line in enumerate(unicodedata.normalize("NFKC", text).splitlines(), 1):
            names = _names(line, where := f"{name} line {number}")
            if len(names) > 1 and all(map(_HEADING.fullmatch, names)) and len(classes) < 2:
                classes.clear()  # a name above the header is a title
                continue
            for synonym in names:
                if (owner := classes.setdefault(_words(synonym), names[0])) != names[0]:
                    raise InputError(f"{where}: {synonym!r} already stands for {owner!r}")
        if not classes:
            raise InputError(f"the vocabulary {name} has no classes")
        return cls(name, classes)

    @cached_property
    def fingerprint(self) -> str:
        return digest([sorted(self.classes.items()), simplemma.__version__])

    def classes_of(self, objects: Iterable[str]) -> list[str]:
        """The classes that an image's objects belong to. Those of no class are left out."""
        return sorted({self.classes.get(_words(name), "") for name in objects} - {""})

    def unknown(self, objects: Iterable[str]) -> list[str]:
        return sorted(name for name in set(objects) if _words(name) not in self.classes)

    def mentions(self, text: str) -> list[ObjectMention]:
        """In order and with repeats. The longest name wins, so a hot dog is no dog."""
        found = [mention for run in _runs(text) for mention in self._mentions_in(run)]
        if any(mention.name == "toilet" for mention in found):
            return [m for m in found if _words(text[m.start : m.end]) != ("seat",)]
        return found

    @cached_property
    def _phrases(self) -> dict[Words, str | None]:
        short = {phrase: self.classes.get(words) for phrase, words in _SHORT_FOR.items()}
        return dict.fromkeys(_NOT_OBJECTS) | short | self.classes

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._phrases))

    def _match(self, lemmas: Words, start: int) -> Words:
        """The longest known phrase that begins at `start`, or else that one word."""
        ends = range(min(len(lemmas), start + self._longest), start + 1, -1)
        known = (lemmas[start:end] for end in ends if lemmas[start:end] in self._phrases)
        return next(known, lemmas[start : start + 1])

    def _mentions_in(self, run: list[re.Match[str]]) -> Iterable[ObjectMention]:
        lemmas, start = tuple(_lemma(word[0]) for word in run), 0
        while start < len(run):
            phrase = self._match(lemmas, start)
            end = start + len(phrase)
            if name := self._phrases.get(phrase):
                following = self._match(lemmas, end)
                described = self.classes.get(following, " ".join(following))
                if described not in _DESCRIBES.get(" ".join(phrase), ()):
                    yield ObjectMention(run[start].start(), run[end - 1].end(), name)
            start = end


def fetch(source: str) -> bytes:
    """A vocabulary file's bytes, from a path or an address."""
    try:
        if is_address(source):
            return download(source, MAX_BYTES)
        with Path(source).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, DownloadError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"the vocabulary {redact(source)} cannot be read: {cause}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"the vocabulary {redact(source)} is past the limit of 1 MiB")
    return content


def _names(line: str, where: str) -> list[str]:
    line = line.removeprefix("\ufeff")  # files that were joined keep their marks
    if line.lstrip().startswith(("#", FENCE, "sep=")):
        return []
    try:
        [cells] = csv.reader([re.sub(r"[;\t|]", ",", line)], skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"{where}: {error}") from None
    cells = ",".join(cells).split(",")  # a spreadsheet may hold all the synonyms in one cell
    names = [" ".join(cell.lower().split()) for cell in cells if cell.strip()]
    if odd := [name for name in names if not _NAME.fullmatch(name)]:
        raise InputError(
            f"{where}: {odd[0][:50]!r} is not a name. A vocabulary has a class a line, then its "
            "synonyms, with commas between."
        )
    return names


def _runs(text: str) -> list[list[re.Match[str]]]:
    """The words, in runs that no punctuation breaks. A name lies within one."""
    runs: list[list[re.Match[str]]] = []
    for word in _WORD.finditer(text):
        if not runs or not _JOINS_WORDS.fullmatch(text, runs[-1][-1].end(), word.start()):
            runs.append([])
        runs[-1].append(word)
    return runs
