"""A conversation under a model's real chat template, with each part's place known.

The template never sees a row's text, only markers that are filled in afterwards. So the text
cannot steer the template, and nothing has to search for where an answer starts.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from vlmcore.data.rows import Image, Markup, Turn
from vlmcore.errors import RowError

PLAIN_TEMPLATE = (
    "{{ cls_token or bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\n' + message.content + '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
_REMEMBERED_SKELETONS = 256
_THINK_TAG = re.compile("(</?think>)")
_MARKER = re.compile("\ue000(\\d+)\ue001")


@dataclass(frozen=True)
class Span:
    """Where one part of one turn lies in the rendered text."""

    turn: int
    part: int
    start: int
    end: int
    literal: bool


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: tuple[Span, ...]

    def __add__(self, literal: str) -> "Rendered":
        span = Span(-1, 0, len(self.text), len(self.text) + len(literal), literal=True)
        return Rendered(self.text + literal, (*self.spans, span))


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    offsets: list[tuple[int, int]]


@dataclass
class Chat:
    """`typed_parts` is for templates that take a list of parts as a turn's content."""

    tokenizer: Any
    template: str
    typed_parts: bool = False
    more_control_ids: Iterable[int] = ()
    _skeletons: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def render(self, turns: Sequence[Turn], generation_prompt: bool = False) -> Rendered:
        hidden: list[tuple[int, int, str, bool]] = []
        messages = []
        for turn_index, turn in enumerate(turns):
            content: list[dict[str, str]] = []
            for part_index, part in enumerate(turn.parts):
                if isinstance(part, Image):
                    content.append({"type": "image"})
                    continue
                text = part.text if isinstance(part, Markup) else part
                # A reasoning model's template takes an answer apart at these tags.
                reasons = turn.role == "assistant" and "</think>" in self.template
                pieces = _THINK_TAG.split(text) if reasons else [text]
                for index in range(0, len(pieces), 2):
                    # The outer white space stays in view, for templates that trim it.
                    if core := pieces[index].strip():
                        pieces[index] = pieces[index].replace(core, f"\ue000{len(hidden)}\ue001", 1)
                        hidden.append((turn_index, part_index, core, isinstance(part, str)))
                text = "".join(pieces)
                # Some templates put a space after each part, which markup must not bring.
                pair = turn.parts[max(0, part_index - 1) : part_index + 1]
                if content and "text" in content[-1] and any(isinstance(p, Markup) for p in pair):
                    content[-1]["text"] += text
                else:
                    content.append({"type": "text", "text": text})
            flat = "".join(item.get("text", "") for item in content)
            messages.append({"role": turn.role, "content": content if self.typed_parts else flat})
        return _fill(self._skeleton(messages, generation_prompt), hidden)

    def tokenize(self, rendered: Rendered, add_special_tokens: bool = False) -> Tokens:
        """As the tokenizer would, except that a control token typed in a row stays text."""
        encoded = self._backend.encode(rendered.text, add_special_tokens=add_special_tokens)
        found = Tokens(encoded.ids, encoded.offsets)
        literal = [span for span in rendered.spans if span.literal]
        starts, unknown = [span.start for span in literal], self.tokenizer.unk_token_id
        kept, done = Tokens([], []), 0
        special = (i for i, t in enumerate(found.ids) if t in self.control_ids or t == unknown)
        for index in special:
            start, end = found.offsets[index]
            text = rendered.text[start:end]
            # The unknown token is also what a rare character honestly becomes.
            if found.ids[index] == unknown and text.strip() != self.tokenizer.unk_token:
                continue
            # A control token can swallow the white space beside it, which may be the row's.
            first = end - len(text.lstrip())
            if text and (after := bisect_right(starts, first)) and first < literal[after - 1].end:
                spelled = self._spell(text)
                kept.ids.extend(found.ids[done:index] + spelled)
                kept.offsets.extend(found.offsets[done:index] + [(start, end)] * len(spelled))
                done = index + 1
        return Tokens(kept.ids + found.ids[done:], kept.offsets + found.offsets[done:])

    def literal_ids(self, text: str) -> list[int]:
        return self.tokenize(Rendered("", ()) + text).ids

    @cached_property
    def control_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special}
        return frozenset({*special, *self.more_control_ids} - {self.tokenizer.unk_token_id})

    def _skeleton(self, messages: list[dict[str, Any]], generation_prompt: bool) -> str:
        """With their text hidden, most rows are the same few conversations."""
        shape = repr((messages, generation_prompt))
        if shape not in self._skeletons:
            if len(self._skeletons) == _REMEMBERED_SKELETONS:
                self._skeletons.clear()
            try:
                self._skeletons[shape] = self.tokenizer.apply_chat_template(
                    messages,
                    chat_template=self.template,
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                )
            except TemplateError as error:
                raise RowError(f"the model's chat template refuses it: {error}") from error
        return self._skeletons[shape]

    @cached_property
    def _backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _without_added_tokens(self) -> Tokenizer:
        bare = Tokenizer(self._backend.model)
        bare.normalizer, bare.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return bare

    def _spell(self, text: str) -> list[int]:
        for pieces in ([text], list(text)):  # some vocabularies hold the whole token as a word
            ids = [i for piece in pieces for i in self._without_added_tokens.encode(piece).ids]
            if self.control_ids.isdisjoint(ids):
                return ids
        raise RowError(f"its text holds {text!r}, which this tokenizer cannot keep as text")


def _fill(skeleton: str, hidden: list[tuple[int, int, str, bool]]) -> Rendered:
    text, spans = "", []
    for index, piece in enumerate(_MARKER.split(skeleton)):
        if index % 2:
            turn, part, piece, literal = hidden[int(piece)]
            spans.append(Span(turn, part, len(text), len(text) + len(piece), literal))
        text += piece
    shown = set(map(int, _MARKER.findall(skeleton)))
    if lost := [turn for index, (turn, *_) in enumerate(hidden) if index not in shown]:
        raise RowError(f"the model's chat template leaves out text of turn {lost[0] + 1}")
    return Rendered(text, tuple(spans))
