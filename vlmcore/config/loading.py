"""From a YAML file and `KEY=VALUE` overrides to a checked config."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vlmcore.config.fields import TypedInShell, is_address
from vlmcore.config.foreign_keys import HINTS
from vlmcore.config.keys import frozen_values
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import Config
from vlmcore.config.server import as_server_section
from vlmcore.config.stages import (
    OF_THE_RUN,
    SHARED,
    laid_over,
    named_stages,
    references_in,
    refuse_predictions,
    require_a_default,
    taken_by,
)
from vlmcore.config.typed import annotation_at, as_choice, as_meant, is_text, section_of
from vlmcore.config.yaml_text import parse_yaml, pasted_marks, read_yaml_text
from vlmcore.errors import InputError

_QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""", re.DOTALL)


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
    changes = [*map(_split, overrides)]
    if "stages" in settings:
        return _pipeline(settings, changes, origin, folder)
    return _checked(settings, changes, origin, folder)


def stages_of(config: Config) -> dict[str, Config]:
    """The config of each stage before the last."""
    shared = config.model_dump(mode="json", include={*SHARED}) | {"name": None}
    stages = config.earlier_stages.items()
    return {name: build_config(own | shared, origin=f"stages.{name}") for name, own in stages}


def _pipeline(
    settings: Mapping[str, Any], changes: list[tuple[str, str]], origin: str, folder: Path | None
) -> Config:
    """An override of a top-level key is a default too, and `stages.NAME.KEY` is one stage's."""
    top = {key: value for key, value in settings.items() if key != "stages"}
    stages = named_stages(settings["stages"], top.get("recipe"), origin)
    origins = {name: f"{origin}: stages.{name}" for name in stages}
    classes = {
        name: _config_class(own.get("recipe", top.get("recipe")), own, origins[name])
        for name, own in stages.items()
    }
    for key, _ in changes:
        if key.partition(".")[0] == "stages" and [*key.split("."), ""][1] not in stages:
            raise InputError(f"{key}: write stages.NAME.KEY, with one of {', '.join(stages)}")
        if not key.startswith("stages."):
            require_a_default(key, stages, classes)
    last = [*stages][-1]
    for key in {*top, *(key.partition(".")[0] for key, _ in changes)} & {*OF_THE_RUN}:
        if key not in classes[last].model_fields:
            raise InputError(f"{origin}: {key} needs a last stage that trains, and {last} does not")
    earlier: dict[str, Any] = {}
    for name, own in stages.items():
        kind, is_last = classes[name], name == last
        defaults = as_meant(top, kind)
        for key, text in (change for change in changes if not change[0].startswith("stages.")):
            _apply(defaults, kind, key, text)
        defaults = taken_by(defaults, kind, [*classes.values()])
        defaults = {k: x for k, x in defaults.items() if is_last or k not in OF_THE_RUN}
        typed = [(k.split(".", 2)[-1], x) for k, x in changes if k.startswith(f"stages.{name}.")]
        whole = laid_over(defaults, as_meant(own, kind)) | (
            {"earlier_stages": earlier} if is_last else {}
        )
        config = _checked(whole, typed, origins[name], folder)
        dumped = config.model_dump(mode="json", exclude={*OF_THE_RUN})
        for key, named in references_in(dumped):
            if named not in earlier or "train" not in earlier[named]:
                raise InputError(f"{origins[name]}: {key}: no earlier stage trains @{named}")
        refuse_predictions(dumped["data"], earlier, origins[name])
        earlier = earlier | {name: dumped}
    return config


def _checked(
    settings: Mapping[str, Any], changes: list[tuple[str, str]], origin: str, folder: Path | None
) -> Config:
    named = _value("recipe", x, str) if (x := dict(changes).get("recipe")) else None
    config_class = _config_class(named or settings.get("recipe"), settings, origin)
    settings = as_meant(dict(settings), config_class)  # a copy, too
    overridden = [_apply(settings, config_class, key, text) for key, text in changes]
    try:
        return config_class.model_validate(settings, context={"folder": folder or Path.cwd()})
    except ValidationError as error:
        raise InputError(_explain(error, config_class, origin, settings, overridden)) from None


