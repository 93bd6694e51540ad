"""GRPO's steps: training on the model's own samples, then its answers before and after."""

from functools import cached_property

from vlmcore.config.evaluation import Decoding, reads_a_reference
from vlmcore.data.examples import Example
from vlmcore.evaluation.judging import Judging
from vlmcore.models.processing.text import TextProcessing
from vlmcore.recipes.grpo.config import GrpoConfig
from vlmcore.steps.answerer import VisionAnswerer
from vlmcore.steps.causal import CausalRecipe
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.judge import with_judge
from vlmcore.steps.preference.encoder import ReplyEncoder
from vlmcore.steps.recipe import Prepare, Splits, Step
from vlmcore.steps.reinforce.rewards import RewardEvaluator, Rewards, as_rewarded
from vlmcore.steps.reinforce.rollouts import Rollouts
from vlmcore.steps.reinforce.step import Reinforce


class GrpoRecipe(CausalRecipe[GrpoConfig, TextProcessing]):
    """Train on rounds of samples, and evaluate."""

    @property
    def steps(self) -> list[Step]:
        train = Reinforce(
            self,
            "train",
            start=lambda: self.base,
            rows=lambda: self._prompts,
            settings=self.config.train,
            method=self.config.grpo,
            rollouts=lambda: Rollouts(self.packing, self.config.grpo, self.max_length),
            rewards=lambda: self._rewards,
        )
        evaluate = Evaluate(
            self,
            reads=[train],
            model=train.model,
            against=train.start,
            compute=self._answers,
            rows=self.rows,
            evaluator=self._evaluator,
        )
        return [Prepare(self), train, *with_judge(evaluate)]

    @cached_property
    def encoder(self) -> ReplyEncoder:
        config, reader = self.config, self.processing.image_reader(self.config.data)
        needs_reference = any(map(reads_a_reference, (*config.grpo.reward, config.evaluate.metric)))
        own = self.processing, self.source.processing, reader, self.max_length
        return ReplyEncoder(*own, True, needs_reference, judging=Judging.of(config))

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        return self.processing.preview(example["prompt_ids"], [False] * example["prompt_length"])

    @cached_property
    def _prompts(self) -> Splits:
        limits = self.config.grpo.max_new_tokens, self.max_length
        return {split: as_rewarded(rows, *limits) for split, rows in self.rows().items()}

    @cached_property
    def _rewards(self) -> Rewards:
        return Rewards.of(self.config.grpo, "grpo", self.functions)

    def _answers(self) -> VisionAnswerer:
        decoding = Decoding(max_new_tokens=self.config.grpo.max_new_tokens)
        answerer = self.answerer(self.config.data, decoding)
        return answerer.reading(self.features) if self.features else answerer

    def _evaluator(self) -> RewardEvaluator:
        """By `evaluate.metric`, or else by the first reward."""
        settings, own = self.config.evaluate, self.own_metric
        if not settings.metric:
            first = next(iter(self._rewards.parts.values()))
            settings, own = settings.model_copy(update={"metric": first.settings.metric}), first.own
        return RewardEvaluator(settings, own, rewards=self._rewards)
