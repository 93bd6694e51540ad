"""The base class of every config section, and the field types that they share."""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

TAR_SUFFIXES = (".tar", ".tgz")
DATA_SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv", ".xlsx"),
    *TAR_SUFFIXES,
)
ROWS_IN_MEMORY = "For rows in memory, give `vlmflow.run` the whole config as a dict"
KEYS_VARIABLE = "VLMFLOW_KEYS"  # ADDRESS=KEY, with commas between
_NAME_A_SERVER = ("url", "path", "model", "models", "judge", "teacher", "server", "baseline")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*(@[\w.-]+)?)?(:[\w.-]+){0,2}|[\w.-]*@[\w.-]+")
_IN_BUCKET = re.compile(r"(s3|gs|oss)://", re.IGNORECASE)
_CREDENTIALS = re.compile(r"://([^/]*[:@]|.*\?.*=)")


class Section(BaseModel):
    """A group of settings, which refuses unknown keys."""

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
        """A key with nothing under it is an empty section, mapping or list."""
        if not isinstance(value, dict):
            return {} if value is None else value
        kinds = {key: get_origin(field.annotation) for key, field in cls.model_fields.items()}
        empty = {
            k: kinds[k] for k, v in value.items() if v is None and kinds.get(k) in (dict, list)
        }
        return value | {key: kind() for key, kind in empty.items() if kind}

    @model_validator(mode="before")
    @classmethod
    def _refuse_credentials(cls, value: Any) -> Any:
        """Here, because an error of the field itself would repeat its value."""
        for key, given in value.items() if isinstance(value, dict) else ():
            for text in given if isinstance(given, list) else [given]:
                if isinstance(text, str) and has_credentials(text.strip()):
                    raise ValueError(
                        f"{key} may hold only a bucket and a path. Put keys and the endpoint in "
                        "the environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
                    )
                if key in _NAME_A_SERVER and is_address(text) and {*"@?"} & {*text.split("#")[0]}:
                    raise ValueError(
                        f"{key} may hold no key or query. Put the key in {KEYS_VARIABLE}"
                    )
        return value


class TypedInShell(str):
    """A value from a `KEY=VALUE` override. As a path it is relative to the working folder."""


def is_address(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().startswith(("http://", "https://"))


def in_bucket(name: str) -> bool:
    return bool(_IN_BUCKET.match(name))


def has_credentials(name: str) -> bool:
    return in_bucket(name) and bool(_CREDENTIALS.search(name))


def tidy_address(address: str) -> str:
    """One spelling for each address, which never leads out of its bucket."""
    scheme, _, rest = address.strip().replace("\\", "/").partition("://")
    bucket, _, path = rest.partition("/")
    return f"{scheme.lower()}://{bucket}{posixpath.normpath('/' + path.lstrip('/'))}".rstrip("/")


def _address(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not in_bucket(value.strip()) or not re.match(r"\w+://\w[\w.-]*(/|$)", value.strip()):
        raise ValueError("should be an address such as s3://bucket/folder (or gs://, oss://)")
    return tidy_address(value)


def _or_address(local: Callable[[Any, ValidationInfo], Any]) -> BeforeValidator:
    def check(value: Any, info: ValidationInfo) -> Any:
        is_address = isinstance(value, str) and in_bucket(value.strip())
        return _address(value) if is_address else local(value, info)

    return BeforeValidator(check)


def absolute(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    if in_bucket(str(value).strip()):
        raise ValueError("should be on a local or mounted disk")
    if not str(value).strip():
        raise ValueError("the path is empty")
    from_file = info.context and not isinstance(value, TypedInShell)
    base = info.context["folder"] if info.context and from_file else Path.cwd()
    return os.path.normpath(base / Path(str(value).strip().replace("\\", "/")).expanduser())


def _absolute_unless_hub_name(value: Any, info: ValidationInfo) -> Any:
    path = absolute(value, info)
    if not isinstance(value, str) or Path(path).exists():
        return path
    name = value.strip()
    is_file = name.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)
    return name if _HUB_NAME.fullmatch(name) and not is_file else path


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | Path) else value


def _only_a_list(value: Any) -> Any:
    if not isinstance(value, list | tuple):  # a DataFrame would give its columns
        raise ValueError(f"should be a path or a list of paths. {ROWS_IN_MEMORY}")
    return value


LocalPath = Annotated[str, BeforeValidator(absolute)]
BucketAddress = Annotated[str, BeforeValidator(_address)]
PathOrBucket = Annotated[str, _or_address(absolute)]
PathOrHubName = Annotated[str, _or_address(_absolute_unless_hub_name)]
Sources = Annotated[list[PathOrHubName], BeforeValidator(_only_a_list), BeforeValidator(as_list)]
Names = Annotated[list[str], BeforeValidator(as_list)]
