"""The two sides of a table's row: what is asked, and what is answered."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlmcore.config.patterns import columns_of
from vlmcore.data.cells import listed
from vlmcore.data.fields import Fields, is_blank
from vlmcore.data.layouts.draft import Draft
from vlmcore.data.layouts.filling import fill
from vlmcore.data.layouts.turns import is_turn, read_parts, read_turns
from vlmcore.data.rows import Role, Turn
from vlmcore.data.values import ClassName, is_number, is_scalar, to_text
from vlmcore.data.writing import json_text
from vlmcore.errors import RowError

_SPELLS_TURNS = re.compile(r"""\[\s*\{\s*['"](role|content)['"]""")
_PLURALS = ("answers", "captions")
_BESIDE_AN_ANSWER = {"answer_start", "answer_end", "answer_id", "answer_confidence", "raw_answer"}
_SEVERAL = "there are several right answers. The most common is learned, and evaluation takes any"


def question_turns(draft: Draft, given: Mapping[str, str] | None = None) -> list[Turn]:
    """Nothing on this side is learned, not even an assistant's earlier turn."""
    fields, header = draft.fields, draft.header
    if draft.data.prompt:
        return [Turn("user", (fill(draft.data.prompt, fields, "data.prompt", given),))]
    if not header.needs_question and header.question not in header.filled:
        return [Turn("user", ("",))]
    key = str(header.question)
    value = side_value(draft, key, header.answer or header.chosen)
    if isinstance(value, list) and len(value) > 1 and all(map(is_scalar, value)):
        raise RowError(
            f"its {key} is a list of {len(value)} texts. Give each question its own row."
        )
    turns = read_side(fields, key, value, "user")
    if key == "instruction" and not is_blank(extra := fields.get("input")):
        if len(turns) != 1 or turns[0].parts != (turns[0].text,):
            raise RowError("it has an input, so its instruction must be one text")
        spell = json_text if isinstance(extra, list | dict) else to_text
        return [Turn("user", (f"{turns[0].text}\n{spell(extra, 'input')}",))]
    return as_context(turns) if len(turns) > 1 else turns


def answer_turns(draft: Draft, key: str | None) -> list[Turn]:
    """Empty if the answer is a pair's, or if the recipe needs none and the row has none."""
    fields, header = draft.fields, draft.header
    if draft.data.answer:
        text, columns = (
            fill(draft.data.answer, fields, "data.answer"),
            columns_of(draft.data.answer),
        )
        # The pattern's own words are no answer for a row that has none.
        has_none = columns and all(c in header.names and c not in fields for c in columns)
        return [Turn("assistant", ("" if has_none else text,))]
    if key is None or (key not in header.filled and header.chosen):
        return []
    if key not in fields and not header.needs_answer:
        return []
    value = side_value(draft, key, header.question)
    may_be_several = key in _PLURALS or not isinstance(value, str)
    if (draft.data.boxes or key not in _PLURALS) and _is_one_answer(value):
        may_be_several = False
    if may_be_several and (references := _references(fields, key, listed(value))):
        value = Counter(references).most_common(1)[0][0]
        if len(set(references)) > 1:
            draft.references = tuple(sorted(references, key=lambda text: text != value))
            draft.notes.add(_SEVERAL)
    return read_side(fields, key, value, "assistant")


def side_value(draft: Draft, key: str, other_key: str | None) -> Any:
    """A table spells lists of turns as text. One side alone may be text about turns."""
    if (value := draft.fields.get(key)) is None:
        raise RowError(f"it has no {key}. {draft.fields.describe()}")
    if isinstance(value, str) and _SPELLS_TURNS.match(value):
        other = draft.fields.peek(other_key)
        if isinstance(other, str) and _SPELLS_TURNS.match(other):
            return listed(value)
    return value


def read_side(fields: Fields, key: str, value: Any, role: Role) -> list[Turn]:
    """`value` is turns, one turn, or the content of one turn of `role`."""
    if isinstance(value, str):
        return [Turn(role, (to_text(value, key),))]
    if is_turn(value):
        return read_turns(fields, key, [value])
    if isinstance(value, list) and value and is_turn(value[0]):
        return read_turns(fields, key, value)
    return [Turn(role, read_parts(fields, key, value, key, role, in_turn=False))]


def as_context(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, learned=False) if turn.role == "assistant" else turn for turn in turns]


def _is_one_answer(value: Any) -> bool:
    """Whether a list is a box, or all the classes that apply, and so no choice of answers."""
    if not isinstance(value, list):
        return False
    is_box = len(value) == 4 and all(map(is_number, value))
    return is_box or any(isinstance(item, ClassName) for item in value)


def _references(fields: Fields, key: str, value: Any) -> list[str]:
    """The texts of a list of answers: plain, or as VQA or SQuAD has them."""
    if _holds_answer(key, value, "text") and isinstance(value["text"], list):
        value = fields.open(key, value)["text"] or [""]
    if not isinstance(value, list):
        return []
    if not value:
        return [""] * (key in _PLURALS)
    for name in ("answer", "text"):
        if all(_holds_answer(key, item, name) for item in value):
            value = [fields.open(key, item).get(name) for item in value]
    if not all(map(is_scalar, value)):
        return []
    texts = [to_text(item, f"one of {key}") for item in value]
    return [text for text in texts if text.strip()] or texts


def _holds_answer(key: str, item: Any, name: str) -> bool:
    """Whether an object only wraps the answer under `name`. Any other is the answer itself."""
    if not isinstance(item, dict) or name not in item:
        return False
    others = item.keys() - {name}
    return key in _PLURALS or (others <= _BESIDE_AN_ANSWER and (name == "answer" or bool(others)))
