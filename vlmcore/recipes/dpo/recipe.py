"""DPO's steps: samples and their scores if a reward makes the pairs, the reference, training and
evaluation. `chair_dpo` takes the same steps, with a score of its own."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from statistics import fmean
from typing import ClassVar, Generic

from vlmcore.config.evaluation import Evaluation as Scoring
from vlmcore.config.evaluation import reads_a_reference
from vlmcore.config.keys import keyed
from vlmcore.data.examples import Example, Examples
from vlmcore.errors import InputError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.evaluation.judging import Judging
from vlmcore.models.text_processing import TextProcessing
from vlmcore.precompute.computation import Computation
from vlmcore.recipes.dpo import preferences
from vlmcore.recipes.dpo.config import DPOP_PENALTY, REWARD, DpoConfig
from vlmcore.recipes.dpo.encoder import DpoEncoder
from vlmcore.recipes.dpo.evaluation import AnswersEvaluator, PairEvaluator
from vlmcore.recipes.dpo.objective import DpoObjective, Loss
from vlmcore.recipes.dpo.rewards import Rewards, best_and_worst
from vlmcore.recipes.dpo.sampler import Sampler
from vlmcore.recipes.dpo.tables import Reference, Samples, Trials
from vlmcore.recipes.judge import with_judge
from vlmcore.recipes.steps import Evaluate, Precompute, Prepare, Splits, Step, Train
from vlmcore.recipes.vision import CausalRecipe, ProcessingT, VisionConfigT
from vlmcore.store.tables import Table
from vlmcore.train.job import NotYetError

_TOLD_APART = 0.75  # of the pairs

log = logging.getLogger(__name__)


def each(change: Callable[[Examples], Examples], splits: Splits) -> Splits:
    return {split: change(rows) for split, rows in splits.items()}


class PreferenceRecipe(
    CausalRecipe[VisionConfigT, ProcessingT], Generic[VisionConfigT, ProcessingT]
):
    """A subclass says how answers are drawn and scored, and what its held-out rows show."""

    reference_class: ClassVar[type[Reference]] = Reference
    against_ties: ClassVar[str]  # what to try if all answers tie

    @property
    def steps(self) -> list[Step]:
        reference = Precompute(
            self,
            "reference",
            model=lambda: self.base,
            compute=lambda: self.reference_class(self.packing),
            rows=lambda: each(preferences.with_answers, self.ranked),
        )
        train = Train(
            self,
            "train",
            start=lambda: self.base,
            objective=lambda: self.objective(reference.job().table),
            rows=self.training_rows,
            settings=self.config.train,
        )
        evaluation = with_judge(self.evaluation(train))
        return [Prepare(self), *self.ranking_steps(), reference, train, *evaluation]

    def ranking_steps(self) -> list[Step]:
        sample = Precompute(
            self, "sample", model=lambda: self.base, compute=self.samples, rows=self.unanswered
        )
        score = Precompute(
            self,
            "score",
            model=None,
            compute=self.scorer,
            rows=lambda: each(preferences.with_answers, self.answered),
            summarise=self.scoring,
        )
        return [sample, score]

    @abstractmethod
    def samples(self) -> Samples: ...

    @abstractmethod
    def scorer(self) -> Computation: ...

    @abstractmethod
    def objective(self, reference: Table) -> DpoObjective: ...

    @abstractmethod
    def evaluation(self, train: Train) -> Evaluate: ...

    @abstractmethod
    def unanswered(self) -> Splits:
        """The rows to sample for."""

    @property
    @abstractmethod
    def answered(self) -> Splits:
        """With their answers, keyed for `score`."""

    @property
    @abstractmethod
    def scored(self) -> Splits:
        """With their `score`."""

    @property
    @abstractmethod
    def ranked(self) -> Splits:
        """Keyed for `reference`. A training row that ties is left out. A held-out one has no
        answers then, and is still answered."""

    def training_rows(self) -> Splits:
        try:
            rows = self.ranked
        except NotYetError as error:
            most = self.step("train", Train).schedule(self.prepared["train"].examples).steps
            raise NotYetError(f"{error}; at most {most:,} steps, fewer if rows tie") from None
        if self.scored["train"] and not rows["train"]:
            raise InputError(
                f"the answers tie in all {len(self.scored['train'])} rows, so there is nothing to "
                f"prefer. {self.against_ties}"
            )
        return rows

    def scoring(self) -> Evaluation:
        """What `score` found among the training rows."""
        rows, kept = self.scored["train"], self.ranked["train"]
        metrics = {"rows_kept": float(len(kept)), "rows_cut": float(kept.column("cut").sum())}
        return Evaluation(
            metrics | ({"tie_share": float(preferences.ties(rows).mean())} if rows else {})
        )

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        """The prompt, with the row's own first answer or else its true reply."""
        prompt, reply = example["prompt_ids"], (*example["answer_ids"], example["target_ids"])[0]
        return self.processing.preview(prompt + reply, [False] * len(prompt) + [True] * len(reply))


