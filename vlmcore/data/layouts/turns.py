"""A list of messages as turns, in the spellings of OpenAI, ShareGPT, ms-swift and Axolotl."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from vlmcore.data.cells import listed
from vlmcore.data.fields import Fields, normal
from vlmcore.data.layouts import clips, marks
from vlmcore.data.layouts.pictures import (
    UNNAMED,
    place_images,
    read_image,
    read_images,
    with_tags_as_places,
)
from vlmcore.data.layouts.structured import IMAGE_TYPES, TEXT_KEYS, TEXT_TYPES, is_data
from vlmcore.data.layouts.tools import read_calls
from vlmcore.data.rows import Context, Part, Role, Turn
from vlmcore.data.values import kind_of, quoted, to_json, to_text
from vlmcore.data.writing import json_text
from vlmcore.errors import RowError

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "ai"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # such a turn's content is its calls, as JSON
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_PLAIN_KEYS = frozenset((*_ROLE_KEYS, *_CONTENT_KEYS))
_EXCHANGE_KEYS = ("user", "human"), ("assistant", "gpt", "bot")
_IMAGE_SOURCES = ("image", "image_url", "url")


def is_turn(value: Any) -> bool:
    """An answer may have such keys too, as in `{"from": "Rome", "to": "Oslo"}`."""
    if not isinstance(value, dict):
        return False
    own = Fields(value)
    if (speaker := normal(str(own.first(*_ROLE_KEYS[:2]))[:50])) in ("assistant", "gpt"):
        return True
    if speaker in _ROLES or speaker in _CALLING_ROLES:
        return not {*_CONTENT_KEYS, *_CALL_KEYS}.isdisjoint(own.names)
    return set(own) in ({"role", "content"}, {"from", "value"})  # with a role that is misspelled


def read_turns(fields: Fields, key: str, messages: Any) -> list[Turn]:
    """`messages` is the value of `key`: turns, or exchanges of a question and its answer."""
    messages = _by_turn(messages)
    if not isinstance(messages, list) or not messages:
        raise RowError(
            f"{key} is {kind_of(messages) if messages else 'empty'}, not a list of turns"
        )
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        what = f"turn {number} of {key}"
        if isinstance(message, list) and len(message) == 2:  # a `history`
            turns.append(Turn("user", read_parts(fields, key, message[0], what, "user")))
            turns.append(Turn("assistant", read_parts(fields, key, message[1], what, "assistant")))
        elif not isinstance(message, dict):
            raise RowError(f"{what} is {kind_of(message)}, not an object with role and content")
        elif (speaker := (own := fields.open(key, message)).first(*_ROLE_KEYS)) is None:
            turns += _exchange(own, what)
        elif (speaker := normal(str(speaker)[:50])) in _CALLING_ROLES:
            _add_calls(turns, _calling_turn(own, what))
        else:
            turns.append(_turn(own, speaker, what))
    return turns


def read_parts(
    fields: Fields, key: str, content: Any, what: str, role: Role, in_turn: bool = True
) -> tuple[Part, ...]:
    """`content` is the value of `key`: a text, texts and images, or data that stands as JSON."""
    if not isinstance(content, list | dict):
        return (to_text(content, what),)
    if is_data(fields, key, content, is_answer=role == "assistant", in_turn=in_turn):
        return (json_text(content, what),)
    parts: list[Part] = []
    for item in content if isinstance(content, list) else [content]:
        if isinstance(item, dict):
            parts += _typed_part(fields.open(key, item), what)
        else:
            parts.append(to_text(item, f"a part of {what}"))
    return tuple(parts)


def _by_turn(messages: Any) -> Any:
    """A `Sequence` of `datasets` holds a list for each key, not an object for each turn."""
    if isinstance(messages, dict) and all(isinstance(v, list) for v in messages.values()):
        with suppress(ValueError):
            turns = zip(*messages.values(), strict=True)
            return [dict(zip(messages, turn, strict=True)) for turn in turns]
    return listed(messages)


def _exchange(own: Fields, what: str) -> list[Turn]:
    asks, answers = (next((k for k in keys if k in own), None) for keys in _EXCHANGE_KEYS)
    if not asks:
        raise RowError(f"{what} has no role. {own.describe()}")
    turns = [Turn("user", read_parts(own, asks, own[asks], what, "user"))]
    if answers:
        parts = read_parts(own, answers, own[answers], what, "assistant")
        turns.append(Turn("assistant", parts, marks.read_mark(own, True, what)))
    return turns


def _turn(own: Fields, speaker: str, what: str) -> Turn:
    if (role := _ROLES.get(speaker)) is None:
        raise RowError(f"{what} has the role {speaker!r}, not system, user, assistant or tool")
    key = own.find(_CONTENT_KEYS) or next((key for key in _CONTENT_KEYS if key in own), None)
    if key and role != "tool" and _PLAIN_KEYS.issuperset(own):
        return Turn(role, read_parts(own, key, own[key], what, role))
    turn = Turn(role, (), marks.read_mark(own, role == "assistant", what))
    if role == "assistant":
        turn = _with_reasoning_and_calls(turn, own, what)
    elif role == "tool":
        names = [name for name in ("name", "tool_call_id") if name in own]
        turn = replace(turn, answers_call=tuple((n, to_text(own[n], what)) for n in names))
    if key is None and not turn.calls:
        raise RowError(f"{what} has no content. {own.describe()}")
    if key and (own[key] or not turn.calls):
        turn = replace(turn, parts=_content(own, key, role, what))
    if detail := own.find(marks.DETAIL_KEYS):
        learned = None if role == "assistant" else True
        turn = replace(turn, parts=marks.in_detail(own, detail, turn.parts, what), learned=learned)
    return _with_own_images(turn, own)


def _content(own: Fields, key: str, role: Role, what: str) -> tuple[Part, ...]:
    content = own[key]
    first = content[0] if isinstance(content, list) and content else None
    is_parts = isinstance(first, dict) and first.get("type") in (*TEXT_TYPES, *IMAGE_TYPES)
    if role == "tool" and isinstance(content, dict | list | bool) and not is_parts:
        return (to_json(content, what),)
    return read_parts(own, key, content, what, role)


def _with_reasoning_and_calls(turn: Turn, own: Fields, what: str) -> Turn:
    if key := own.find(_REASONING_KEYS):
        reasoning = to_text(own[key], f"the {key} of {what}")
        turn = replace(turn, reasoning=reasoning if reasoning.strip() else "")
    if key := own.find(_CALL_KEYS):
        turn = replace(turn, calls=read_calls(own, key, own[key], what))
    return turn


def _with_own_images(turn: Turn, own: Fields) -> Turn:
    if not (images := read_images(own, own.find(("images", "image")))):
        return turn
    return place_images([with_tags_as_places(turn)], dict(enumerate(images, 1)))[0]


def _calling_turn(own: Fields, what: str) -> Turn:
    key = own.find(_CONTENT_KEYS) or "content"
    calls = own.get(key)
    parts: tuple[Part, ...] = ()
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):  # as LLaMA-Factory has it
        thought, end, calls = to_text(calls, what).partition("</think>")
        parts = (thought + end,)
    learned = marks.read_mark(own, True, what)
    return Turn("assistant", parts, learned, calls=read_calls(own, key, calls, what))


def _add_calls(turns: list[Turn], new: Turn) -> None:
    """Calls that follow the assistant's words, or each other, are one turn with them."""
    last = turns[-1] if turns else None
    if last and last.role == "assistant" and last.learned == new.learned and not new.parts:
        turns[-1] = replace(last, calls=last.calls + new.calls)
    else:
        turns.append(new)


