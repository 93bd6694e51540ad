"""Multiple choice: the options as lettered lines, and the right one's letter."""

import re
from dataclasses import dataclass, replace
from string import ascii_uppercase as LETTERS
from typing import Any

from vlmcore.data.cells import from_json, listed
from vlmcore.data.layouts.draft import Draft
from vlmcore.data.rows import Turn
from vlmcore.data.values import ClassName, is_number, is_scalar, quoted, to_text
from vlmcore.errors import RowError

_LETTERED = re.compile(r"\(?([A-Z])[.):]\s+(.*)", re.DOTALL)
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_INDEX = re.compile(r"(-?\d{1,9})(\.0)?")
_COUNTED = (
    "the answer is an option's index, counted from 0. If these count from 1, set "
    "data.choice_answer: index_from_1"
)


@dataclass(frozen=True)
class Choices:
    """A question's options."""

    keys: list[str]
    texts: list[str]
    labels: list[str]  # what the row itself calls them, if it does
    are_numbers: bool = False

    @property
    def lines(self) -> str:
        return "\n".join(f"{a}. {text}" for a, text in zip(LETTERS, self.texts, strict=False))

    @property
    def as_column(self) -> dict[str, str]:
        """What `{choices}` stands for in `data.prompt`."""
        return {self.keys[0]: self.lines} if len(self.keys) == 1 else {}

    def added_to(self, question: Turn) -> Turn:
        *parts, last = question.parts or ("",)
        parts += [f"{last}\n{self.lines}"] if isinstance(last, str) else [last, self.lines]
        return replace(question, parts=tuple(parts))

    def lettered(self, turns: list[Turn], draft: Draft, has_own_list: bool) -> list[Turn]:
        """The answer as its letter. A question with its own list keeps its answer, but no index."""
        if draft.references:
            raise RowError("it has several right options. Spell the answer out in one text.")
        if len(turns) != 1 or draft.data.answer or not (text := turns[0].text.strip()):
            return turns
        given = draft.fields.peek(draft.header.answer)
        form: str | None = draft.data.choice_answer
        if isinstance(given, ClassName):
            form = form or self._form_of(given)
            given = given.number if form.startswith("index") else text
        given = given if is_number(given) else text
        is_index = _INDEX.fullmatch(text) and not (isinstance(given, str) and text in self.texts)
        if has_own_list and not is_index and not form:
            return turns
        letter = self._letter_of(given, form, draft)
        return [replace(turns[0], parts=(letter,))] if letter else turns

    def stand_in(self, question: str) -> bool:
        """Whether the question lists them already, each after its letter."""
        return all(
            text in question
            and re.search(rf"(?<![A-Za-z]){letter}\W{{1,4}}{re.escape(text)}", question, re.I)
            for letter, text in zip(LETTERS, self.texts, strict=False)
        )

    def _form_of(self, name: ClassName) -> str:
        """A class's number is its option's index, unless its name is the letter or the words."""
        meanings = self._meanings(name.strip(), 0)
        if meanings.get("letter", len(self.texts)) < len(self.texts):
            return "letter"
        return "text" if "text" in meanings and "index" not in meanings else "index_from_0"

    def _letter_of(self, answer: Any, form: str | None, draft: Draft) -> str | None:
        """None for an answer in words of its own, such as an explanation."""
        text = to_text(answer, "its answer").strip()
        meanings = self._meanings(text, 1 if form == "index_from_1" else 0)
        if form:
            meanings = {k: v for k, v in meanings.items() if k == form.partition("_")[0]}
        elif not isinstance(answer, str) and not self.are_numbers:
            meanings.pop("text", None)  # a number among texts is no text
        valid = {kind: n for kind, n in meanings.items() if 0 <= n < len(self.texts)}
        if len(set(valid.values())) > 1:
            readings = " or ".join(f"{LETTERS[n]} as its {kind}" for kind, n in valid.items())
            raise RowError(
                f"its answer {quoted(text)} may mean option {readings}. Set data.choice_answer."
            )
        if not valid and (meanings or form):
            raise RowError(
                f"its answer {quoted(text)} is none of its {len(self.texts)} options. "
                "data.choice_answer says how answers name one, and an index counts from 0 unless "
                "that is index_from_1."
            )
        if list(valid) == ["index"] and not form:
            draft.notes.add(_COUNTED)
        return LETTERS[next(iter(valid.values()))] if valid else None

    def _meanings(self, text: str, first: int) -> dict[str, int]:
        found = {}
        if text in self.labels:
            found["letter"] = self.labels.index(text)
        elif letter := _LETTER.fullmatch(text):
            found["letter"] = LETTERS.index(letter[1].upper())
        elif index := _INDEX.fullmatch(text):
            found["index"] = int(index[1]) - first
        folded = [option.casefold() for option in self.texts]
        if text in self.texts or text.casefold() in folded:
            exact = text in self.texts
            found["text"] = self.texts.index(text) if exact else folded.index(text.casefold())
        return found


def read_choices(draft: Draft) -> Choices | None:
    """None if the row's keys only look like options. They then stay unread."""
    fields, header = draft.fields, draft.header
    if key := header.options:
        return _from_one_key(draft, key)
    keys, answer = header.option_columns, fields.peek(header.answer)
    # Columns `a` and `b` may be anything, unless the answer is one of their letters.
    if keys[0] == "a" and answer not in (None, "") and str(answer).strip().lower() not in keys:
        return None
    if all(map(is_scalar, map(fields.peek, keys))):
        return _checked(keys, [fields[key] for key in keys], [])
    return None


def _from_one_key(draft: Draft, key: str) -> Choices | None:
    value = listed(draft.fields.peek(key))
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = from_json(value)
    if isinstance(value, dict):
        value = {name: option for name, option in value.items() if option is not None}
        if isinstance(value.get("text"), list):  # ARC's
            own = draft.fields.open(key, value)
            labels = own["label"] if isinstance(own.peek("label"), list) else []
            return _checked([key], own["text"], labels)
        if all(len(str(name)) == 1 for name in value):
            draft.fields.get(key)
            return _checked([key], list(value.values()), list(value))
    if isinstance(value, list) and all(map(is_scalar, value)):
        draft.fields.get(key)
        return _checked([key], value, []) if value else None
    return None


def _checked(keys: list[str], options: list[Any], labels: list[Any]) -> Choices:
    if len(options) > len(LETTERS):
        raise RowError(f"it has {len(options):,} options, past the limit of {len(LETTERS)}")
    texts = [to_text(option, "an option").strip() for option in options]
    lettered = list(filter(None, map(_LETTERED.fullmatch, texts)))
    if "".join(match[1] for match in lettered) == LETTERS[: len(texts)]:
        texts = [match[2] for match in lettered]
    are_numbers = any(map(is_number, options))
    return Choices(keys, texts, list(map(str, labels)), are_numbers)
