"""From a YAML file and `KEY=VALUE` overrides to a checked config."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from vlmcore.config.chair_dpo import ChairDpoConfig
from vlmcore.config.elbo_kto import ElboKtoConfig
from vlmcore.config.fields import TypedInShell
from vlmcore.config.monet import MonetConfig
from vlmcore.config.run import Config
from vlmcore.config.sft import SftConfig
from vlmcore.errors import InputError

CONFIGS: dict[str, type[Config]] = {
    "elbo_kto": ElboKtoConfig,
    "sft": SftConfig,
    "monet": MonetConfig,
    "chair_dpo": ChairDpoConfig,
}
MAX_CONFIG_BYTES = 2**20


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML config. `overrides` are `KEY=VALUE`."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: a config may be at most 1 MiB. Is this a data file?")
    settings = _parse_yaml(content, str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected settings such as `recipe: elbo_kto`")
    return build_config(settings, overrides, origin=str(path), folder=path.absolute().parent)


def build_config(
    settings: Mapping[str, Any],
    overrides: Iterable[str] = (),
    origin: str = "config",
    folder: Path | None = None,
) -> Config:
    """Check `settings`. Errors name `origin`, and relative paths start at `folder`."""
    settings = deepcopy(dict(settings))
    for override in overrides:
        _apply(settings, override)
    recipe = settings.get("recipe")
    if not isinstance(recipe, str) or recipe not in CONFIGS:
        found = "missing" if recipe is None else f"{recipe!r} is unknown"
        raise InputError(f"{origin}: recipe: {found}. The recipes are {', '.join(CONFIGS)}.")
    try:
        return CONFIGS[recipe].model_validate(settings, context={"folder": folder or Path.cwd()})
    except ValidationError as error:
        raise InputError(_explain(error, CONFIGS[recipe], origin)) from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"epochs": 1}}` as `{"train.epochs": 1}`."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The section class that a field holds, if it holds one."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def descriptions(section: type[BaseModel], prefix: str = "") -> dict[str, str]:
    """What each key means. One that a recipe only gives another default has its base's words."""
    found = {}
    for base in reversed(section.__mro__):
        for name, field in getattr(base, "model_fields", {}).items():
            if field.description:
                found[prefix + name] = " ".join(field.description.split())
            if inner := section_of(field.annotation):
                found |= descriptions(inner, f"{prefix}{name}.")
    return found


def _parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(content)
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise InputError(f"{where}: not valid YAML: {problem}") from None


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} is not of the form KEY=VALUE, as in train.epochs=2")
    *sections, name = key.strip().split(".")
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise InputError(f"{override}: {section} is a value, not a section")
    # Only structures and literals go through YAML, so `*.jsonl` and `a #b` stay as typed.
    structured = text.lstrip().startswith(("[", "{", '"', "'")) or _is_literal(text)
    settings[name] = _mark(_parse_yaml(text, override) if structured else text)


def _is_literal(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return text.lower() in ("", "null", "true", "false")
    return True


def _mark(value: Any) -> Any:
    if isinstance(value, list):
        return [_mark(item) for item in value]
    if isinstance(value, dict):
        return {key: _mark(item) for key, item in value.items()}
    return TypedInShell(value) if isinstance(value, str) else value


def _explain(error: ValidationError, root: type[BaseModel], origin: str) -> str:
    keys = list(_keys(root))
    problems: dict[str, list[str]] = {}
    for details in error.errors():
        key, problem = _problem(details, keys)
        problems.setdefault(key, []).append(problem)
    return "\n".join(
        ": ".join(filter(None, (origin, key, ", or ".join(dict.fromkeys(found)))))
        for key, found in problems.items()
    )


def _problem(details: ErrorDetails, keys: list[str]) -> tuple[str, str]:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        nearest = _nearest(key, keys)
        return key, "unknown key" + (f". Did you mean {nearest}?" if nearest else "")
    while key and key not in keys:  # pydantic appends the member of a union that it tried
        key = key.rpartition(".")[0]
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if details["type"] == "missing":
        return key, "missing"
    if details["type"] == "model_type":
        message = "should be a section of keys"
    if isinstance(details["input"], str | int | float):
        return f"{key} = {details['input']!r}", message
    return key, message


def _nearest(key: str, keys: list[str]) -> str | None:
    section, _, name = key.lower().rpartition(".")
    names = {known: known.rpartition(".") for known in keys}
    siblings = {last: known for known, (first, _, last) in names.items() if first == section}
    anywhere = {last: known for known, (_, _, last) in names.items()}
    for candidates, cutoff in ((siblings, 0.8), (anywhere, 0.9), (siblings, 0.5)):
        if close := get_close_matches(name, candidates, 1, cutoff):
            return candidates[close[0]]
    return None


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if inner := section_of(field.annotation):
            yield from _keys(inner, f"{prefix}{name}.")
