"""The training step that `grpo` and Monet's `vlpo` share."""

import logging
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from vlmcore.config.keys import keyed
from vlmcore.config.methods import Grpo
from vlmcore.hardware import Hardware
from vlmcore.models.sizes import cache_bytes, weight_bytes
from vlmcore.steps.causal import CausalRecipe
from vlmcore.steps.reinforce.objective import GrpoObjective
from vlmcore.steps.reinforce.rewards import Rewards
from vlmcore.steps.reinforce.rollouts import Rollouts
from vlmcore.steps.reinforce.rounds import Rounds, advice
from vlmcore.steps.train import Train
from vlmcore.train.job import TrainJob
from vlmcore.train.memory import SHARDING, Choice
from vlmcore.train.objective import Objective

_PACKS_CACHED = 2  # of prompts: one whose answers still wait, and the next

log = logging.getLogger(__name__)


@dataclass
class Reinforce(Train):
    """Its `rows` are prompts, as `as_rewarded` gives them."""

    whose_bytes = "a whole copy's"

    recipe: CausalRecipe[Any, Any]
    _: KW_ONLY
    method: Grpo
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
        recipe, longest, beside = self.recipe, longest or self.longest_row(), 0
        choice = Train.choose_compute(self, hardware, longest)
        has_reference = self.method.kl_weight and not self.settings.lora
        if has_reference or choice.compute.strategy in SHARDING:
            beside = weight_bytes(recipe.source.model_dump_json(), recipe.dtype)
            whole = replace(self, teacher_bytes=lambda: beside)
            choice = Train.choose_compute(whole, hardware, longest)
        return self._with_room_to_sample(choice, choice.idle_bytes(hardware) - beside, longest)

    def sample_bytes(self, job: TrainJob) -> int:
        answers = job.schedule.steps * job.settings.batch * self.method.group
        return answers * self.rollouts().most_bytes()

    def _with_room_to_sample(self, choice: Choice, room: int, longest: int) -> Choice:
        """The cache takes the activations' place. Fewer answers at once give the same samples."""
        recipe, compute = self.recipe, choice.compute
        token = cache_bytes(recipe.processing.config, recipe.dtype)
        of_prompts = _PACKS_CACHED * max(int(compute.pack_tokens), longest)
        fitting = max(1, (room // token - of_prompts) // longest)
        if fitting < compute.answers_at_once:
            compute = compute.model_copy(update={"answers_at_once": fitting})
            why = f"{choice.why}. It has room to write {fitting} of its answers at once"
            choice = replace(choice, compute=compute, why=why)
        return replace(choice, own_savings=("a lower compute.answers_at_once",))

    def results(self) -> None:
        job, method = self.job(), self.method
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