def recorded_config(
    settings: Mapping[str, Any], overrides: Iterable[str] = (), origin: str = "config"
) -> Config:
    """A run's settings as they were. One that its release lacked does not get today's default."""
    config_class = _config_class(settings.get("recipe"), settings, origin)
    return build_config(_with_frozen(settings, config_class), overrides, origin)


def descriptions(section: type[BaseModel], prefix: str = "") -> dict[str, str]:
    """What each key means. One that a recipe only gives another default has its base's words."""
    found = {}
    for base in reversed(section.__mro__):
        for name, field in getattr(base, "model_fields", {}).items():
            if field.description:
                found[prefix + name] = " ".join(field.description.split())
            if inner := section_of(field.annotation, of_items=True):
                found |= descriptions(inner, f"{prefix}{name}.")
    return found


def _config_class(named: Any, settings: Mapping[str, Any], origin: str) -> type[Config]:
    recipe = as_choice(as_meant(named, str), RECIPES)
    if not isinstance(recipe, str) or recipe not in RECIPES:
        found = "missing" if recipe is None else f"{recipe!r} is unknown"
        if recipe is None and (near := [key for key in settings if _nearest(str(key), ["recipe"])]):
            found += f" (there is {str(near[0])[:50]!r})" if near != ["recipe"] else ""
        raise InputError(f"{origin}: recipe: {found}. The recipes are {', '.join(RECIPES)}.")
    return RECIPES[recipe].config_class


def _with_frozen(settings: Mapping[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    found = frozen_values(section) | dict(settings)
    for name, field in section.model_fields.items():
        own = found.get(name, {} if field.default_factory else None)
        if isinstance(own, dict) and (inner := section_of(field.annotation)):
            found[name] = _with_frozen(own, inner)
    return found


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} is not of the form KEY=VALUE, as in train.epochs=2")
    return key.strip(), text


def _apply(settings: dict[str, Any], root: type[Config], key: str, text: str) -> str:
    """Returns the outermost key that the override made or replaced."""
    *sections, name = key.split(".")
    made = key
    for depth, section in enumerate(sections, 1):
        if settings.get(section) is None:
            settings[section], made = {}, min(made, ".".join(sections[:depth]), key=len)
        if isinstance(settings[section], str) and section == "teacher":  # short for its path
            settings[section] = {"path": settings[section]}
        if section == "server" and is_address(settings[section]):
            settings[section] = as_server_section(settings[section])
        settings = settings[section]
        if not isinstance(settings, dict):
            raise InputError(f"{key}={text}: {section} is a value, not a section")
    settings[name] = _value(key, text, reduce(annotation_at, key.split("."), root))
    return made


def _value(key: str, text: str, annotation: Any) -> Any:
    """Only structures, literals and quoted texts are YAML, so `*.csv` and `a #b` stay as typed."""
    if not text and key.endswith(".system_prompt"):  # a shell takes the quotes off ""
        return text
    is_structure = text.lstrip().startswith(("[", "{")) and not is_text(annotation)
    is_yaml = is_structure or _is_literal(text) or _QUOTED.fullmatch(text.strip())
    return _mark(as_meant(parse_yaml(text, f"{key}={text}", key) if is_yaml else text, annotation))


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
    key = ".".join(step for step in details["loc"] if isinstance(step, str))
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
        is_structure = isinstance(details["input"], dict | list)
        advice = ". Put quotes around text that starts with { or [" * is_structure
        message = f"should be text{advice}"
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
        if inner := section_of(field.annotation, of_items=True):
            yield from _keys(inner, f"{prefix}{name}.")
