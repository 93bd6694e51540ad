"""Prints docs/config.md from the config classes. `make docs` runs it."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from vlmcore.config.loading import descriptions
from vlmcore.config.registry import BUILT_IN
from vlmcore.config.typed import section_of

TRAINING = [
    name for name, listing in BUILT_IN.items() if "train" in listing.config_class.model_fields
]
INTRODUCTION = """\
# Config reference

<!-- `make docs` writes this page from the config classes. -->

A run is one YAML file. To train, only `recipe`, `model.path` and `data.train` are required. A
relative path starts at the file's folder. In a `KEY=VALUE` override it starts at the working
folder:

```sh
vlmflow plan run.yaml train.learning_rate=2e-5 train.lora.r=8 'data.train=[train.csv, more.jsonl]'
```

A value is read by its setting's type, so a text such as `007` or `[Role] be brief` stays as typed.
`train.lora=null` removes a section. An unknown key is an error that suggests the nearest one.
A key that only some recipes have, or whose default differs between them, names the recipes.
Each of `monet.stage1` to `monet.stage3` also takes every key of `train`, for that stage alone.
`stages` [chains several recipes](pipelines.md), each with these keys.

An editor with the YAML language server completes and checks keys by
[the JSON Schema](config.schema.json), if the file's first line names it:

```yaml
# yaml-language-server: $schema=path/to/vlmflow/docs/config.schema.json
```
"""


def keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, field in section.model_fields.items():
        if field.description == f"Replaces `train.{name}`.":
            continue
        inner, item = section_of(field.annotation), section_of(field.annotation, of_items=True)
        if not inner or field.default is None:
            default: Any = field.get_default(call_default_factory=True)
            shown = "required" if field.is_required() else f"`{json.dumps(default)}`"
            yield prefix + name, "required" if name == "recipe" else shown
        if item and "promote.guards." not in prefix:  # a guard's judge is as `evaluate`'s
            yield from keys(item, f"{prefix}{name}.")


def page() -> str:
    defaults: dict[str, dict[str, list[str]]] = {}
    meanings: dict[str, str] = {}
    for recipe, listing in BUILT_IN.items():
        meanings = descriptions(listing.config_class) | meanings
        for key, default in keys(listing.config_class):
            defaults.setdefault(key, {}).setdefault(default, []).append(recipe)
    sections: dict[str, list[str]] = {}
    for key, found in defaults.items():
        section = key.partition(".")[0] if "." in key else "Top level"
        trains = key.partition(".")[0] in ("train", "retain", "promote")
        everyone = TRAINING if trains else list(BUILT_IN)
        plain = list(found.values()) in ([everyone], [[section]])
        shown = [value if plain else f"{value} ({', '.join(by)})" for value, by in found.items()]
        row = f"| `{key}` | {'; '.join(shown)} | {meanings.get(key, '')} |\n"
        sections.setdefault(section, []).append(row)
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    tables = (f"\n## {name}\n\n{header}{''.join(rows)}" for name, rows in sections.items())
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    print(page(), end="")
