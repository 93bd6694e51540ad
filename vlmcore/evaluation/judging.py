"""What `prepare` keeps of a row for scoring its answer, besides its question and references."""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from vlmcore.config.run import Config
from vlmcore.data.fields import is_blank, normal
from vlmcore.data.rows import Row
from vlmcore.data.writing import as_json
from vlmcore.encodings import require_utf_8

JUDGED_COLUMNS = [
    ("question", pa.string()),
    ("answer", pa.string()),
    ("references", pa.list_(pa.string())),  # all right answers, if there are several
    ("category", pa.string()),  # under `evaluate.by`
    ("record", pa.large_string()),  # the row as JSON, for a metric of the user's own
]


@dataclass(frozen=True)
class Judging:
    """Which of a row's other fields a metric will read."""

    by: str | None = None
    keeps_record: bool = False

    @classmethod
    def of(cls, config: Config) -> Self:
        by = config.scoring and config.scoring.by
        return cls(normal(by) if by else None, bool(config.own_functions))

    @property
    def description(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def columns(self, row: Row) -> dict[str, str]:
        found = {}
        if self.by and not is_blank(value := row.fields.get(self.by)):
            found["category"] = value.strip() if isinstance(value, str) else as_json(value)
        if self.keeps_record:
            found["record"] = as_json(_without_bytes(row.record))
        return {name: require_utf_8(text, f"its {name}") for name, text in found.items()}


def _without_bytes(value: Any) -> Any:
    """An embedded image would be stored twice."""
    if isinstance(value, dict):
        return {key: _without_bytes(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    return None if isinstance(value, bytes) else value
