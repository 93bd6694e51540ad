"""Bytes as text. A byte-order mark says UTF-16, as Windows writes it. All else is UTF-8."""

import io
import json
from typing import IO, Any

from vlmcore.errors import InputError, RowError

SAVE_AS_UTF_8 = "Save the file as UTF-8 (in Excel, CSV UTF-8)."


def decoded(content: bytes, name: object) -> str:
    """A small file's text, with its line ends as `\\n`."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def as_text(raw: Any) -> IO[str]:
    # Bytes that are not text survive as surrogates, so that the row they are in can be named.
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")


def require_utf_8(text: str, what: str) -> str:
    """Refuses text in which `as_text` met a byte of another encoding."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(0, error.start - 20) : error.start])
        raise RowError(f"{what} is not UTF-8 after {near}. {SAVE_AS_UTF_8}") from None
    return text
