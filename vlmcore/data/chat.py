"""A conversation under a model's real chat template, with each part's place known.

The template never sees a row's text, only markers that are filled in afterwards. So the text
cannot steer the template, and nothing has to search for where an answer starts.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from vlmcore.data.rows import ToolCall, Turn
from vlmcore.data.template_input import MARKER, Habits, Hidden, TemplateInput
from vlmcore.errors import InputError, RowError

PLAIN_TEMPLATE = (
    "{{ cls_token or bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\n' + message.content + '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
_PLAIN_CAUSAL_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\n' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ IMAGE if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
_REMEMBERED_SKELETONS = 256
_STRUCTURAL = ("bos", "eos", "cls", "sep", "pad", "mask", "unk")
_PROBE = ToolCall("f", '{"probe":1}')
_NO_PLACE = {
    "reasoning": "Write it into the content, or name its key in data.ignore_keys, as in "
    "messages.reasoning_content.",
    "tool calls": "Use a model whose template has tools.",
    "tools": "Use a model whose template has tools, or set data.ignore_keys: [tools]",
}


def plain_causal_template(image_token: str = "") -> str:
    """For a model that has none. Unlike a masked model's, it ends each answer."""
    return _PLAIN_CAUSAL_TEMPLATE.replace("IMAGE", json.dumps(image_token, ensure_ascii=False))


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
    """A conversation's text, and where each part lies in it."""

    text: str
    spans: tuple[Span, ...]

    def __add__(self, literal: str) -> "Rendered":
        span = Span(-1, 0, len(self.text), len(self.text) + len(literal), literal=True)
        return Rendered(self.text + literal, (*self.spans, span))


@dataclass(frozen=True)
class Tokens:
    """A text's ids, and where each lies in it."""

    ids: list[int]
    offsets: list[tuple[int, int]]


