"""Whether a list or object in a row is the parts of a turn, or data that stands as JSON."""

import re
from typing import Any

from vlmcore.data.fields import Fields, normal
from vlmcore.data.layouts import clips, marks

TEXT_TYPES = ("text", "input_text", "output_text")
IMAGE_TYPES = ("image", "image_url", "input_image")
TEXT_KEYS = ("text", "value", "content")
_TYPES = frozenset((*TEXT_TYPES, *IMAGE_TYPES, *clips.PART_TYPES))
# A turn with such a part is rejected for it, and must not be learned as JSON.
_OTHER_TYPES = re.compile(r"(.*_)?(thinking|reasoning|refusal|audio(_url)?|tool_(use|call|result))")
_MEDIA_KEYS = frozenset(("image", "image_url", *clips.PART_KEYS, "audio", "audio_url"))
_MARK_KEYS = marks.MARK_KEYS - {"weight"}  # which goods have too
_PART_KEYS = frozenset(
    (
        *("type", "url", "path", "base64", *TEXT_KEYS, *_MEDIA_KEYS, *_MARK_KEYS),
        *("annotations", "cache_control", "citations", "detail", "index", "logprobs"),  # of APIs
    )
)


def is_data(fields: Fields, key: str, content: Any, *, is_answer: bool, in_turn: bool) -> bool:
    """Whether the list or object under `key` is JSON to be spelled out, and not parts."""
    items = content if isinstance(content, list) else [content]
    objects = [fields.view(key, item) for item in items if isinstance(item, dict)]
    kinds = {_kind(own) for own in objects}
    keys = {name for own in objects for name in own.filled()}
    if not is_answer:  # a prompt's parts come in many spellings, so only plain records are data
        is_one_text = len(items) == 1 and not keys.isdisjoint(TEXT_KEYS)
        is_plain = kinds == {""} and keys.isdisjoint({*_MEDIA_KEYS, "url", "messages"})
        return is_plain and not is_one_text and all(map(_has_own_keys, objects))
    if in_turn and any(map(_OTHER_TYPES.fullmatch, kinds)):
        return False
    if not objects or not kinds <= {"", *_TYPES}:
        return True
    if in_turn and "" not in kinds:  # one text with a key to spare is still a text
        texts = [own for own in objects if _kind(own) in TEXT_TYPES]
        return len(texts) > 1 and any(map(_has_own_keys, texts))
    if any(map(_has_own_keys, objects)):
        return True
    if kinds != {""} or (keys & _MARK_KEYS and keys.intersection(TEXT_KEYS)):
        return False
    # Qwen's and Bedrock's turns have parts with no type, as in [{"text": "A cat."}].
    is_one_text = content == items[:1] and isinstance(objects[0].first(*TEXT_KEYS), str)
    return not (in_turn and isinstance(content, list) and (is_one_text or keys & _MEDIA_KEYS))


def _kind(own: Fields) -> str:
    return normal(str(own.peek("type") or "")[:50])


def _has_own_keys(own: Fields) -> bool:
    """Whether it says more than a part does."""
    return bool(set(own.filled()) - _PART_KEYS - (marks.MARK_KEYS if _kind(own) else set()))
