"""The steps of `predict` and `evaluate`: each model's table of answers, and what is made of it."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.config.loading import build_config
from vlmcore.data.examples import Example
from vlmcore.errors import RunError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import Evaluation, Trial
from vlmcore.evaluation.judging import Judging
from vlmcore.metrics import FORM_METRICS
from vlmcore.models.features import Features, are_read_often, wants_features
from vlmcore.models.source import Source
from vlmcore.models.towers import tower_of
from vlmcore.recipes.answerer import Answerer, VisionAnswerer
from vlmcore.recipes.answering.config import AnswerConfig, EvaluateConfig, PredictConfig
from vlmcore.recipes.answering.encoder import CUT, PREDICTION, PromptEncoder, as_read_by
from vlmcore.recipes.answering.predictions import require_writable, write_predictions
from vlmcore.recipes.base import Recipe
from vlmcore.recipes.finding import find_model, settings_to_generate
from vlmcore.recipes.opening import build_recipe
from vlmcore.recipes.pins import resolving
from vlmcore.recipes.planning import disk_needed
from vlmcore.recipes.steps import Candidate, Prepare, Step, Trials
from vlmcore.store.root import Store

AnswerConfigT = TypeVar("AnswerConfigT", bound=AnswerConfig)

log = logging.getLogger(__name__)


class AnsweringRecipe(Recipe[AnswerConfigT]):
    """Every model is pinned, with the settings that it generates under. `source` is the first."""

    @classmethod
    def open(cls, config: AnswerConfigT, store: Store) -> Self:
        recipe = cls(config, store, Source(folder=Path()))
        recipe.pins.answers_grow = not config.decoding.max_new_tokens
        for setting, path in config.models.items():
            revision = config.model.revision if setting == "model.path" else None
            with resolving(setting):
                settings = config.model.model_copy(update={"path": path, "revision": revision})
                source, record = find_model(store, settings)
                source.require_readable()
                own = json.dumps(settings_to_generate(source, record))
            recipe.pins.models[setting], recipe.pins.files[f"{setting} settings"] = (
                source,
                own.encode(),
            )
        recipe.source = next(iter(recipe.pins.models.values()), recipe.source)
        _ = recipe.encoder
        return recipe

    @property
    def language_models(self) -> list[Source]:
        return [source for source, _ in self.answering]

    @cached_property
    def answering(self) -> list[tuple[Source, Answerer]]:
        """Each model, as the recipe that trained it would load it, and its way of answering."""
        found, decoding = [], self.config.decoding
        if not self.pins.answers_grow:
            decoding = decoding.model_copy(update={"max_new_tokens": decoding.length})
        for setting in self.config.models:
            settings = json.loads(self.pins.files[f"{setting} settings"])
            config = build_config(settings | {"model": {"path": "/"}, "data": {"train": "/"}})
            with resolving(setting):
                own = build_recipe(config, self.store, self.pins.models[setting])
                found.append((own.base, own.answerer(self.config.data, decoding)))
        return found

    @cached_property
    def encoder(self) -> PromptEncoder:
        scoring = self.config.scoring
        return PromptEncoder(
            [answerer for _, answerer in self.answering],
            Judging.of(self.config),
            needs_answer=bool(
                scoring and not scoring.own_metric and scoring.metric not in FORM_METRICS
            ),
        )

    def answerer(self, data: Data, decoding: Decoding) -> Answerer:
        return self.answering[0][1]

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        asked = f"{example['question']}\n"
        if self.answering:
            asked = self.answering[0][1].preview(example["prompt_ids"])
        return [(asked, False), (example["answer"], True)]

    @cached_property
    def candidates(self) -> dict[str, Candidate]:
        found = {}
        for number, (source, answerer) in enumerate(self.answering):
            features = None
            if (
                isinstance(answerer, VisionAnswerer)
                and answerer.is_staged
                and self._stores_features
            ):
                tower = tower_of(source, self.store)
                features = Features(self.store, tower, self.dtype, partial(disk_needed, self))
                answerer = answerer.reading(features)
            keyed = partial(as_read_by, number)
            found[f"model{number + 1}"] = Candidate(source, answerer, keyed, features)
        return found

    @cached_property
    def _stores_features(self) -> bool:
        pays = partial(are_read_often, self.rows()["eval"], passes=len(self.answering))
        return wants_features(self.config.precompute, pays)

    def plain_trials(self, step: Trials) -> dict[str, Trial]:
        if not (trials := step.trials()):
            raise RunError("the model failed on every row")
        return {
            table: Trial(rows, [v | {"answer": answerer.plain(v["answer"])} for v in values])
            for (table, (rows, values)), (_, answerer) in zip(
                trials.items(), self.answering, strict=True
            )
        }


@dataclass
class _Answer(Trials):
    recipe: AnsweringRecipe[Any]

    def candidates(self) -> dict[str, Candidate]:
        return self.recipe.candidates


class _Predict(_Answer):
    def check_rows(self) -> None:
        require_writable(Path(self.recipe.config.predict.out), self.recipe.prepared["eval"])

    def deliver(self) -> Path:
        recipe = self.recipe
        [(rows, values)] = recipe.plain_trials(self).values()
        places = zip(rows.column("file"), rows.column("row").tolist(), strict=True)
        answers = dict(zip(places, values, strict=True))
        out, prepared = Path(recipe.config.predict.out), recipe.prepared["eval"]
        write_predictions(out, answers, prepared, recipe.config.data, recipe.encoder, recipe.store)
        return out

    def results(self) -> Evaluation:
        [(_, values)] = self.trials().values()
        if cut := sum(value["cut"] for value in values):
            log.warning("%d answers reached predict.max_new_tokens, and have %s", cut, CUT)
        return Evaluation({"cut_share": cut / len(values)})


class _Score(_Answer):
    def check_rows(self) -> None:
        self._evaluator.check(self.rows()["eval"])

    def results(self) -> Evaluation:
        if names := list(self.recipe.config.models.values()):
            trials = self.recipe.plain_trials(self)
            return self._evaluator.judge(trials, names, overlap=self.overlap(trials))
        rows = self.rows()["eval"]
        own = Trial(rows, [{"answer": row[PREDICTION], "cut": row.get(CUT)} for row in rows])
        return self._evaluator.judge({PREDICTION: own}, [None])

    @property
    def _evaluator(self) -> AnswerEvaluator:
        recipe = self.recipe
        settings, suited = recipe.config.evaluate, recipe.suited_metric
        return AnswerEvaluator(settings, recipe.own_metric, match=None, suited=suited)


class PredictRecipe(AnsweringRecipe[PredictConfig]):
    @property
    def steps(self) -> list[Step]:
        return [Prepare(self), _Predict(self, "predict", rows=self.rows)]


class EvaluateRecipe(AnsweringRecipe[EvaluateConfig]):
    @property
    def lets_references_choose(self) -> bool:
        return True

    @property
    def steps(self) -> list[Step]:
        return [Prepare(self), _Score(self, "evaluate", rows=self.rows)]
