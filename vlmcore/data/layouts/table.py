"""Every layout: how it is told by its keys, and the function that reads its turns.

To add one, write such a function and list it in `LAYOUTS`. Images, history, tools, a system
prompt and a rejected answer may come with any layout, so `shapes.py` reads those.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vlmcore.config.patterns import columns_of
from vlmcore.data.layouts.choices import read_choices
from vlmcore.data.layouts.draft import Draft
from vlmcore.data.layouts.header import Header
from vlmcore.data.layouts.sides import answer_turns, question_turns
from vlmcore.data.layouts.tools import TOOL_KEYS, read_tools
from vlmcore.data.layouts.turns import read_turns
from vlmcore.data.rows import Turn
from vlmcore.errors import RowError


@dataclass(frozen=True)
class Layout:
    """One way of writing a row down."""

    name: str  # it may show the header's keys, as in {0.question}
    fits: Callable[[Header], object]
    read: Callable[[Draft], list[Turn]]


def _conversation(draft: Draft) -> list[Turn]:
    key = str(draft.header.conversation)
    if draft.data.prompt or draft.data.answer:
        draft.notes.add(f"data.prompt and data.answer do not apply, since the turns are in {key}")
    return read_turns(draft.fields, key, draft.fields.get(key))


def _request(draft: Draft) -> list[Turn]:
    """OpenAI's preference rows keep the conversation and its tools under `input`."""
    if not isinstance(draft.fields.peek("input"), dict):
        return _question_and_answer(draft)
    request = draft.fields.child("input")
    if key := request.find(TOOL_KEYS):
        draft.tools = read_tools(request[key])
    return read_turns(request, "messages", request.get("messages"))


def _multiple_choice(draft: Draft) -> list[Turn]:
    if (choices := read_choices(draft)) is None:
        return _question_and_answer(draft)
    *earlier, question = question_turns(draft, choices.as_column)
    answer = answer_turns(draft, draft.header.answer)
    is_placed = set(choices.keys) <= set(columns_of(draft.data.prompt or ""))
    has_own_list = not is_placed and choices.stand_in(question.text)
    if not is_placed and not has_own_list:
        question = choices.added_to(question)
    return [*earlier, question, *choices.lettered(answer, draft, has_own_list)]


def _caption(draft: Draft) -> list[Turn]:
    if not draft.data.prompt:
        raise RowError(
            f"it has an image and its {draft.header.caption}, and no question. Give one for all "
            'rows, as in data.prompt: "Describe the image.", or name the columns in data.columns.'
        )
    question = question_turns(draft)
    is_asked = draft.fields.was_read(str(draft.header.caption))
    return question + answer_turns(draft, None if is_asked else draft.header.caption)


def _question_and_answer(draft: Draft) -> list[Turn]:
    return question_turns(draft) + answer_turns(draft, draft.header.answer)


def _nothing_but_a_pair(draft: Draft) -> list[Turn]:
    """Both sides hold the prompt, which `pairs.py` finds."""
    return []


def _is_table(header: Header) -> bool:
    return header.has_question and header.has_answer


def _is_built(header: Header) -> bool:
    """Whether the config builds a side of this row from columns that it has."""
    patterns = filter(None, (header.data.prompt, header.data.answer))
    columns = {name.partition(".")[0] for pattern in patterns for name in columns_of(pattern)}
    return bool(columns) and columns <= set(header.filled) and _is_table(header)


LAYOUTS = (
    Layout("{0.conversation}", lambda h: h.conversation and not _is_built(h), _conversation),
    Layout("input", lambda h: h.question == "input" and h.chosen, _request),
    Layout(
        "multiple choice",
        lambda h: _is_table(h) and (h.options or h.option_columns),
        _multiple_choice,
    ),
    Layout("captions", lambda h: h.caption, _caption),
    Layout("data.prompt", lambda h: _is_table(h) and h.data.prompt, _question_and_answer),
    Layout(
        "{0.answer}", lambda h: _is_table(h) and h.answer and not h.question, _question_and_answer
    ),
    Layout(
        "{0.question} and {0.answer}", lambda h: _is_table(h) and h.answer, _question_and_answer
    ),
    Layout("{0.question}", _is_table, _question_and_answer),
    Layout("chosen and rejected", lambda h: h.chosen and h.rejected, _nothing_but_a_pair),
)