class DpoRecipe(PreferenceRecipe[DpoConfig, TextProcessing]):
    against_ties = "Raise dpo.answers, temperature or max_new_tokens, or give partial rewards."

    def ranking_steps(self) -> list[Step]:
        return super().ranking_steps() if self.config.dpo.reward else []

    @cached_property
    def encoder(self) -> DpoEncoder:
        config, reader = self.config, self.processing.image_reader(self.config.data)
        needs_reference = any(map(reads_a_reference, (config.dpo.reward, config.evaluate.metric)))
        own = self.processing, self.source.processing, reader, self.max_length
        return DpoEncoder(
            *own, bool(config.dpo.reward), needs_reference, judging=Judging.of(config)
        )

    def check_rows(self) -> None:
        super().check_rows()
        if self.config.dpo.reward:
            self._reward.check(self.rows()["train"])
        if (held_out := self.rows().get("eval")) and (judge := self._judge(None)):
            judge.check(held_out)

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

    def samples(self) -> Samples:
        return Samples(self._sampler(self.config.dpo.temperature), self.config.dpo.answers)

    def scorer(self) -> Rewards:
        return Rewards(self._reward)

    def objective(self, reference: Table) -> DpoObjective:
        method = self.config.dpo.resolved()
        is_ipo, penalty = method.loss == "ipo", DPOP_PENALTY * (method.loss == "dpop")
        loss = Loss(method.beta, is_ipo=is_ipo, penalty=penalty, xe_weight=method.sft_weight or 0)
        return DpoObjective(loss, keyed(method, "dpo."), self.packing, reference)

    def evaluation(self, train: Train) -> Evaluate:
        def answers() -> bool:
            return bool(self.config.evaluate.metric or self.config.dpo.reward or self.suited_metric)

        def evaluator() -> AnswersEvaluator | PairEvaluator:
            objective = train.objective()
            assert isinstance(objective, DpoObjective)
            return self._judge(objective) or PairEvaluator(objective)

        return Evaluate(
            self,
            model=train.model,
            against=lambda: train.start() if answers() else None,
            compute=lambda: Trials(self._sampler(0)) if answers() else Reference(self.packing),
            rows=lambda: self.ranked,
            evaluator=evaluator,
            keyed=preferences.by_replies,
        )

    def unanswered(self) -> Splits:
        """Held-out rows need pairs only for the losses that are taken during training."""
        rows = self.rows()
        return rows if self.config.train.eval_every else {"train": rows["train"]}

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

    def _judge(self, objective: DpoObjective | None) -> AnswersEvaluator | None:
        """By `evaluate.metric`, or else the reward, or else the metric that suits the pairs."""
        settings, reward = self.config.evaluate, self.config.dpo.reward
        if settings.metric:
            return AnswersEvaluator(settings, self.own_metric, objective)
        if not (metric := reward or self.suited_metric):
            return None
        settings = settings.model_copy(update={"metric": metric})
        return AnswersEvaluator(settings, self.functions.get(REWARD), objective)
