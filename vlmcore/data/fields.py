"""An object of a row, which remembers the keys that were read and so knows those that were not."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def normal(key: Any) -> str:
    """A key, role or column name as it is compared."""
    return str(key).strip().lower()


def is_blank(value: Any) -> bool:
    """Whether a value holds nothing, as a table's empty cell does."""
    return value is None or (isinstance(value, str | list | dict) and not value)


class Fields(Mapping[str, Any]):
    """Values by lower-case key. Getting one counts as reading it; `in` and `peek` do not.

    Arrow gives every row every key, so a null counts as absent. pandas spells it NaN.
    A reader that looks inside an object gets it through `open`, so that its keys count too.
    """

    __slots__ = ("_ignored", "_inner", "_passed_over", "_read", "_values", "names", "path")

    def __init__(
        self, record: Mapping[Any, Any], ignored: frozenset[str] = frozenset(), path: str = ""
    ) -> None:
        self.path, self._ignored = path, ignored
        self.names = tuple(map(normal, record))  # of the nulls too
        pairs = zip(self.names, record.values(), strict=True)
        self._values = {key: v for key, v in pairs if v is not None and v == v}
        self._read: set[str] = set()
        self._inner: list[Fields] = []
        self._passed_over: list[str] = []
        if len(self._values) < len(record) > len(set(self.names)):
            self._pass_over_shadowed(record)
        if ignored:
            self._pass_over_ignored()

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        self._read.add(key)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def peek(self, key: str | None) -> Any:
        return self._values.get(key)  # type: ignore[arg-type]

    def filled(self) -> tuple[str, ...]:
        """The keys whose values hold something."""
        return tuple([key for key, v in self._values.items() if v or not is_blank(v)])

    def find(self, keys: Iterable[str]) -> str | None:
        """The first of several spellings whose value holds something."""
        for key in keys:
            if key in self._values and not is_blank(self._values[key]):
                return key
        return None

    def first(self, *keys: str) -> Any:
        """The value of the first of several spellings, preferring one that holds something."""
        empty = None
        for key in keys:
            if key in self._values:
                self._read.add(key)
                if (value := self._values[key]) or not is_blank(value):
                    return value
                empty = value
        return empty

    def open(self, key: str, value: Mapping[Any, Any]) -> "Fields":
        """An object that lies under `key`, alone or in a list."""
        self._read.add(key)
        self._inner.append(inner := self.view(key, value))
        return inner

    def view(self, key: str, value: Mapping[Any, Any]) -> "Fields":
        """The same to look at, so that none of its keys counts as read or unread."""
        return Fields(value, self._ignored, f"{self.path}{key}.")

    def child(self, key: str) -> "Fields":
        """The object that is the value of `key`: the same one each time."""
        opened = (inner for inner in self._inner if inner.path == f"{self.path}{key}.")
        found = next(opened, None)
        return self.open(key, self._values[key]) if found is None else found

    def was_read(self, key: str) -> bool:
        return key in self._read

    def pass_over(self, key: str) -> None:
        """Count a key as unread, though a reader has looked at it."""
        self._passed_over.append(self.path + key)

    def left(self) -> Iterator[tuple[str, str, Any]]:
        """The path, key and value of all that nothing has read so far, at any depth."""
        if len(self._read) < len(self._values):
            for key, value in self._values.items():
                if key not in self._read and not is_blank(value):
                    yield self.path, key, value
        for inner in self._inner:
            yield from inner.left()

    def unread(self) -> set[str]:
        """Every key that holds something and was not used. One in a turn is `messages.name`."""
        found = set(self._passed_over)
        if len(self._read) < len(self._values):
            unread = self._values.keys() - self._read
            found.update(self.path + key for key in unread if not is_blank(self._values[key]))
        return found.union(*[inner.unread() for inner in self._inner]) if self._inner else found

    def describe(self) -> str:
        return f"Its keys with a value are: {', '.join(self._values)[:300]}."

    def _pass_over_shadowed(self, record: Mapping[Any, Any]) -> None:
        """Of `Answer` and `answer`, only the last is seen."""
        for key, value in record.items():
            if not is_blank(value) and self._values.get(normal(key), value) is not value:
                self.pass_over(str(key))

    def _pass_over_ignored(self) -> None:
        for key in self.names:
            if self.path + key in self._ignored and not is_blank(self._values.pop(key, None)):
                self.pass_over(key)
        self.names = tuple(key for key in self.names if self.path + key not in self._ignored)
