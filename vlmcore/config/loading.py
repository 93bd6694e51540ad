"""From a YAML file and `KEY=VALUE` overrides to a checked config."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vlmcore.config.fields import TypedInShell
from vlmcore.config.foreign_keys import HINTS
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import Config
from vlmcore.config.yaml_text import PATTERN_KEYS, parse_yaml, pasted_marks, read_yaml_text
from vlmcore.errors import InputError


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML config. `overrides` are `KEY=VALUE`."""
    path = Path(path)
    text = read_yaml_text(path)
    try:
        if not isinstance(settings := parse_yaml(text, str(path)), dict):
            raise InputError(f"{path}: expected settings such as `recipe: elbo_kto`")
        return build_config(settings, overrides, origin=str(path), folder=path.absolute().parent)
    except InputError as error:
        raise InputError("\n".join([str(error), *pasted_marks(text)])) from None


def build_config(
    settings: Mapping[str, Any],
    overrides: Iterable[str] = (),
    origin: str = "config",
    folder: Path | None = None,
) -> Config:
    """Check `settings`. Errors name `origin`, and relative paths start at `folder`."""
    settings = deepcopy(dict(settings))
    overridden = [_apply(settings, override) for override in overrides]
    recipe = _choice(settings.get("recipe"), RECIPES)
    if not isinstance(recipe, str) or recipe not in RECIPES:
        found = "missing" if recipe is None else f"{recipe!r} is unknown"
        if recipe is None and (near := [key for key in settings if _nearest(str(key), ["recipe"])]):
            found += f" (there is {str(near[0])[:50]!r})" if near != ["recipe"] else ""
        raise InputError(f"{origin}: recipe: {found}. The recipes are {', '.join(RECIPES)}.")
    config_class = RECIPES[recipe].config_class
    _spell_choices(settings, config_class)
    try:
        return config_class.model_validate(settings, context={"folder": folder or Path.cwd()})
    except ValidationError as error:
        raise InputError(_explain(error, config_class, origin, settings, overridden)) from None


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


def _spell_choices(settings: dict[str, Any], section: type[BaseModel]) -> None:
    """`ZeRO2` and `BFloat16` can mean only one thing."""
    for name, field in section.model_fields.items():
        if isinstance(value := settings.get(name), dict):
            if inner := section_of(field.annotation):
                _spell_choices(value, inner)
        elif isinstance(value, str):
            settings[name] = _choice(value, _choices(field.annotation))


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _choice(value: Any, choices: Iterable[Any]) -> Any:
    typed = str(value).strip().lower().replace("-", "_")
    return next((choice for choice in choices if choice == typed), value)


def _apply(settings: dict[str, Any], override: str) -> str:
    """Returns the outermost key that the override made or replaced."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} is not of the form KEY=VALUE, as in train.epochs=2")
    *sections, name = key.strip().split(".")
    made = key.strip()
    for depth, section in enumerate(sections, 1):
        if settings.get(section) is None:
            settings[section], made = {}, min(made, ".".join(sections[:depth]), key=len)
        if isinstance(settings[section], str) and section == "teacher":  # short for its path
            settings[section] = {"path": settings[section]}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise InputError(f"{override}: {section} is a value, not a section")
    # Only structures and literals go through YAML, so `*.jsonl` and `a #b` stay as typed.
    structured = text.lstrip().startswith(("[", "{", '"', "'")) or _is_literal(text)
    if PATTERN_KEYS.fullmatch(key.strip()) and text.lstrip().startswith(("[", "{")):
        structured = False
    settings[name] = _mark(parse_yaml(text, override, key.strip()) if structured else text)
    return made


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


def _explain(
    error: ValidationError, root: type[BaseModel], origin: str, settings: Any, overridden: list[str]
) -> str:
    def blamed(key: str) -> str:
        is_typed = any(re.match(rf"{re.escape(own)}($|[.\[ ])", key) for own in overridden)
        return "overrides" if is_typed else origin

    keys = list(_keys(root))
    problems: dict[str, list[str]] = {}
    for details in error.errors():
        key, problem = _problem(details, keys, settings)
        problems.setdefault(key, []).append(problem)
    return "\n".join(
        ": ".join(filter(None, (blamed(key), key, ", or ".join(dict.fromkeys(found)))))
        for key, found in problems.items()
    )


def _problem(details: ErrorDetails, keys: list[str], settings: Any) -> tuple[str, str]:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        if hint := HINTS.get(str(details["loc"][-1]).lower().lstrip("-").replace("-", "_")):
            return key, f"unknown key. {hint}."
        nearest = _nearest(key, keys)
        return key, "unknown key" + (f". Did you mean {nearest}?" if nearest else "")
    while key and key not in keys:  # pydantic appends the member of a union that it tried
        key = key.rpartition(".")[0]
    key += _entry(details["loc"], key, settings)
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if details["type"] == "missing":
        return key, "missing"
    if details["type"] == "model_type":
        message = "should be a section of keys"
    elif details["type"] == "dict_type":
        message = "should be a mapping of names to values"
    elif details["input"] is None:
        message = "has no value. Give one, or take the key out"
    elif details["type"] == "string_type":
        is_mapping = isinstance(details["input"], dict)
        message = "should be text" + ". Put quotes around text that starts with {" * is_mapping
    if isinstance(details["input"], str | int | float):
        return f"{key} = {details['input']!r}", message
    return key, message


def _entry(location: tuple[int | str, ...], key: str, settings: Any) -> str:
    """Where the fault lies inside the mapping or list that is the value of `key`."""
    entry, depth = "", key.count(".") + 1 if key else 0
    for index, step in enumerate(location):
        if isinstance(settings, dict) and step in settings:
            settings, name = settings[step], f".{step}"
        elif isinstance(settings, list) and isinstance(step, int) and step < len(settings):
            settings, name = settings[step], f"[{step}]"
        else:
            continue
        entry += name if index >= depth else ""
    return entry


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
