"""Turns as the messages that a chat template takes, with markers in place of the row's text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vlmcore.data.cells import from_json
from vlmcore.data.rows import Context, Image, Markup, ToolCall, Turn, Video

MARKER = re.compile("\ue000(\\d+)\ue001")
_THINK_TAG = re.compile("(</?think>)")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ

Kind = Literal["text", "reasoning", "tool calls", "tools", "detail"]
"""What a marker stands for. A template may leave out a `detail`, such as a call's id."""


class Hidden(NamedTuple):
    """The text behind one marker."""

    turn: int
    part: int  # -1 for what is no part
    text: str
    literal: bool
    kind: Kind


@dataclass(frozen=True)
class Habits:
    """What a template expects of its messages."""

    typed_parts: bool
    splits_at_think_tags: bool
    control_tokens: re.Pattern[str]


class TemplateInput:
    """The messages and tools for one rendering, and the text behind each marker."""

    def __init__(self, turns: Sequence[Turn], habits: Habits, arguments_as_text: bool) -> None:
        self._habits, self._arguments_as_text = habits, arguments_as_text
        self.hidden: list[Hidden] = []
        self.messages = [self._message(turn, index) for index, turn in enumerate(turns)]
        self.tools = [self._tool(tool) for tool in turns[0].tools] if turns else []

    def _message(self, turn: Turn, index: int) -> dict[str, Any]:
        content = self._content(turn, index)
        message: dict[str, Any] = {"role": turn.role, "content": content}
        if not self._habits.typed_parts:
            message["content"] = "".join([item.get("text", "") for item in content])
        if turn.reasoning:
            message |= dict.fromkeys(
                _REASONING_KEYS, self._hide(turn.reasoning, index, "reasoning")
            )
        if turn.calls:
            message["tool_calls"] = [self._call(call, index) for call in turn.calls]
        for key, value in turn.answers_call:
            message[key] = self._guarded(value, index)
        return message

    def _content(self, turn: Turn, turn_index: int) -> list[dict[str, str]]:
        content: list[dict[str, str]] = []
        # A reasoning model's template takes an answer apart at these tags.
        reasons = turn.role == "assistant" and self._habits.splits_at_think_tags
        joins = False
        for index, part in enumerate(turn.parts):
            if isinstance(part, Image | Video):
                content.append({"type": "image" if isinstance(part, Image) else "video"})
                continue
            literal = isinstance(part, str)
            text = part.text if isinstance(part, Markup) else part
            pieces = _THINK_TAG.split(text) if reasons else [text]
            for at in range(0, len(pieces), 2):
                kind: Kind = "reasoning" if pieces[at + 1 : at + 2] == ["</think>"] else "text"
                pieces[at] = self._hide(pieces[at], turn_index, kind, index, literal)
            # Some templates put a space after each part, which a cut in one text must not bring.
            joined_last, joins = joins, isinstance(part, Markup | Context)
            if (joins or joined_last) and content and "text" in content[-1]:
                content[-1]["text"] += "".join(pieces)
            else:
                content.append({"type": "text", "text": "".join(pieces)})
        return content

    def _call(self, call: ToolCall, turn: int) -> dict[str, Any]:
        arguments = call.arguments
        if isinstance(arguments, str) and self._arguments_as_text:
            arguments = self._hide(arguments, turn, "tool calls")
        else:
            parsed = from_json(arguments) if isinstance(arguments, str) else arguments
            arguments = self._guarded(parsed, turn)
        function = {"name": self._hide(call.name, turn, "tool calls"), "arguments": arguments}
        own_id = {"id": self._guarded(call.id, turn)} if call.id else {}
        return {**own_id, "type": "function", "function": function}

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        guarded = self._guarded(tool, -1)
        guarded["function"]["name"] = self._hide(tool["function"]["name"], -1, "tools")
        return guarded

    def _hide(self, text: str, turn: int, kind: Kind, part: int = -1, literal: bool = True) -> str:
        """The outer white space stays in view, for templates that trim it."""
        if not (core := text.strip()):
            return text
        self.hidden.append(Hidden(turn, part, core, literal, kind))
        return text.replace(core, f"\ue000{len(self.hidden) - 1}\ue001", 1)

    def _guarded(self, value: Any, turn: int) -> Any:
        """A template writes this as JSON, so only what looks like a token or marker is hidden."""
        if isinstance(value, dict):
            return {self._guarded(k, turn): self._guarded(v, turn) for k, v in value.items()}
        if isinstance(value, list):
            return [self._guarded(item, turn) for item in value]
        if not isinstance(value, str):
            return value
        return self._habits.control_tokens.sub(lambda m: self._hide(m[0], turn, "detail"), value)