def _typed_part(own: Fields, what: str) -> list[Part]:
    kind = normal(str(own.get("type", ""))[:50])
    if kind in clips.PART_TYPES or own.find(clips.PART_KEYS):
        text = own.get("text")  # Qwen's parts may have both
        return [clips.read_part(own), *([to_text(text, f"a part of {what}")] if text else [])]
    parts: list[Part] = []
    sources = (
        (*_IMAGE_SOURCES, "path", "value", "base64") if kind in IMAGE_TYPES else _IMAGE_SOURCES
    )
    if key := own.find(sources):
        parts.append(read_image(own, key, own[key]))
    elif kind in IMAGE_TYPES:
        parts.append(UNNAMED)
    elif kind and kind not in TEXT_TYPES:
        raise RowError(
            "it has audio, which vlmflow does not train on"
            if "audio" in kind
            else f"{what} has a part of type {quoted(kind)}, not text, image or video"
        )
    text = None if kind in IMAGE_TYPES else own.first(*TEXT_KEYS)
    if text is None and not parts:
        raise RowError(f"a part of {what} has no text. {own.describe()}")
    if text or not parts:
        text = to_text(text, f"a part of {what}")
        is_context = (
            not marks.MARK_KEYS.isdisjoint(own) and marks.read_mark(own, True, what) is False
        )
        parts.append(Context(text) if is_context else text)
    return parts
