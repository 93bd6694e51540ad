"""From a config's YAML to plain values: within limits, and with text kept as it was typed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from vlmcore.encodings import decoded
from vlmcore.errors import InputError

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # counting an alias as all that it stands for
MAX_DEPTH = 32
_TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels"
_TAG = "tag:yaml.org,2002:"
_PATH_KEYS = re.compile(
    r"data\.(train|eval|image_root|image_path|image_prefix)|(model|store)\.path"
)
_BACKSLASHES = "Inside double quotes a backslash starts an escape. Use single quotes, or /."
_PASTED = {
    r"^ *\t": "is indented with a tab, and YAML takes spaces only",
    r"^ *\xa0|:\xa0|\xa0:": "has a no-break space. Type a plain one",
    r"^```": "is a Markdown code fence. Remove it",
    r"[:-] +[\u201c\u2018]": "has curly quotes. Type straight ones",
    r"^ *[\w.]+ *=": "has = after its key, and YAML takes `key: value`",
    r"^ *\w+:[^\s/]": "lacks a space after its colon",
}


@dataclass(frozen=True)
class Scalar:
    """What YAML reads as a number or a truth. Only its setting knows if `1.10` is meant as text."""

    text: str
    value: int | float | bool


class _Constructor(SafeConstructor):
    def construct_number(self, node: ScalarNode) -> Scalar:
        return Scalar(node.value, SafeConstructor.yaml_constructors[node.tag](self, node))


for _kind in ("int", "float", "bool"):
    _Constructor.add_constructor(_TAG + _kind, _Constructor.construct_number)
# No setting is a date.
_Constructor.add_constructor(f"{_TAG}timestamp", SafeConstructor.construct_yaml_str)


def read_yaml_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a config may be at most 1 MiB. Is this a data file?")
    return decoded(content, path)


def parse_yaml(text: str, origin: str, key: str = "") -> Any:
    """`key` is the setting that the text is the value of, unless it is a whole config."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        if (node := yaml.compose(text)) is None:
            return None
        return yaml.constructor.construct_document(_checked(node, key, 0, count(1)))
    except RecursionError:
        raise InputError(f"{origin}: {_TOO_DEEP}") from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    except (YAMLError, ValueError, TypeError, LookupError) as error:  # constructors raise these too
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        advice = f". {_BACKSLASHES}" if "escape" in problem else ""
        raise InputError(f"{where}: not valid YAML: {problem}{advice}") from None


def pasted_marks(text: str) -> list[str]:
    """Likely causes of a config's refusal, which an editor hides or a parser cannot name."""
    found: dict[str, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        for pattern, cause in _PASTED.items():
            if re.search(pattern, line[:200].partition("#")[0]):
                found.setdefault(cause, number)
    return [f"Line {number} {cause}." for cause, number in found.items()]


def _checked(node: Node, key: str, depth: int, values: Iterator[int]) -> Node:
    """A copy without aliases, which could otherwise stand for billions of values."""
    if depth > MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    if next(values) > MAX_VALUES:
        raise InputError(f"it is past the limit of {MAX_VALUES:,} values, with its aliases")
    if isinstance(node, SequenceNode):
        items = [_checked(item, key, depth + 1, values) for item in node.value]
        return SequenceNode(node.tag, items, node.start_mark)
    if isinstance(node, MappingNode):
        pairs = [
            (_checked(name, "", depth + 1, values), _checked(v, _key(key, name), depth + 1, values))
            for name, v in node.value
        ]
        return MappingNode(node.tag, pairs, node.start_mark)
    assert isinstance(node, ScalarNode)
    if node.style == '"' and _PATH_KEYS.fullmatch(key) and re.search("[\0-\x1f]", node.value):
        raise InputError(f"{key} = {node.value!r}: {_BACKSLASHES}")
    return node


def _key(section: str, name: Node) -> str:
    if not isinstance(name, ScalarNode) or name.tag == f"{_TAG}merge":
        return section
    return f"{section}.{name.value}".removeprefix(".")
