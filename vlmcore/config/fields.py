"""The base class of every config section, and the field types that they share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+){0,2}|[\w.-]+@latest")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_assignment=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class TypedInShell(str):
    """A value from a `KEY=VALUE` override. As a path it is relative to the working folder."""


def _absolute(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    if not str(value).strip():
        raise ValueError("the path is empty")
    from_file = info.context and not isinstance(value, TypedInShell)
    base = info.context["folder"] if info.context and from_file else Path.cwd()
    return os.path.normpath(base / Path(str(value).strip().replace("\\", "/")).expanduser())


def _absolute_unless_hub_name(value: Any, info: ValidationInfo) -> Any:
    path = _absolute(value, info)
    if not isinstance(value, str) or Path(path).exists():
        return path
    name = value.strip()
    is_file = name.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)
    return name if _HUB_NAME.fullmatch(name) and not is_file else path


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | Path) else value


LocalPath = Annotated[str, BeforeValidator(_absolute)]
PathOrHubName = Annotated[str, BeforeValidator(_absolute_unless_hub_name)]
Sources = Annotated[list[PathOrHubName], BeforeValidator(as_list)]
Names = Annotated[list[str], BeforeValidator(as_list)]
