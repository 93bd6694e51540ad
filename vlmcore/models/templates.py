"""The chat template that a model runs under: its own or the user's, with a system prompt.

The prompt becomes a prelude of the template itself, so every library that reads the export has it.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from vlmcore.encodings import decoded
from vlmcore.errors import InputError

_MOST_BYTES = 2**20
_PRELUDE = (
    "{# system prompt #}{% if messages[0].role != 'system' %}{% set own = TEXT %}"
    "{% set messages = [{'role': 'system', 'content': own if messages[0].content is string "
    "else [{'type': 'text', 'text': own}]}] + messages %}{% endif %}{# end #}"
)
_FOUND_PRELUDE = re.compile(r"\{# system prompt #\}.*\+ messages %\}\{% endif %\}\{# end #\}")


def chosen_template(own: str, settings: Mapping[str, str]) -> str:
    """`settings` may have the text of a `chat_template`, and a `system_prompt`."""
    template = settings.get("chat_template", own)
    if (prompt := settings.get("system_prompt")) is None:
        return template
    prelude = _PRELUDE.replace("TEXT", json.dumps(prompt, ensure_ascii=False)) if prompt else ""
    # Jinja drops a line break that follows a comment, as it would not at a template's start.
    return prelude + re.sub(r"^\n", "{{ '\\n' }}", split_prelude(template)[1])


def beside_a_video(special: str, template: str) -> str:
    """`template`, but `special` for a conversation with a video. A prelude serves both."""
    prelude, usual = split_prelude(template)
    parts = "messages | map(attribute='content') | reject('string') | sum(start=[])"
    has_video = f"{{% if {parts} | selectattr('type', 'eq', 'video') | list %}}"
    return prelude + has_video + special + "{% else %}" + usual.rstrip("\n") + "{% endif %}"


def split_prelude(template: str) -> tuple[str, str]:
    end = found.end() if (found := _FOUND_PRELUDE.match(template)) else 0
    return template[:end], template[end:]


def read_template(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"model.chat_template: {path} is past the limit of 1 MiB")
        text = decoded(path.read_bytes(), f"model.chat_template: {path}")
        render_jinja_template([], chat_template=text)
    except OSError as error:
        raise InputError(f"model.chat_template: {path}: {error.strerror}") from None
    except TemplateSyntaxError as error:
        raise InputError(f"model.chat_template: {path} line {error.lineno}: {error}") from None
    if path.suffix == ".json" or "messages" not in text:
        raise InputError(f"model.chat_template: {path} should be a Jinja template over `messages`")
    return text
