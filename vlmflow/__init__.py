"""Post-training for vision-language and diffusion language models.

The names below, those of `vlmflow.steps` and the `vlmflow` command are the whole public surface.
"""

from vlmcore.config.loading import load_config
from vlmcore.config.run import Config
from vlmcore.errors import InputError, RunError
from vlmcore.recipes.chair_dpo.config import ChairDpoConfig
from vlmcore.recipes.distill.config import DistillConfig
from vlmcore.recipes.dpo.config import DpoConfig
from vlmcore.recipes.elbo_kto.config import ElboKtoConfig
from vlmcore.recipes.grpo.config import GrpoConfig
from vlmcore.recipes.monet.config import MonetConfig
from vlmcore.recipes.sft.config import SftConfig
from vlmflow.api.functions import (
    compare,
    evaluate,
    export,
    generate,
    plan,
    predict,
    promote,
    retry,
    rollback,
    run,
    status,
)

__all__ = [
    "ChairDpoConfig",
    "Config",
    "DistillConfig",
    "DpoConfig",
    "ElboKtoConfig",
    "GrpoConfig",
    "InputError",
    "MonetConfig",
    "RunError",
    "SftConfig",
    "compare",
    "evaluate",
    "export",
    "generate",
    "load_config",
    "plan",
    "predict",
    "promote",
    "retry",
    "rollback",
    "run",
    "status",
]
