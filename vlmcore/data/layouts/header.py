"""What a row's key names say, worked out once for all the rows that have those keys."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase

from vlmcore.config.data import Data
from vlmcore.data.fields import normal
from vlmcore.data.headers import PAIRS

CONVERSATION_KEYS = ("messages", "conversations", "conversation", "texts")
IMAGE_KEYS = ("images", "image", "image_path", "image_url")
VIDEO_KEYS = ("videos", "video", "video_path", "video_url")
FILE_NAME_KEYS = ("file_name", "file_names", "image_file_name")  # an `imagefolder`'s
CAPTION_KEYS = ("text", "caption", "captions")
OPTION_KEYS = ("choices", "options", "candidates", "answer_choices", "endings")
CHOSEN_KEYS = ("chosen", "preferred_output", "preferred_completion", "chosen_response")
REJECTED_KEYS = (
    *("rejected", "non_preferred_output", "non_preferred_completion"),
    *("rejected_response", "rejected_messages"),
)
QUESTION_KEYS = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWER_KEYS = ("completion", "answer", "response", "output", "answers", "answerkey", "solution")
_NUMBERED_IMAGE = re.compile(r"(?:image|img)[_ ]?(\d{1,3})")
_ONE_OPTION = re.compile(r"(?:option|choice)[_ ]?([a-z]|\d{1,2})")


@dataclass(frozen=True)
class Header:
    """Which of some keys hold the question, the answer and the media."""

    data: Data
    needs_answer: bool
    names: tuple[str, ...]  # every key, also those that are null or empty
    filled: tuple[str, ...]
    needs_question: bool = True

    def find(self, keys: Iterable[str]) -> str | None:
        """The first of `keys` that holds something."""
        return next((key for key in keys if key in self.filled), None)

    @cached_property
    def conversation(self) -> str | None:
        """The key of the row's list of turns."""
        columns = self.data.columns
        if columns.messages:
            keys = [normal(columns.messages)]
        elif columns.question or columns.answer:
            return None
        else:
            keys = [*CONVERSATION_KEYS, *(["data"] if "metadata" in self.names else [])]
        is_table = self.question in self.filled and self.answer in self.filled
        # The later spellings are everyday words, which a table may use for something else.
        if key := self.find(keys[:2] if is_table else keys) or self.find(keys[4:]):
            return key
        # In a table of mixed layouts, the other layouts' cells are empty.
        return None if self.question else next((key for key in keys if key in self.names), None)

    @property
    def question(self) -> str | None:
        return self._sides[0]

    @property
    def answer(self) -> str | None:
        return self._sides[1]

    @cached_property
    def has_question(self) -> bool:
        return bool(self.question or self.data.prompt or not self.needs_question)

    @cached_property
    def has_answer(self) -> bool:
        """Whether it has an answer, or can do without."""
        is_optional = not self.needs_answer and not self.data.columns.answer
        return bool(self.answer or self.data.answer or self.chosen or is_optional)

    @cached_property
    def chosen(self) -> str | None:
        return self.find(CHOSEN_KEYS)

    @cached_property
    def rejected(self) -> str | None:
        return self.find(REJECTED_KEYS)

    @cached_property
    def caption(self) -> str | None:
        """The key of an image's caption, in a row that has no other answer."""
        has_image = self.image or self.video or self.data.image_path or self.find(FILE_NAME_KEYS)
        if not has_image or self.question or self.answer or self.data.columns.answer:
            return None
        return self.find(CAPTION_KEYS) or next((k for k in CAPTION_KEYS if k in self.names), None)

    @cached_property
    def image_keys(self) -> tuple[str, ...]:
        return (normal(self.data.columns.image),) if self.data.columns.image else IMAGE_KEYS

    @cached_property
    def image(self) -> str | None:
        return self.find(self.image_keys)

    @cached_property
    def video(self) -> str | None:
        column = self.data.columns.video
        return self.find([normal(column)] if column else VIDEO_KEYS)

    @cached_property
    def has_image_column(self) -> bool:
        """If so, a row whose cell is empty says itself that it has no image."""
        return not set(self.image_keys).isdisjoint(self.names)

    @cached_property
    def numbered_images(self) -> dict[int, str]:
        """The keys such as `image_1`, by number."""
        if self.data.columns.image or self.data.image_path:
            return {}
        found = (_NUMBERED_IMAGE.fullmatch(key) for key in self.filled)
        return dict(sorted((int(match[1]), match[0]) for match in found if match))

    @cached_property
    def options(self) -> str | None:
        """The key of a list of options."""
        column = self.data.columns.choices
        return self.find([normal(column)] if column else OPTION_KEYS)

    @cached_property
    def option_columns(self) -> list[str]:
        """Keys with one option each: `A` and `B`, or `option_a`, or `choice1`."""
        found = filter(None, map(_ONE_OPTION.fullmatch, self.names))
        keys = [match[0] for match in sorted(found, key=lambda match: match[1].zfill(2))]
        if not keys:
            letters = (key for key in ascii_lowercase if key not in self._sides)
            keys = [a for a, b in zip(ascii_lowercase, letters, strict=False) if a == b]
            keys = keys[: next((n for n, k in enumerate(keys) if k not in self.names), len(keys))]
        while keys and keys[-1] not in self.filled:
            keys.pop()
        return keys if len(keys) > 1 else []

    @cached_property
    def _sides(self) -> tuple[str | None, str | None]:
        """Keys that belong together come before any other question and answer."""
        columns = self.data.columns
        own_question, own_answer = (n and normal(n) for n in (columns.question, columns.answer))
        pairs = [(own_question or question, own_answer or answer) for question, answer in PAIRS]
        for answers in (self.filled, self.names):
            for question, answer in pairs:
                if question != answer and question in self.filled and answer in answers:
                    return question, answer
        questions = [own_question] if own_question else [*QUESTION_KEYS]
        found = self._any(key for key in questions if key != own_answer)
        # For a recipe that needs none, `answers` are those that it is to compare.
        others = [key for key in _ANSWER_KEYS if self.needs_answer or key != "answers"]
        return found, self._any(k for k in ([own_answer] if own_answer else others) if k != found)

    def _any(self, keys: Iterable[str]) -> str | None:
        named = [key for key in keys if key in self.names]
        return self.find(named) or next(iter(named), None)
