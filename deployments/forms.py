"""The run forms, as the JSON Schema that Prefect's UI draws and its server checks."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from vlmcore.config.loading import descriptions
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import Config

Schema = dict[str, Any]
_UNTIL = "Stops after this step, such as `prepare`. Leave it empty for the whole run."
_FIRST = ("name", "model", "data", "train")
_NOT_IN_A_FORM = ("recipe", "schedule")  # the deployment has both
_CHOICES = {
    "null": "none",
    "object": "set",
    "array": "a list",
    "boolean": "yes or no",
    "integer": "a number",
    "number": "a number",
    "string": "text",
}


class _Form(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class _FileForm(_Form):
    path: str
    """A YAML config on the worker's machine."""


class ConfigFileForm(_FileForm):
    """Runs a config file."""

    overrides: list[str] = Field(default_factory=list)
    """Settings to change, each as `KEY=VALUE`, such as `train.epochs=2`."""
    until: str | None = Field(None, description=_UNTIL)


class SweepForm(_FileForm):
    """Runs a config once for each combination of some values."""

    grid: list[str] = Field(min_length=1)
    """Each as `KEY=a,b,c`, such as `elbo_kto.beta=0.05,0.1,0.2`."""
    halving: bool = False
    """Stops the worse runs early, by their validation rows."""


class RetryForm(_Form):
    """Finishes a run, or runs one of its tasks alone."""

    run: str
    """The run's name, such as `kto-mix-3f9a`."""
    task: str | None = None
    """Runs this task alone, such as `bref/0007`. Leave it empty to finish the whole run."""
    overrides: list[str] = Field(default_factory=list)
    """`compute` or `precompute` settings to change, such as `compute.devices=4`."""
    store: str | None = None
    """The store's folder, if the run's config set `store.path`."""


class PromoteForm(_Form):
    """Puts a run through the gate, or past it."""

    run: str
    """The run's name, such as `nightly-3f9a`."""
    force: bool = False
    """Makes it the champion whatever its scores are."""
    store: str | None = None
    """The store's folder, if the run's config set `store.path`."""


class RollbackForm(_Form):
    """Goes back to the champion before."""

    name: str
    """The name in the runs' config, such as `nightly`."""
    store: str | None = None
    """The store's folder, if that config set `store.path`."""


def of(form: type[BaseModel]) -> Schema:
    schema = form.model_json_schema()
    plain = _plain(schema, schema.get("$defs", {}), key="", about=descriptions(form))
    return plain | {"title": "Parameters"}


def of_recipe(recipe: str) -> Schema:
    form = of(RECIPES[recipe].config_class)
    first = [key for key in (*_FIRST, recipe) if key in form["properties"]]
    sections = {key: form["properties"][key] for key in first} | form["properties"]
    sections["until"] = {"title": "until", "type": "string", "description": _UNTIL}
    shown = [key for key in sections if key not in _NOT_IN_A_FORM]
    return form | {"properties": _in_order({key: sections[key] for key in shown})}


def as_parameters(config: Config) -> dict[str, Any]:
    """A config's settings as its recipe's form holds them."""

    def fit(value: Any, schema: Schema) -> Any:
        if isinstance(value, list):
            return [fit(item, schema.get("items", {})) for item in value]
        for choice in (schema, *schema.get("anyOf", ())):
            if isinstance(value, dict) and (fields := choice.get("properties")):
                return {
                    key: fit(inner, fields[key])
                    for key, inner in value.items()
                    if key in fields and (inner is not None or "default" in fields[key])
                }
        return value

    return fit(config.model_dump(mode="json"), of_recipe(config.recipe))


def _plain(schema: Schema, definitions: Schema, key: str, about: dict[str, str]) -> Schema:
    """Without references, with each field titled by its key, and with no needless choices."""
    schema = {name: value for name, value in schema.items() if name != "$defs"}
    if key in about:  # which says more than its section's own docstring
        schema.setdefault("description", about[key])
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    schema["title"] = key
    if fields := schema.get("properties"):
        schema["properties"] = _in_order(
            {
                name: _plain(inner, definitions, f"{key}.{name}".lstrip("."), about)
                for name, inner in fields.items()
            }
        )
    if "$ref" in schema.get("items", ()):
        schema["items"] = _plain(schema["items"], definitions, key, about)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if choices := [_plain(choice, definitions, key, about) for choice in schema.pop("anyOf", ())]:
        return _one_of(choices, schema)
    return schema


def _one_of(choices: list[Schema], schema: Schema) -> Schema:
    # An empty field means null, but a section cannot be left empty.
    if schema.get("default", ...) is None and not any("properties" in c for c in choices):
        choices = [choice for choice in choices if choice["type"] != "null"]
        del schema["default"]
    if len(choices) == 1:
        return choices[0] | schema
    if all("enum" in choice for choice in choices):
        return schema | {"type": "string", "enum": [x for c in choices for x in c["enum"]]}
    for choice in choices:
        choice.pop("description", None)  # the field above it has it
        choice["title"] = (
            ", ".join(map(str, choice.get("enum", ()))).lower() or _CHOICES[choice["type"]]
        )
        if "enum" in choice:
            choice["default"] = choice["enum"][0]
    return schema | {"anyOf": choices}


def _in_order(fields: Schema) -> Schema:
    return {key: field | {"position": n} for n, (key, field) in enumerate(fields.items())}
