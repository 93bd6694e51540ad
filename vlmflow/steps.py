"""What a recipe of another package is made of. docs/own-recipe.md shows how.

Each name is imported when it is first used, so that reading a config does not import torch.
"""

from importlib import import_module
from typing import Any

_NAMES = {
    "config.fields": ("Section",),
    "config.keys": ("Indirect", "Inert", "Keyed", "keyed"),
    "config.vision": ("VisionConfig",),
    "data.examples": ("Examples",),
    "errors": ("RowError",),
    "store.tables": ("Table",),
    "precompute.computation": ("Computation", "PackComputation", "RowByRow"),
    "train.objective": ("Objective", "SumObjective"),
    "evaluation.answers": ("AnswerEvaluator",),
    "steps.recipe": ("Prepare", "Step"),
    "steps.precompute": ("Precompute",),
    "steps.train": ("Train",),
    "steps.evaluate": ("Evaluate",),
    "steps.causal": ("CausalRecipe",),
    "recipes.sft.recipe": ("SftRecipe",),
}
_HOMES = {name: f"vlmcore.{module}" for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"vlmflow.steps has no {name!r}. It has {', '.join(__all__)}")
    return getattr(import_module(_HOMES[name]), name)
