"""The recipes by name: vlmflow's own, and those of the entry-point group `vlmflow.recipes`."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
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
        """Its files too, since an editable install changes under one version number."""
        files = []
        for module in sorted({self.entry.module, self.config_class.recipe_class}):
            spec = find_spec(module.replace(":", ".").partition(".")[0])
            assert spec
            found = (x for own in spec.submodule_search_locations or () for x in _files(Path(own)))
            files += [*found] or [Path(spec.origin or "")]
        own = self.entry.dist.version if self.entry.dist else ""
        contents = digest(sorted(set(map(digest_file, files))))[:16]
        return {"recipe.code": " ".join([own, contents, *self._libraries()])}

    def _libraries(self) -> Iterator[str]:
        """The installed versions of what it requires. vlmflow's steps have their own."""
        required = (self.entry.dist and self.entry.dist.requires) or ()
        for name in sorted({re.split(r"[^\w.-]", line)[0] for line in required} - {"vlmflow"}):
            with suppress(PackageNotFoundError):  # of an extra, or of another platform
                yield f"{name}=={version(name)}"

    def __str__(self) -> str:
        return f"the recipe {self.entry.name} of {self.entry.dist and self.entry.dist.name}"

    def _import(self, name: str) -> Any:
        try:
            return resolve_name(name)
        except Exception as error:
            raise InputError(f"{self} cannot be imported: {describe(error)}") from error


def _files(package: Path) -> Iterator[Path]:
    for path in package.rglob("*"):
        is_litter = any(x.startswith((".", "__pycache__")) for x in path.relative_to(package).parts)
        if path.is_file() and not is_litter:
            yield path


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