@dataclass
class Chat:
    """`typed_parts` is for templates that take a list of parts as a turn's content."""

    tokenizer: Any
    template: str
    typed_parts: bool = False
    more_control_ids: Iterable[int] = ()
    kept_ids: frozenset[int] = frozenset()  # control tokens that a row may type
    _skeletons: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def keeping(self, tokens: Sequence[str]) -> "Chat":
        """A copy in which these special tokens stay tokens in a row's text."""
        known = self.tokenizer.get_added_vocab()
        for token in tokens:
            if token not in known:
                raise InputError(f"data.keep_tokens: the tokenizer has no special token {token!r}")
            if self._is_structural(token):
                raise InputError(f"data.keep_tokens: {token} is part of the model's own format")
        return replace(self, kept_ids=frozenset(known[token] for token in tokens))

    def render(
        self,
        turns: Sequence[Turn],
        generation_prompt: bool = False,
        rewrite: Callable[[str], str] = str,
    ) -> Rendered:
        """`rewrite` changes the template's output while the row's text is still hidden."""
        skeleton, hidden = self._hidden_in_skeleton(turns, generation_prompt)
        rendered, lost = _fill(rewrite(skeleton), hidden)
        for turn, _, _, _, kind in lost:
            if kind == "text":
                raise RowError(f"the model's chat template leaves out text of turn {turn + 1}")
            if kind != "detail" and not (kind == "reasoning" and self._forgets(turns, turn)):
                whose = f"the {kind} of turn {turn + 1}" if turn >= 0 else f"its {kind}"
                raise RowError(
                    f"the model's chat template has no place for {whose}. {_NO_PLACE[kind]}"
                )
        return rendered

    def require_shown(self, system_prompt: str | None) -> None:
        """Of a prompt that the template itself is to add."""
        try:
            if (
                system_prompt
                and system_prompt.strip() not in self.render([Turn("user", ("a",))]).text
            ):
                raise RowError("the model's chat template leaves it out")
        except RowError as error:
            raise InputError(f"model.system_prompt: {error}") from None

    def skeleton(self, turns: Sequence[Turn], generation_prompt: bool = False) -> str:
        """The template's output, with markers in place of the row's text."""
        return self._hidden_in_skeleton(turns, generation_prompt)[0]

    def remarks(self, turns: Sequence[Turn]) -> Iterator[str]:
        """What the model will see otherwise than these turns have it, for the report."""
        reasons = False
        for turn in turns:
            text = turn.text
            reasons = reasons or bool(turn.reasoning) or "</think>" in text
            calls = (str(call.arguments) for call in turn.calls)
            for token in self._control_tokens.findall("\n".join([text, turn.reasoning, *calls])):
                if token in self._spelled_tokens:
                    yield self._spelled_tokens[token]
        if reasons and any(
            x.kind == "reasoning" for x in _fill(*self._hidden_in_skeleton(turns))[1]
        ):
            yield "the model's chat template leaves out reasoning that precedes the last question"

    def tokenize(self, rendered: Rendered, add_special_tokens: bool = False) -> Tokens:
        """As the tokenizer would, except that a control token typed in a row stays text."""
        encoded = self._backend.encode(rendered.text, add_special_tokens=add_special_tokens)
        found = Tokens(encoded.ids, encoded.offsets)
        literal = [span for span in rendered.spans if span.literal]
        starts, unknown = [span.start for span in literal], self.tokenizer.unk_token_id
        kept, done = Tokens([], []), 0
        never_typed = self._never_typed
        special = (i for i, t in enumerate(found.ids) if t in never_typed)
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
        unknown = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}  # GPT-2's are one
        return frozenset({*special, *self.more_control_ids} - unknown)

    @cached_property
    def _never_typed(self) -> frozenset[int]:
        return (self.control_ids | {self.tokenizer.unk_token_id} - {None}) - self.kept_ids

    @cached_property
    def _spelled_tokens(self) -> dict[str, str]:
        """What the report says of each token that is spelled out."""
        found = {}
        for token in self.tokenizer.convert_ids_to_tokens(sorted(self._never_typed)):
            advice = f"To keep it as one token, add it to data.keep_tokens: ['{token}']"
            if token and self._is_structural(token):
                advice = "It is part of the model's own format, so data.keep_tokens cannot keep it"
            found[token] = f"the special token {token} is spelled out as text. {advice}"
        return {token: remark for token, remark in found.items() if token}

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """It also finds what could open a marker."""
        tokens = sorted(self._spelled_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, [*tokens, "\ue000"])))

    def _is_structural(self, token: str) -> bool:
        own = (getattr(self.tokenizer, f"{name}_token") for name in _STRUCTURAL)
        is_more = self.tokenizer.convert_tokens_to_ids(token) in self.more_control_ids
        return is_more or token in self.template or token in own

    @cached_property
    def _habits(self) -> Habits:
        return Habits(self.typed_parts, "</think>" in self.template, self._control_tokens)

    def _forgets(self, turns: Sequence[Turn], index: int) -> bool:
        """Whether the template shows this turn's reasoning only until the next question."""
        asks = (n for n in range(index + 1, len(turns)) if turns[n].role == "user")
        if (later := next(asks, None)) is None:
            return False
        lost = _fill(*self._hidden_in_skeleton(turns[:later]))[1]
        return not any(found.turn == index and found.kind == "reasoning" for found in lost)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Other templates need an object, and would quote its JSON a second time."""
        turns = [Turn("user", ("a",)), Turn("assistant", (), calls=(_PROBE,))]
        given = TemplateInput(turns, self._habits, arguments_as_text=True)
        with suppress(RowError):
            text = _fill(self._skeleton(given, False), given.hidden)[0].text
            return str(_PROBE.arguments) in text and f'"{_PROBE.arguments}"' not in text
        return False

    def _hidden_in_skeleton(
        self, turns: Sequence[Turn], generation_prompt: bool = False
    ) -> tuple[str, list[Hidden]]:
        as_text = any(turn.calls for turn in turns) and self._takes_arguments_as_text
        given = TemplateInput(turns, self._habits, as_text)
        return self._skeleton(given, generation_prompt), given.hidden

    def _skeleton(self, given: TemplateInput, generation_prompt: bool) -> str:
        """With their text hidden, most rows are the same few conversations."""
        shape = repr((given.messages, given.tools, generation_prompt))
        if shape not in self._skeletons:
            if len(self._skeletons) == _REMEMBERED_SKELETONS:
                self._skeletons.clear()
            try:
                self._skeletons[shape] = self.tokenizer.apply_chat_template(
                    given.messages,
                    tools=given.tools or None,
                    chat_template=self.template,
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                )
            except (TemplateError, TypeError) as error:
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


def _fill(skeleton: str, hidden: list[Hidden]) -> tuple[Rendered, list[Hidden]]:
    """The text with its markers filled in, and what the template left out."""
    text, spans, pieces = "", [], MARKER.split(skeleton)
    for index, piece in enumerate(pieces):
        if index % 2:
            turn, part, piece, literal, _ = hidden[int(piece)]
            spans.append(Span(turn, part, len(text), len(text) + len(piece), literal))
        text += piece
    shown = set(map(int, pieces[1::2]))
    lost = [found for index, found in enumerate(hidden) if index not in shown]
    return Rendered(text, tuple(spans)), lost
