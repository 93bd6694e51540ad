"""The recipes by name: vlmflow's own, and those of the entry-point group `vlmflow.recipes`."""

import logging
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vlmcore.config.run import Config
from vlmcore.errors import InputError, describe
from vlmcore.hashing import digest, digest_file

GROUP = "vlmflow.recipes"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    """A recipe's package, and its classes in `config.py` and `recipe.py` there.

    They are imported on first use, so that reading a config does not import torch.
    """

    package: str
    config: str
    recipe: str

    @property
    def config_class(self) -> type[Config]:
        return resolve_name(f"{self.package}.config:{self.config}")

    @property
    def recipe_class(self) -> Any:
        return resolve_name(f"{self.package}.recipe:{self.recipe}")

    @property
    def code(self) -> dict[str, str]:
        """What it adds to every key. vlmflow's own steps have their version numbers instead."""
        return {}


@dataclass(frozen=True)
class Installed:
    """Another package's recipe. Its entry point is its config, whose `recipe_class` is the rest."""

    entry: EntryPoint

    @cached_property
    def config_class(self) -> type[Config]:
        found = self._import(self.entry.value)
        if not (isinstance(found, type) and issubclass(found, Config) and found.recipe_class):
            raise InputError(f"{self}: {self.entry.value} is no Config that has a recipe_class")
        if found.model_fields["recipe"].default != self.entry.name:
            raise InputError(f"{self}: its config's `recipe` should default to that name")
        return found

    @property
    def recipe_class(self) -> Any:
        return self._import(self.config_class.recipe_class)

    @cached_property
    def code(self) -> dict[str, str]:
        """Its source too, since an editable install changes under one version number."""
        files = []
        for module in sorted({self.entry.module, self.config_class.recipe_class}):
            spec = find_spec(module.replace(":", ".").partition(".")[0])
            assert spec
            folders = map(Path, spec.submodule_search_locations or ())
            files += [x for own in folders for x in own.rglob("*.py")] or [Path(spec.origin or "")]
        version = self.entry.dist.version if self.entry.dist else ""
        return {"recipe.code": f"{version} {digest(sorted(set(map(digest_file, files))))[:16]}"}

    def __str__(self) -> str:
        return f"the recipe {self.entry.name} of {self.entry.dist and self.entry.dist.name}"

    def _import(self, name: str) -> Any:
        try:
            return resolve_name(name)
        except Exception as error:
            raise InputError(f"{self} cannot be imported: {describe(error)}") from error


def _installed() -> dict[str, Installed]:
    found: dict[str, Installed] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)):
        if entry.name in BUILT_IN or entry.name in found or not entry.name.isidentifier():
            log.warning(
                "%s is left out, as its name is taken or is no identifier", Installed(entry)
            )
        else:
            found[entry.name] = Installed(entry)
    return found


BUILT_IN = {
    "elbo_kto": Listing("vlmcore.recipes.elbo_kto", "ElboKtoConfig", "ElboKtoRecipe"),
    "sft": Listing("vlmcore.recipes.sft", "SftConfig", "SftRecipe"),
    "monet": Listing("vlmcore.recipes.monet", "MonetConfig", "MonetRecipe"),
    "chair_dpo": Listing("vlmcore.recipes.chair_dpo", "ChairDpoConfig", "ChairDpoRecipe"),
    "distill": Listing("vlmcore.recipes.distill", "DistillConfig", "DistillRecipe"),
    "dpo": Listing("vlmcore.recipes.dpo", "DpoConfig", "DpoRecipe"),
    "grpo": Listing("vlmcore.recipes.grpo", "GrpoConfig", "GrpoRecipe"),
    "predict": Listing("vlmcore.recipes.answering", "PredictConfig", "PredictRecipe"),
    "evaluate": Listing("vlmcore.recipes.answering", "EvaluateConfig", "EvaluateRecipe"),
}
RECIPES: dict[str, Listing | Installed] = {**BUILT_IN, **_installed()}
