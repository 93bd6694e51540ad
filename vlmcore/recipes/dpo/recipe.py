"""DPO's steps: samples and their scores if a reward makes the pairs, the reference, training and
evaluation. `chair_dpo` takes the same steps, with a score of its own."""

import logging
from functools import cached_property
from statistics import fmean

from vlmcore.config.evaluation import Scoring, reads_a_reference
from vlmcore.config.keys import keyed
from vlmcore.config.server import Server
from vlmcore.errors import InputError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.evaluation.judging import Judging
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.computation import Computation
from vlmcore.recipes.dpo.config import DPOP_PENALTY, REWARD, DpoConfig
from vlmcore.recipes.dpo.evaluation import AnswersEvaluator, PairEvaluator
from vlmcore.recipes.dpo.rewards import AnswerRewards, best_and_worst
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.judge import with_judge
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.preference import rows as preferences
from vlmcore.steps.preference.encoder import ReplyEncoder
from vlmcore.steps.preference.objective import DpoObjective, Loss
from vlmcore.steps.preference.recipe import PreferenceRecipe, each
from vlmcore.steps.preference.tables import Reference, Samples, ScoredAnswers, ServerSamples
from vlmcore.steps.recipe import Prepare, Splits, Step
from vlmcore.steps.sampler import Sampler

_TOLD_APART = 0.75  # of the pairs

log = logging.getLogger(__name__)


class DpoRecipe(PreferenceRecipe[DpoConfig, TextProcessing]):
    """Sample and score if there is a reward, then reference, train and evaluate."""

    against_ties = "Raise dpo.answers, temperature or max_new_tokens, or give partial rewards."

    @property
    def steps(self) -> list[Step]:
        ranking = (
            self.sample_and_score(bool(self.config.dpo.server)) if self.config.dpo.reward else []
        )
        reference, train = self.reference_and_train(Reference, reads=ranking)
        evaluate = Evaluate(
            self,
            reads=[train],
            model=train.model,
            against=lambda: self.base if self._metric else None,
            compute=self._held_out_scores,
            rows=lambda: self.ranked,
            evaluator=self._evaluator,
            keyed=preferences.by_replies,
        )
        return [Prepare(self), *ranking, reference, train, *with_judge(evaluate)]

    def objective(self) -> DpoObjective:
        method = self.config.dpo.resolved()
        is_ipo, penalty = method.loss == "ipo", DPOP_PENALTY * (method.loss == "dpop")
        loss = Loss(method.beta, is_ipo=is_ipo, penalty=penalty, xe_weight=method.sft_weight or 0)
        return DpoObjective(loss, keyed(method, "dpo."), self.packing, self.reference())

    @cached_property
    def encoder(self) -> ReplyEncoder:
        config, reader = self.config, self.processing.image_reader(self.config.data)
        needs_reference = any(map(reads_a_reference, (config.dpo.reward, config.evaluate.metric)))
        own = self.processing, self.source.processing, reader, self.max_length
        asked = bool(config.dpo.server), config.model.system_prompt
        return ReplyEncoder(
            *own, bool(config.dpo.reward), needs_reference, *asked, judging=Judging.of(config)
        )

    @property
    def servers(self) -> list[Server]:
        return [*filter(None, [self.config.dpo.server]), *super().servers]

    def check_rows(self) -> None:
        super().check_rows()
        if self.config.dpo.reward:
            self._reward.check(self.rows()["train"])

    @property
    def lets_references_choose(self) -> bool:
        return not self.config.dpo.reward

    @cached_property
    def suited_metric(self) -> str | None:
        """Only if it tells the chosen answers from the rejected ones, as none does for a style."""
        if (suited := super().suited_metric) in (None, "rouge_l"):
            return None
        rows, evaluator = self.rows()["eval"], AnswerEvaluator(Scoring(metric=suited))
        rejected = evaluator.scores(rows, [pair[1] for pair in rows.column("answers")])
        return suited if fmean(score != 1 for score in rejected) >= _TOLD_APART else None

    def samples(self) -> Samples | ServerSamples:
        method = self.config.dpo
        drawn = self._sampler(method.temperature), method.answers
        if method.server:
            return ServerSamples(method.server, *drawn, self.pins.session, self.source.processing)
        return Samples(*drawn)

    def scorer(self) -> AnswerRewards:
        return AnswerRewards(self._reward)

    def unanswered(self) -> Splits:
        """Held-out rows need pairs only for the losses that are taken during training."""
        evaluates = self.config.train.eval_every
        return {split: own for split, own in self.rows().items() if evaluates or split != "eval"}

    @cached_property
    def answered(self) -> Splits:
        sample = self.step("sample", Precompute)
        table, rows = sample.filled(), sample.usable(self.rows())
        for split in self.unanswered():
            rows[split] = preferences.sampled(rows[split], table, self.max_length)
        return each(self.scorer().keyed, rows)

    @cached_property
    def scored(self) -> Splits:
        if not self.config.dpo.reward:
            types = {"score": preferences.NUMBERS}
            return each(lambda x: x.with_columns(types, score=[[0, 1]] * len(x)), self.rows())
        score = self.step("score", Precompute)
        rewards = score.filled()
        return each(lambda rows: best_and_worst(rows, rewards), score.usable(self.answered))

    @cached_property
    def ranked(self) -> Splits:
        found = {}
        for split, rows in self.scored.items():
            rows = preferences.answers_dropped(rows, tied := preferences.ties(rows))
            found[split] = preferences.by_answers(rows.select(~tied | (split != "train")), False)
        return found

    def training_rows(self) -> Splits:
        rows = each(preferences.with_answers, super().training_rows())
        validates = self.config.train.chooses_by and "validation" in rows
        split, kind = ("validation",) * 2 if validates else ("eval", "held-out")
        if self.config.train.eval_every and split in rows and not rows[split]:
            raise InputError(
                f"the answers tie in all {kind} rows, so train.eval_every, keep_best and patience "
                f"have no loss to go by. Add more rows. {self.against_ties}"
            )
        return rows

    def scoring(self) -> Evaluation:
        found, kept = super().scoring(), self.ranked["train"]
        for index, side in enumerate(("chosen", "rejected")) if kept else ():
            rewards = [own[index] for own in kept.column("rewards")]
            found.metrics[f"score_{side}"] = sum(rewards) / len(rewards)
        tied = len(self.scored["train"]) - len(kept)
        log.info("score: %d pairs to train on. In %d rows all answers tie", len(kept), tied)
        return found

    def _sampler(self, temperature: float) -> Sampler:
        limit = self.config.dpo.max_new_tokens
        return Sampler(self.packing, temperature, limit, self.config.seed, "dpo")

    @property
    def _reward(self) -> AnswerEvaluator:
        return AnswerEvaluator(Scoring(metric=self.config.dpo.reward), self.functions.get(REWARD))

    @property
    def _metric(self) -> str | None:
        """For the model's own answers. Without one, the held-out pairs alone judge it."""
        return self.config.evaluate.metric or self.config.dpo.reward or self.suited_metric

    def _held_out_scores(self) -> Computation:
        return ScoredAnswers(self._sampler(0)) if self._metric else Reference(self.packing)

    def _evaluator(self) -> AnswersEvaluator | PairEvaluator:
        if not self._metric:
            return PairEvaluator(self.objective())
        function = self.own_metric if self.config.evaluate.metric else self.functions.get(REWARD)
        scoring = self.config.evaluate.model_copy(update={"metric": self._metric})
        return AnswersEvaluator(scoring, function, objective=self.objective())
