"""What `prepare` tells about the rows that it kept: unread keys, notes and layouts, with counts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vlmcore.data.rows import Image, Row, Turn, Video

KINDS = ("unread_keys", "notes", "layouts")
OTHERS = "(others)"
_MOST_NAMES = 200  # keys may be ids, each in one row
_LONGEST_KEY = 80

_Tally = dict[str, dict[str, Any]]  # for each name: `rows`, and the first one's `file` and `row`


@dataclass
class Findings:
    """Counts of each such thing, with the first row that had it."""

    tallies: dict[str, _Tally] = field(default_factory=lambda: {kind: {} for kind in KINDS})

    def note(self, row: Row, where: dict[str, Any]) -> None:
        for key in row.fields.unread():
            self._count("unread_keys", printable_key(key), 1, where)
        for note in sorted(row.notes):
            self._count("notes", note, 1, where)
        self._count("layouts", _layout(row), 1, where)

    def add(self, tallies: dict[str, _Tally]) -> None:
        """The tallies of rows that come later."""
        for kind in KINDS:
            for name, found in tallies.get(kind, {}).items():
                self._count(kind, name, found["rows"], found)

    def report(self) -> dict[str, Any]:
        unread, notes, layouts = (self.tallies[kind] for kind in KINDS)
        return {
            "unread_keys": {
                key: found["rows"]
                for key, found in sorted(unread.items(), key=lambda x: (-x[1]["rows"], x[0]))
            },
            "notes": [{"note": note, **found} for note, found in notes.items()],
            "layouts": [{"layout": layout, **found} for layout, found in layouts.items()],
        }

    def _count(self, kind: str, name: str, rows: int, first: dict[str, Any]) -> None:
        tally = self.tallies[kind]
        if name not in tally and len(tally) >= _MOST_NAMES:
            name = OTHERS
        if name in tally:
            tally[name]["rows"] += rows
        else:
            tally[name] = {"rows": rows, "file": first["file"], "row": first["row"]}


def printable_key(key: str) -> str:
    return key[:_LONGEST_KEY].encode(errors="replace").decode() or "(unnamed)"


def _layout(row: Row) -> str:
    """Its layout, and whatever else changes how the model sees it."""
    found = {"a pair": row.rejected, "boxes": row.objects, "several answers": row.references}
    traits = [*_turn_traits(row.turns), *(name for name, value in found.items() if value)]
    return f"{row.layout}, with {', '.join(traits)}" if traits else row.layout


def _turn_traits(turns: tuple[Turn, ...]) -> Iterable[str]:
    found = set()
    for turn in turns:
        if turn.tools or turn.calls or turn.role == "tool":
            found.add("tools")
        if turn.reasoning:
            found.add("reasoning")
        if turn.learned is not None:
            found.add("marked turns")
        for part in turn.parts:
            if type(part) is not str:
                found.add({Image: "images", Video: "video"}.get(type(part), "marked turns"))
    return sorted(found)
