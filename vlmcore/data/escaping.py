"""Values as the cells of a table that a spreadsheet will not run, and back again.

Text that would be a formula gets an apostrophe before it, and a list or object is written as JSON.
A table that needs either has one more column, `COLUMN`, which lists each row's cells that are JSON.
Only a table with that column is turned back, so one from elsewhere is read as it stands.
"""

import re
from typing import Any

from vlmcore.data.cells import from_json

COLUMN = "vlmflow_json"
# Text that has apostrophes there already gets one more, so that exactly one always comes off.
_FORMULA = re.compile(r"'*+(?:[\t\n]|\s*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE = re.compile(r"-(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")


def escaped(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def restored(record: Any) -> Any:
    """A record of a table that has `COLUMN`, as it was before it was written."""
    if not isinstance(record, dict):
        return record
    names = from_json(record.pop(COLUMN))
    texts = {_unescaped(name): _unescaped(cell) for name, cell in record.items()}
    in_json = names if isinstance(names, list) else ()
    return {name: from_json(text) if name in in_json else text for name, text in texts.items()}


def _unescaped(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text
