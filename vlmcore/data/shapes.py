"""From a record to a `Row`: its layout's turns, and then what any layout may come with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vlmcore.config.data import Data
from vlmcore.config.patterns import columns_of
from vlmcore.data import limits
from vlmcore.data.benchmarks import as_plain_row
from vlmcore.data.cells import listed
from vlmcore.data.fields import Fields, normal
from vlmcore.data.headers import PAIRS
from vlmcore.data.layouts import clips, pictures
from vlmcore.data.layouts.draft import Draft
from vlmcore.data.layouts.filling import fill
from vlmcore.data.layouts.grounding import read_objects
from vlmcore.data.layouts.header import FILE_NAME_KEYS, Header
from vlmcore.data.layouts.pairs import with_preference
from vlmcore.data.layouts.table import LAYOUTS, Layout
from vlmcore.data.layouts.tools import TOOL_KEYS, read_tools
from vlmcore.data.layouts.turns import read_turns
from vlmcore.data.layouts.unread import refuse_unread_content
from vlmcore.data.rows import Image, Row, Turn, Video, images_of, media_of
from vlmcore.data.values import kind_of, to_json, to_text
from vlmcore.errors import RowError

_REMEMBERED_HEADERS = 256
_Names = tuple[str, ...]


@dataclass(frozen=True)
class Shapes:
    """Reads rows. Where `images` is false, `<image>` is plain text and an image is an error."""

    data: Data
    images: bool
    needs_answer: bool = True  # else a plain row may be a question alone
    needs_question: bool = True  # else no model will see the row, only a metric
    videos: bool = False
    _known: dict[tuple[_Names, _Names], tuple[Header, Layout | None, str]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def is_header(self, names: Sequence[str]) -> bool:
        if self.data.benchmark:  # its own columns are judged row by row
            return len(names) > 1
        keys = tuple(map(normal, names))
        header, layout, _ = self._recognise(keys, keys)
        if layout is None or not (self.data.prompt or self.data.answer):
            return layout is not None
        # A fixed text needs no column, so a title above the header would fit too.
        patterns = filter(None, (self.data.prompt, self.data.answer, self.data.image_path))
        columns = {name for pattern in patterns for name in columns_of(pattern)}
        known = header.conversation or header.question or header.answer or header.image
        known = known or header.video
        return bool(known or header.find(FILE_NAME_KEYS) or columns.intersection(keys))

    def parse(self, record: Any) -> Row:
        if isinstance(record, RowError):
            raise record
        if not isinstance(record, dict):
            raise RowError(f"it is {kind_of(record)}, not an object with keys")
        plain = as_plain_row(self.data.benchmark, record) if self.data.benchmark else record
        fields = Fields(plain, self._ignored)
        header, layout, name = self._recognise(fields.names, fields.filled())
        if layout is None:
            raise RowError(self._why_no_layout(header, fields))
        draft = Draft(fields, header, self.data)
        turns = layout.read(draft)
        if header.chosen or header.rejected:
            turns = with_preference(draft, turns)
        turns = self._with_earlier_turns(draft, turns)
        _require_within_limits(turns, draft.rejected)
        objects = read_objects(fields, turns) if "objects" in header.filled else None
        turns = _with_tools(draft, _from_first_user_turn(self._with_images(draft, turns), draft))
        if self.data.learn == "last_answer":
            for number in [n for n, turn in enumerate(turns) if turn.is_learned][:-1]:
                turns[number] = replace(turns[number], learned=False)
        return Row(
            turns=tuple(turns),
            fields=fields,
            record=record,
            layout=name,
            label_key=self._column(fields, "label", ("label", "kto_tag")) or "label",
            references=draft.references,
            rejected=draft.rejected,
            rejected_key=header.rejected or "",
            objects=objects,
            notes=draft.notes,
        )

    @cached_property
    def _ignored(self) -> frozenset[str]:
        return frozenset(map(normal, self.data.ignore_keys))

    def _recognise(self, names: _Names, filled: _Names) -> tuple[Header, Layout | None, str]:
        if (found := self._known.get((names, filled))) is None:
            if len(self._known) == _REMEMBERED_HEADERS:
                self._known.clear()
            header = Header(self.data, self.needs_answer, names, filled, self.needs_question)
            layout = next((layout for layout in LAYOUTS if layout.fits(header)), None)
            found = header, layout, layout.name.format(header) if layout else ""
            self._known[names, filled] = found
        return found

    def _column(self, fields: Fields, column: str, defaults: _Names) -> str | None:
        if not (chosen := getattr(self.data.columns, column)):
            return fields.find(defaults)
        if normal(chosen) not in fields.names:
            raise RowError(f"it has no {chosen!r} (data.columns.{column}). {fields.describe()}")
        return normal(chosen)

    def _with_earlier_turns(self, draft: Draft, turns: list[Turn]) -> list[Turn]:
        """A `history` is learned too, as in LLaMA-Factory and ms-swift, unless in a pair."""
        fields, has_system = draft.fields, turns[0].role == "system"
        if "history" in draft.header.filled and (history := listed(fields["history"])):
            earlier = read_turns(fields, "history", history)
            if draft.header.chosen:
                earlier = [replace(t, learned=False) if t.is_learned else t for t in earlier]
            turns = [*turns[:has_system], *earlier, *turns[has_system:]]
        key = self._column(fields, "system", ("system_prompt", "system"))
        if key in draft.header.filled and turns[0].role != "system":
            turns.insert(0, Turn("system", (to_text(fields[key], "the system prompt"),)))
        return turns

    def _with_images(self, draft: Draft, turns: list[Turn]) -> list[Turn]:
        images, turns = self._listed_images(draft), clips.with_videos(draft, turns)
        if not self.videos and Video in map(type, media_of(turns)):
            key = draft.header.video
            raise RowError(
                "it has video, which this model or recipe does not take. sft, predict and evaluate "
                "take it with Qwen-VL, Qwen3.5 and SmolVLM2."
                + f" To go without it, set data.ignore_keys: [{key}]"
                * bool(key)
            )
        if self.images:
            turns = list(map(pictures.with_tags_as_places, turns))
        if self.needs_question:
            refuse_unread_content(draft, turns, list(images.values()), self.images)
        if not self.images:
            if images or images_of(turns):
                raise RowError("it has an image, and this model or recipe takes text only")
            return turns
        placed = pictures.place_images(turns, images)
        if images and draft.header.image and not {*images.values()} <= {*images_of(placed)}:
            draft.fields.pass_over(draft.header.image)  # the turns name their own
        return placed

    def _listed_images(self, draft: Draft) -> dict[int, Image]:
        """The images that lie beside the turns, by the numbers that tags may call them."""
        fields, header, pattern = draft.fields, draft.header, self.data.image_path
        if pattern and not (header.image and not set(columns_of(pattern)) <= set(header.names)):
            path = fill(pattern, fields, "data.image_path")
            has_gap = any(c in header.names and c not in header.filled for c in columns_of(pattern))
            return {} if has_gap else {1: Image(path)}
        key = header.image
        if not header.has_image_column and not self.data.columns.image:
            key = header.find(FILE_NAME_KEYS)
            key = key if pictures.looks_like_image(fields.peek(key)) else None
        found = dict(enumerate(pictures.read_images(fields, key), 1))
        for number, key in header.numbered_images.items():
            if number not in found and pictures.looks_like_image(fields.peek(key)):
                found[number] = pictures.read_images(fields, key)[0]
        return found

    def _why_no_layout(self, header: Header, fields: Fields) -> str:
        columns = self.data.columns
        chosen = filter(None, (columns.messages, columns.question, columns.answer))
        if missing := [name for name in chosen if normal(name) not in header.names]:
            return f"it has no {missing[0]!r} (data.columns). {fields.describe()}"
        if header.has_question:
            lacking, advice = dict(PAIRS).get(str(header.question), "answer"), "columns.answer"
        elif header.answer or self.data.answer:
            lacking, advice = "question", "columns.question or data.prompt"
        else:
            lacking, advice = "list of turns, and no question and answer", "columns"
        return f"it has no {lacking}. {fields.describe()} For other names, set data.{advice}."


def _require_within_limits(turns: list[Turn], rejected: Turn | None) -> None:
    size = parts = 0
    for turn in (*turns, rejected) if rejected else turns:
        size += len(turn.text) + len(turn.reasoning)
        parts += len(turn.parts) + len(turn.calls)
        for call in turn.calls:
            size += len(to_json(call.arguments, "a tool call"))
    limits.require_at_most(size, limits.MAX_TEXT_CHARACTERS, "characters")
    limits.require_at_most(len(turns), limits.MAX_TURNS, "turns")
    limits.require_at_most(parts, limits.MAX_PARTS, "parts")


def _from_first_user_turn(turns: list[Turn], draft: Draft) -> list[Turn]:
    first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None:
        raise RowError("it has no user turn")
    is_empty = not turns[first].text.strip() and not media_of([turns[first]])
    if is_empty and draft.header.needs_question:
        raise RowError("its question is empty")
    if len(opening := [turn for turn in turns[:first] if turn.role == "system"]) < first:
        draft.notes.add("an assistant's turn before the first user turn is left out")
    return [*opening, *turns[first:]]


def _with_tools(draft: Draft, turns: list[Turn]) -> list[Turn]:
    key = draft.fields.find(TOOL_KEYS)
    if tools := read_tools(draft.fields[key]) if key else draft.tools:
        size = len(to_json(tools, "a tool"))
        limits.require_at_most(size, limits.MAX_TEXT_CHARACTERS, "characters of tools")
        turns[0] = replace(turns[0], tools=tools)
    return turns
