"""The recipes by name. A new recipe is one folder, and one line here."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from vlmcore.config.run import Config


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


RECIPES = {
    "elbo_kto": Listing("vlmcore.recipes.elbo_kto", "ElboKtoConfig", "ElboKtoRecipe"),
    "sft": Listing("vlmcore.recipes.sft", "SftConfig", "SftRecipe"),
    "monet": Listing("vlmcore.recipes.monet", "MonetConfig", "MonetRecipe"),
    "chair_dpo": Listing("vlmcore.recipes.chair_dpo", "ChairDpoConfig", "ChairDpoRecipe"),
    "distill": Listing("vlmcore.recipes.distill", "DistillConfig", "DistillRecipe"),
    "dpo": Listing("vlmcore.recipes.dpo", "DpoConfig", "DpoRecipe"),
    "predict": Listing("vlmcore.recipes.answering", "PredictConfig", "PredictRecipe"),
    "evaluate": Listing("vlmcore.recipes.answering", "EvaluateConfig", "EvaluateRecipe"),
}
