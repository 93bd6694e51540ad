"""Post-training for vision-language and diffusion language models.

The names below and the `vlmflow` command are the whole public surface.
"""

from vlmcore.config.chair_dpo import ChairDpoConfig
from vlmcore.config.elbo_kto import ElboKtoConfig
from vlmcore.config.loading import load_config
from vlmcore.config.monet import MonetConfig
from vlmcore.config.run import Config
from vlmcore.config.sft import SftConfig
from vlmcore.errors import InputError, RunError
from vlmflow._api import plan, retry, run, status

__all__ = [
    "ChairDpoConfig",
    "Config",
    "ElboKtoConfig",
    "InputError",
    "MonetConfig",
    "RunError",
    "SftConfig",
    "load_config",
    "plan",
    "retry",
    "run",
    "status",
]
