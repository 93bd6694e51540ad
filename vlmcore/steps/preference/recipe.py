"""The steps that recipes for preferences share: sample, score, reference and train."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic

from vlmcore.data.examples import Example, Examples
from vlmcore.errors import InputError
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.precompute.computation import Computation
from vlmcore.steps.causal import CausalRecipe, ProcessingT, VisionConfigT
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.preference import rows as preferences
from vlmcore.steps.preference.objective import DpoObjective
from vlmcore.steps.preference.tables import Reference
from vlmcore.steps.recipe import Splits, Step
from vlmcore.steps.train import Train
from vlmcore.store.tables import Table


def each(change: Callable[[Examples], Examples], splits: Splits) -> Splits:
    return {split: change(rows) for split, rows in splits.items()}


class _TrainOnPairs(Train):
    def outlook(self) -> str:
        most = self.schedule(self.recipe.prepared["train"].examples).steps
        return f"; at most {most:,} steps, fewer if rows tie"


class PreferenceRecipe(
    CausalRecipe[VisionConfigT, ProcessingT], Generic[VisionConfigT, ProcessingT]
):
    """A subclass says how answers are drawn and scored, and what its held-out rows show."""

    against_ties: ClassVar[str]  # what to try if all answers tie

    def sample_and_score(self, by_server: bool = False) -> list[Step]:
        sample = Precompute(
            self,
            "sample",
            reads=[],
            model=None if by_server else lambda: self.base,
            compute=self.samples,
            rows=self.unanswered,
        )
        score = Precompute(
            self,
            "score",
            reads=[sample],
            model=None,
            compute=self.scorer,
            rows=lambda: each(preferences.with_answers, self.answered),
            summarise=self.scoring,
        )
        return [sample, score]

    def reference_and_train(
        self, log_probs: type[Reference], reads: Sequence[Step]
    ) -> tuple[Precompute, Train]:
        """`reads` are the steps that rank the answers."""
        reference = Precompute(
            self,
            "reference",
            reads=reads,
            model=lambda: self.base,
            compute=lambda: log_probs(self.packing),
            rows=lambda: each(preferences.with_answers, self.ranked),
        )
        train = _TrainOnPairs(
            self,
            "train",
            reads=reads,
            start=lambda: self.base,
            objective=self.objective,
            rows=self.training_rows,
            settings=self.config.train,
        )
        return reference, train

    def reference(self) -> Table:
        return self.step("reference", Precompute).table()

    @abstractmethod
    def samples(self) -> Computation: ...

    @abstractmethod
    def scorer(self) -> Computation: ...

    @abstractmethod
    def objective(self) -> DpoObjective: ...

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
        rows = self.ranked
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
