"""`surface.txt` lists the public surface, so that no change to it goes unseen."""

import inspect
import json
from itertools import count
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

import vlmflow
from tests.support.runs import write_rows
from vlmcore.config.registry import BUILT_IN
from vlmcore.config.typed import section_of
from vlmflow import steps
from vlmflow.cli.main import app

SURFACE = Path(__file__).with_name("surface.txt")
_BY_DATA = ("unread_keys", "settings", "compute")  # these hold config keys
_OF_STEPS = {  # as docs/own-recipe.md lists them
    "CausalRecipe": "steps encoder config base packing rows",
    "SftRecipe": "objective scores",
    "Precompute": "model compute rows filled",
    "Train": "start objective rows settings model",
    "Evaluate": "model against compute rows evaluator",
    "Computation": "settings compute",
    "PackComputation": "collate compute_pack",
    "RowByRow": "each",
    "Objective": "settings collate train evaluate",
    "SumObjective": "score summarise",
    "Examples": "column select where with_columns in_canonical_order",
}


def python_names():
    for name in vlmflow.__all__:
        yield f"python {name}"
        if inspect.isfunction(function := getattr(vlmflow, name)):
            for place, argument in enumerate(inspect.signature(function).parameters.values()):
                where = "keyword" if argument.kind == argument.KEYWORD_ONLY else place
                yield f"python {name} {where} {argument.replace(annotation=argument.empty)}"


def step_names():
    """A class's public methods and fields are its contract with a subclass."""
    for name in steps.__all__:
        yield f"steps {name}"
        for member in _OF_STEPS.get(name, "").split():
            kind = getattr(steps, name)
            if inspect.isfunction(own := getattr(kind, member, None)):
                yield f"steps {name}.{member}({', '.join(inspect.signature(own).parameters)})"
            elif own is not None or member in getattr(kind, "__dataclass_fields__", ()):
                yield f"steps {name}.{member}"


def flags(command, path="command"):
    places = count()
    for parameter in command.params:
        where = next(places) if parameter.param_type_name == "argument" else "option"
        yield f"{path} {where} {'/'.join(parameter.opts)}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def config_keys(section, prefix):
    for name, field in section.model_fields.items():
        if inner := section_of(field.annotation):
            yield from config_keys(inner, f"{prefix}{name}.")
        elif field.is_required():
            yield f"{prefix}{name}"
        else:
            yield f"{prefix}{name}={json.dumps(field.get_default(call_default_factory=True))}"


def json_keys(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{prefix[:-1]}[].")
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        if key not in _BY_DATA:
            yield from json_keys(inner, f"{prefix}{key}.")


def reports(folder):
    """`run` and `retry` print what `status RUN` does, and `sweep` adds to `compare`."""
    store = ["--store", folder / "store"]
    captions = write_rows(folder / "captions.jsonl", [{"caption": "A cat.", "objects": ["dog"]}])
    commands = {
        "status": ["status", *store],
        "status RUN": ["status", "stored-270f", *store],
        "plan": ["plan", folder / "run.yaml"],
        "plan --gpu": ["plan", folder / "run.yaml", "--gpu=h100"],
        "compare": ["compare", "stored-270f", *store],
        "generate": ["generate", folder / "model", "hi", "--max-new-tokens=2", *store],
        "export": ["export", folder / "model", folder / "exported", *store],
        "chair": ["chair", captions],
        "store ls": ["store", "ls", *store],
        "store verify": ["store", "verify", *store],
        "store gc": ["store", "gc", "--dry-run", *store],
        "failure": ["status", "no-such-run", *store],
    }
    for name, arguments in commands.items():
        printed = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        yield from json_keys(json.loads(printed.stdout), f"json {name} .")


def test_the_public_surface_is_as_declared(stored, tmp_path):
    found = {*python_names(), *step_names(), *flags(get_command(app)), *reports(stored)}
    for recipe, listing in BUILT_IN.items():
        found.update(config_keys(listing.config_class, f"config {recipe} "))
    (tmp_path / SURFACE.name).write_text("".join(f"{line}\n" for line in sorted(found)))
    declared = set(SURFACE.read_text().splitlines())
    assert found == declared, f"if users gain by this change, copy {tmp_path / SURFACE.name}"
