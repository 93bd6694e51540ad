"""ELBO-KTO's steps: the reference's bounds, training on the margin, and held-out margins."""

from functools import cached_property

import numpy as np

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.data.examples import Example
from vlmcore.data.schedule import shuffled
from vlmcore.recipes.elbo_kto.config import ElboKtoConfig
from vlmcore.recipes.elbo_kto.encoder import KtoEncoder
from vlmcore.recipes.elbo_kto.estimates import Estimates
from vlmcore.recipes.elbo_kto.objective import KtoObjective
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.masked.answerer import MaskedAnswerer
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.recipe import Prepare, Recipe, Splits, Step
from vlmcore.steps.train import Train


class ElboKtoRecipe(Recipe[ElboKtoConfig]):
    """The reference's bounds, train and evaluate."""

    @property
    def steps(self) -> list[Step]:
        method = self.config.elbo_kto
        bref = Precompute(
            self,
            "bref",
            model=lambda: self.base,
            compute=lambda: Estimates(method.draws, self.encoder.mask_id),
            rows=self._without_own_reference,
        )

        def objective() -> KtoObjective:
            return KtoObjective(method, self.encoder.mask_id, bref.table())

        train = Train(
            self,
            "train",
            reads=[],  # its key and its size are known before `bref` is filled
            start=lambda: self.base,
            objective=objective,
            rows=self._kept,
            settings=self.config.train,
        )
        # The margins are over the starting model, so it needs no table of its own here.
        evaluate = Evaluate(
            self,
            reads=[train],
            model=train.model,
            compute=bref.compute,
            rows=self.rows,
            evaluator=objective,
            table="policy",
        )
        return [Prepare(self), bref, train, evaluate]

    @cached_property
    def encoder(self) -> KtoEncoder:
        method, limit = self.config.elbo_kto, self.config.data.max_length
        return KtoEncoder.of(
            *(self.source, self.config.recipe, method.mask_token_id, limit),
            pad_to=method.pad_to,
            prng=method.mask_prng,
            mask_seed=method.mask_seed,
            draws=method.draws,
        )

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        return self.encoder.preview(example)

    def answerer(self, data: Data, decoding: Decoding) -> MaskedAnswerer:
        return MaskedAnswerer.of(self.encoder, data, decoding)

    def _without_own_reference(self) -> Splits:
        kept = self._kept().items()
        return {split: rows.select(np.isnan(rows.column("given_b_ref"))) for split, rows in kept}

    def _kept(self) -> Splits:
        """Each class's share of the training rows, chosen by the seed and not by their order."""
        rows, method = self.rows()["train"], self.config.elbo_kto
        by_content = rows.canonical_order()
        desirable = rows.column("desirable")[by_content]
        kept = []
        for label, share in ((True, method.keep_desirable), (False, method.keep_undesirable)):
            members = by_content[desirable == label]
            count = max(1, round(share * len(members))) if share else 0
            kept.append(members[shuffled(len(members), self.config.seed, "keep", label)[:count]])
        return self.rows() | {"train": rows.select(np.sort(np.concatenate(kept)))}
