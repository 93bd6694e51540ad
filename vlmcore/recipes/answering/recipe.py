"""The steps of `predict` and `evaluate`: each model's table of answers, and what is made of it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding, reads_a_reference
from vlmcore.config.server import Server
from vlmcore.data.examples import Example, origin
from vlmcore.data.images import ImageReader
from vlmcore.data.samples import has_pairs
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError, RunError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import SAMPLES, Evaluation, Trial, in_the_files_order
from vlmcore.evaluation.judging import Judging
from vlmcore.models.decoding.constraints import read_schema
from vlmcore.models.feature_costs import features_pay, reads_of_an_image
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.models.towers import tower_of
from vlmcore.recipes.answering.config import AnswerConfig, EvaluateConfig, PredictConfig
from vlmcore.recipes.answering.encoder import CUT, PREDICTION, PromptEncoder, as_read_by
from vlmcore.recipes.answering.predictions import require_writable, write_predictions
from vlmcore.steps.answerer import Answerer, VisionAnswerer
from vlmcore.steps.evaluate import Candidate, EvalStep
from vlmcore.steps.finding import pinned_to_answer, recipe_to_answer, remembered_prompt, run_behind
from vlmcore.steps.judge import with_judge
from vlmcore.steps.pins import resolving
from vlmcore.steps.planning import disk_needed
from vlmcore.steps.recipe import Prepare, Recipe, Step
from vlmcore.steps.served import ServerAnswerer
from vlmcore.steps.server import ServerAnswers
from vlmcore.store.root import Store

_SCHEMA = "schema"
AnswerConfigT = TypeVar("AnswerConfigT", bound=AnswerConfig)

log = logging.getLogger(__name__)


class AnsweringRecipe(Recipe[AnswerConfigT]):
    """Every model is pinned, with the settings that it generates under. `source` is the first."""

    @classmethod
    def open(cls, config: AnswerConfigT, store: Store) -> Self:
        recipe = cls(config, store, Source(folder=Path()))
        recipe.pins.answers_grow = not config.decoding.max_new_tokens
        if path := config.decoding.schema:
            with resolving(f"{config.recipe}.schema"):
                recipe.pins.files[_SCHEMA] = read_schema(Path(path)).encode()
        for setting, path in config.models.items():
            if setting in config.servers:
                continue
            revision = config.model.revision if setting == "model.path" else None
            with resolving(setting):
                settings = config.model.model_copy(update={"path": path, "revision": revision})
                pinned = pinned_to_answer(store, settings)
            recipe.pins.models[setting], recipe.pins.files[f"{setting} settings"] = pinned
        recipe.source = next(iter(recipe.pins.models.values()), recipe.source)
        recipe.pin_session()
        recipe._take_the_models_prompt()
        _ = recipe.encoder
        return recipe

    def _take_the_models_prompt(self) -> None:
        """For folders of images, which have none."""
        data = self.config.data
        if data.prompt or not all(Path(source).is_dir() for source in data.eval):
            return
        if not all(
            file.is_folder and not has_pairs(file.path) for file in find_files(data)["eval"]
        ):
            return
        record = run_behind(self.store, path) if (path := self.config.model.path) else None
        if not (prompt := self.pins.models and remembered_prompt(self.source, record)):
            raise InputError(
                "data.eval: these images come with no question, and the model was not trained on "
                "just one. Give it as data.prompt."
            )
        text = prompt.replace("{", "{{").replace("}", "}}")
        self.config = self.config.model_copy(
            update={"data": data.model_copy(update={"prompt": text})}
        )

    @property
    def servers(self) -> list[Server]:
        return [*self.config.servers.values(), *super().servers]

    @property
    def language_models(self) -> list[Source]:
        return [source for source, _ in self.answering if source]

    @cached_property
    def answering(self) -> list[tuple[Source | None, Answerer]]:
        """Each model, as the recipe that trained it would load it, and its way of answering."""
        config, found = self.config, list[tuple[Source | None, Answerer]]()
        decoding = Decoding(**config.decoding.model_dump(include={*Decoding.model_fields}))
        if not self.pins.answers_grow:
            decoding = decoding.model_copy(update={"max_new_tokens": decoding.length})
        schema = self.pins.files.get(_SCHEMA, b"").decode() or None
        for setting in config.models:
            if server := config.servers.get(setting):
                asked = server, f"{config.recipe}.server", decoding.max_new_tokens, 0, 0
                answers = ServerAnswers(*asked, self.pins.session, False, schema)
                prompt = config.model.system_prompt
                found.append(
                    (None, ServerAnswerer(decoding, answers, config.data, system_prompt=prompt))
                )
                continue
            with resolving(setting):
                pinned = self.pins.models[setting], self.pins.files[f"{setting} settings"]
                own = recipe_to_answer(self.store, *pinned)
                found.append((own.base, own.answerer(config.data, decoding).under(schema)))
        # A server is mostly set beside the model that it serves, and writes boxes as that does.
        local = (own for _, own in found if isinstance(own, VisionAnswerer))
        like = next((own for own in local if own.has_box_units), None)
        return [
            (source, replace(own, like=like) if isinstance(own, ServerAnswerer) else own)
            for source, own in found
        ]

    @cached_property
    def encoder(self) -> PromptEncoder:
        scoring, data, reader = self.config.scoring, self.config.data, None
        if scoring and scoring.judge:
            reader = ImageReader(data.image_root, data.allow_urls, 1, tuple(data.image_prefix))
        return PromptEncoder(
            [answerer for _, answerer in self.answering],
            Judging.of(self.config),
            needs_answer=bool(
                scoring and (not scoring.metric or reads_a_reference(scoring.metric))
            ),
            reader=reader,
        )

    def answerer(self, data: Data, decoding: Decoding) -> Answerer:
        return self.answering[0][1]

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        asked = f"{example['question']}\n"
        if self.answering and self.answering[0][0]:
            asked = self.answering[0][1].preview(example["prompt_ids"])
        return [(asked, False), (example["answer"], True)]

    @cached_property
    def candidates(self) -> dict[str, Candidate]:
        found = {}
        for number, (source, answerer) in enumerate(self.answering):
            features = None
            if (
                source
                and isinstance(answerer, VisionAnswerer)
                and answerer.encoder.processing.stores_features
                and self._stores_features(source)
            ):
                tower = tower_of(source, self.store)
                features = Features(self.store, tower, self.dtype, partial(disk_needed, self))
                answerer = answerer.reading(features)
            keyed = partial(as_read_by, number)
            computation = answerer.answers if isinstance(answerer, ServerAnswerer) else answerer
            found[f"model{number + 1}"] = Candidate(source, computation, keyed, features)
        return found

    def _stores_features(self, source: Source) -> bool:
        if (wanted := self.config.precompute.image_features) != "auto":
            return wanted
        reads = reads_of_an_image(self.rows()["eval"], passes=len(self.answering))
        return features_pay(source, self.dtype, reads, self.pins.flops)

    def plain_trials(self, step: EvalStep) -> dict[str, Trial]:
        if not (trials := step.trials()):
            raise RunError("the model failed on every row")
        return {
            table: Trial(rows, [v | {"answer": answerer.plain(v["answer"])} for v in values])
            for (table, (rows, values)), (_, answerer) in zip(
                trials.items(), self.answering, strict=True
            )
        }


@dataclass
class _Answer(EvalStep):
    recipe: AnsweringRecipe[Any]

    @property
    def on_devices(self) -> bool:
        return bool(self.recipe.pins.models)

    def candidates(self) -> dict[str, Candidate]:
        return self.recipe.candidates


class _Predict(_Answer):
    def check_rows(self) -> None:
        require_writable(Path(self.recipe.config.predict.out), self.recipe.prepared["eval"])

    def deliver(self) -> Path:
        recipe = self.recipe
        [(rows, values)] = recipe.plain_trials(self).values()
        places = zip(rows.column("file"), rows.column("row").tolist(), strict=True)
        sees = (
            value | {"sees": bool(row["images"])} for row, value in zip(rows, values, strict=True)
        )
        answers = dict(zip(places, sees, strict=True))
        out, prepared = Path(recipe.config.predict.out), recipe.prepared["eval"]
        write_predictions(out, answers, prepared, recipe.config.data, recipe.encoder, recipe.store)
        return out

    def results(self) -> Evaluation:
        [(rows, values)] = self.recipe.plain_trials(self).values()
        if cut := sum(value["cut"] for value in values):
            log.warning("%d answers reached predict.max_new_tokens, and have %s", cut, CUT)
        first = [
            {
                "row": origin(rows[n]),
                "question": rows[n]["question"],
                PREDICTION: values[n]["answer"],
            }
            for n in in_the_files_order(rows)[:SAMPLES].tolist()
        ]
        return Evaluation({"cut_share": cut / len(values)}, first)


@dataclass(kw_only=True)
class _Score(_Answer):
    evaluator: Callable[[], AnswerEvaluator]

    def check_rows(self) -> None:
        self.evaluator().check(self.rows()["eval"])

    def answers(self) -> dict[str, Trial]:
        """The models', or with none the rows' own."""
        if self.recipe.config.models:
            return self.recipe.plain_trials(self)
        rows = self.rows()["eval"]
        own = [{"answer": row[PREDICTION], "cut": row.get(CUT)} for row in rows]
        return {PREDICTION: Trial(rows, own)}

    def results(self) -> Evaluation:
        trials, names = self.answers(), list(self.recipe.config.models.values())
        overlap = self.overlap(trials) if names else None
        return self.evaluator().judge(trials, names or [None], overlap=overlap)


class PredictRecipe(AnsweringRecipe[PredictConfig]):
    """One model's answers, written beside their rows."""

    @property
    def steps(self) -> list[Step]:
        return [Prepare(self), _Predict(self, "predict", rows=self.rows)]


class EvaluateRecipe(AnsweringRecipe[EvaluateConfig]):
    """Several models' answers to the same rows, scored and compared."""

    @property
    def lets_references_choose(self) -> bool:
        return True

    @property
    def steps(self) -> list[Step]:
        score = _Score(self, "evaluate", rows=self.rows, evaluator=self._evaluator)
        return [Prepare(self), *with_judge(score, score.answers)]

    def _evaluator(self) -> AnswerEvaluator:
        settings, suited = self.config.evaluate, self.suited_metric
        return AnswerEvaluator(settings, self.own_metric, match=None, suited=suited)
