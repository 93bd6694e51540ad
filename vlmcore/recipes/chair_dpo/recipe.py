"""CHAIR-DPO: DPO's steps after a detector, with answers ranked by the objects that they name."""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from vlmcore.errors import redact
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.recipes.chair_dpo.captions import require_some_known
from vlmcore.recipes.chair_dpo.config import ChairDpo, ChairDpoConfig
from vlmcore.recipes.chair_dpo.detection import Detections, find_detector
from vlmcore.recipes.chair_dpo.encoder import ChairEncoder
from vlmcore.recipes.chair_dpo.evaluation import ChairEvaluator
from vlmcore.recipes.chair_dpo.objective import ChairObjective, measure_means
from vlmcore.recipes.chair_dpo.objects import read_objects
from vlmcore.recipes.chair_dpo.preferences import (
    MEASURES,
    by_image,
    by_text,
    detected,
    scored,
    without_images,
)
from vlmcore.recipes.chair_dpo.tables import ChairAnswers, ChairReference, ChairSamples, Mentions
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary, fetch
from vlmcore.steps.causal import VisionRecipe
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.pins import Pins, resolving
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.preference import rows as preferences
from vlmcore.steps.preference.recipe import PreferenceRecipe, each
from vlmcore.steps.recipe import Prepare, Splits, Step
from vlmcore.steps.sampler import Sampler

_DETECTOR, _VOCABULARY = "chair_dpo.detector", "chair_dpo.vocabulary"

log = logging.getLogger(__name__)


class ChairDpoRecipe(PreferenceRecipe[ChairDpoConfig, StagedProcessing]):
    """Detect, sample, score, reference, train and evaluate."""

    needs = VisionRecipe.needs
    against_ties = (
        "Ask for detailed descriptions, or raise chair_dpo.answers, max_new_tokens or "
        "recall_weight."
    )

    @property
    def steps(self) -> list[Step]:
        detect = Precompute(
            self,
            "detect",
            model=lambda: self.pins.models[_DETECTOR],
            compute=Detections,
            rows=lambda: each(by_image, self._rows),
            needed=not self.method.objects,
            dtype=lambda: "float32",  # rounding would move scores across the threshold
            like_base=False,
        )
        ranking = [detect, *self.sample_and_score()]
        reference, train = self.reference_and_train(ChairReference, reads=ranking)
        evaluate = Evaluate(
            self,
            reads=[train],
            model=train.model,
            against=train.start,
            compute=lambda: ChairAnswers(self._sampler),
            rows=lambda: self.ranked,
            evaluator=lambda: ChairEvaluator(self.objective(), self.vocabulary),
            keyed=preferences.by_replies,
        )
        return [Prepare(self), *ranking, reference, train, evaluate]

    def samples(self) -> ChairSamples:
        return ChairSamples(self._sampler, self.method.answers)

    def scorer(self) -> Mentions:
        return Mentions(self.vocabulary)

    def objective(self) -> ChairObjective:
        return ChairObjective(self.method, self._sampler, self.vocabulary, self.reference())

    @property
    def method(self) -> ChairDpo:
        return self.config.chair_dpo

    @cached_property
    def encoder(self) -> ChairEncoder:
        path = self.method.objects
        return ChairEncoder(
            processing=self.processing,
            fingerprint=self.source.processing,
            reader=self.processing.image_reader(self.config.data),
            max_length=self.max_length,
            seed=self.config.seed,
            objects=read_objects(Path(path), self.store) if path else None,
            needs_target=self.method.xe_weight > 0,
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary_in(self.pins)

    def resolve_names(self) -> Pins:
        pins = Pins()
        if source := self.method.vocabulary:
            pins.files[_VOCABULARY] = fetch(source)
        vocabulary = self._vocabulary_in(pins)
        if objects := self.encoder.objects:
            require_some_known(objects.names, vocabulary, f"chair_dpo.objects: {objects.path}")
        else:
            with resolving(_DETECTOR):
                detector = pins.models[_DETECTOR] = find_detector(self.method, self.store)
            labels = set(detector.raw_config.get("id2label", {0: "LABEL_0"}).values())
            require_some_known(labels, vocabulary, _DETECTOR)
        return pins

    def _vocabulary_in(self, pins: Pins) -> Vocabulary:
        if source := self.method.vocabulary:
            return Vocabulary.parse(pins.files[_VOCABULARY], redact(source))
        return Vocabulary.read(None)

    @property
    def _sampler(self) -> Sampler:
        method = self.method
        own = method.temperature, method.max_new_tokens, self.config.seed
        return Sampler(self.packing, *own, "chair_dpo")

    def scoring(self) -> Evaluation:
        metrics, kept, vocabulary = super().scoring().metrics, self.ranked["train"], self.vocabulary
        if kept:
            columns = {name: list(kept.column(name)) for name in MEASURES}
            metrics |= measure_means(columns, self.method.tau)
        lists = (own for rows in self._rows.values() for own in rows.column("objects"))
        if unknown := vocabulary.unknown(name for own in lists for name in own):
            log.warning("score leaves out objects that the vocabulary lacks: %.300r", unknown)
        log.info("score: %d rows to train on, by the vocabulary %s", len(kept), vocabulary.name)
        return Evaluation(metrics, keys={"vocabulary": vocabulary.name})

    @cached_property
    def _rows(self) -> Splits:
        """The prepared rows that this run uses."""
        rows = self.rows()
        if "eval" in rows:
            by_content = rows["eval"].canonical_order()
            rows["eval"] = rows["eval"].select(np.sort(by_content[: self.method.eval_rows]))
        failed = self.failed_rows.get("detect", ())
        return {split: without_images(own, failed) for split, own in rows.items()}

    def unanswered(self) -> Splits:
        return {"train": preferences.with_answers(self._rows["train"], wanted=False)}

    @cached_property
    def answered(self) -> Splits:
        """Held-out rows are not sampled, so they have their own answers or none."""
        sample = self.step("sample", Precompute)
        train = sample.usable(self._rows)["train"]
        train = preferences.sampled(train, sample.filled(), self.max_length)
        return each(by_text, self._rows | {"train": train})

    @cached_property
    def scored(self) -> Splits:
        method, found = self.method, {}
        detections = None if method.objects else self.step("detect", Precompute).filled()
        mentions = self.step("score", Precompute).filled()
        for split, rows in self.answered.items():
            objects = list(rows.column("objects"))
            if detections is not None:
                objects = detected(rows, detections, method.detector_threshold)
            classes = list(map(self.vocabulary.classes_of, objects))
            found[split] = scored(rows.with_columns(objects=classes), mentions, method)
        return found

    @cached_property
    def ranked(self) -> Splits:
        method, found = self.method, {}
        for split, rows in self.scored.items():
            tied = preferences.ties(rows) & (not method.keep_ties)
            rows = preferences.answers_dropped(rows, tied)
            if split == "train":
                found[split] = preferences.by_answers(rows.select(~tied), method.xe_weight > 0)
            else:
                found[split] = preferences.by_answers(rows, True, method.max_new_tokens)
        return found
