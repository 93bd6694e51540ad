"""The training step that `grpo` and Monet's `vlpo` share."""

import logging
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace

from vlmcore.config.keys import keyed
from vlmcore.hardware import Hardware
from vlmcore.models.sizes import weight_bytes
from vlmcore.recipes.grpo.objective import GrpoObjective
from vlmcore.recipes.grpo.rewards import Rewards
from vlmcore.recipes.grpo.rollouts import Rollouts
from vlmcore.recipes.grpo.rounds import Rounds, advice
from vlmcore.recipes.steps import Train
from vlmcore.train.memory import SHARDING, Choice
from vlmcore.train.objective import Objective

log = logging.getLogger(__name__)


@dataclass
class Reinforce(Train):
    """Its `rows` are prompts, as `as_rewarded` gives them."""

    whose_bytes = "a whole copy's"

    _: KW_ONLY
    rollouts: Callable[[], Rollouts]
    rewards: Callable[[], Rewards]
    objective: Callable[[], Objective] = field(init=False)

    def __post_init__(self) -> None:
        self.objective = self._objective
        self.batches = lambda: Rounds(self.rollouts(), self.rewards())

    def check_rows(self) -> None:
        for rows in self.recipe.rows().values():
            self.rewards().check(rows)

    def choose_compute(self, hardware: Hardware, longest: int | None = None) -> Choice:
        """A sharded rank samples from a whole copy, and a full fine-tune's reference is one."""
        choice, recipe = Train.choose_compute(self, hardware, longest), self.recipe
        has_reference = self.rollouts().method.kl_weight and not self.settings.lora
        if not has_reference and choice.compute.strategy not in SHARDING:
            return choice
        whole = replace(
            self, teacher_bytes=lambda: weight_bytes(recipe.source.model_dump_json(), recipe.dtype)
        )
        return Train.choose_compute(whole, hardware, longest)

    def results(self) -> None:
        job, method = self.job(), self.rollouts().method
        taken = [entry for entry in job.curves.read() if "train" in entry]
        if taken and taken[-1].get("ends_the_batches"):
            what = f"ended, as no group had taught anything for {method.idle_rounds} rounds"
        elif taken and all(entry["train"]["idle_share"] == 1 for entry in taken):
            what = "had no group that taught anything"
        else:
            return
        why = advice(taken[-1]["train"], self.rewards().section, method.max_accuracy)
        log.warning("%s %s. %s", self.name, what, why)

    def _objective(self) -> GrpoObjective:
        rollouts, rewards = self.rollouts(), self.rewards()
        settings = keyed(rollouts.method, f"{rewards.section}.") | rewards.settings
        return GrpoObjective(rollouts, settings)
