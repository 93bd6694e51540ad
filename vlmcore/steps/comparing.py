"""An `evaluate` of given models inside another run or command: for the gate, and for an export."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vlmcore.config.loading import build_config
from vlmcore.data.prepare import require_usable
from vlmcore.data.sources import Files, find_files
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import Evaluation, Evaluator
from vlmcore.models.source import Source
from vlmcore.steps.finding import settings_to_generate
from vlmcore.steps.opening import build_recipe, complete
from vlmcore.steps.recipe import Recipe
from vlmcore.store.runs import RunRecord

_OF_TRAINING = {"train", "weights", "eval_share"}


@dataclass(frozen=True)
class Entrant:
    """A model to compare, and the run that trained it. One behind a server has only its `name`."""

    name: str
    model: Source | None
    record: RunRecord | None = None


def scores_answers(evaluator: Evaluator) -> bool:
    """Only such scores can be compared between models that read rows differently."""
    return isinstance(evaluator, AnswerEvaluator) and evaluator.has_answers


def on_held_out_rows(
    recipe: Recipe[Any], evaluator: Any, entrants: list[Entrant], **decoding: Any
) -> Recipe[Any]:
    """The run's own rows and metric, as its files have them now."""
    data, files = recipe.config.data, find_files(recipe.config.data)
    scoring = evaluator.settings.model_dump(mode="json") | decoding
    scoring["metric"] = scoring["metric"] or evaluator.rule
    rows = data.model_dump(mode="json", exclude=_OF_TRAINING) | {"eval": data.eval or data.train}
    held_out = {"eval": files["eval" if data.eval else "train"]}
    found = evaluating(recipe, rows, scoring, entrants, held_out)
    if data.eval_share:
        found.prepared = {"eval": replace(found.prepared["eval"], side=("eval", data.eval_share))}
    return found


def evaluating(
    recipe: Recipe[Any],
    data: dict[str, Any],
    scoring: dict[str, Any],
    entrants: list[Entrant],
    files: Files,
) -> Recipe[Any]:
    """With its rows prepared."""
    first, *others = (str(own.model.last_folder if own.model else own.name) for own in entrants)
    trusts = recipe.config.model.trust_remote_code
    settings = recipe.config.model_dump(mode="json", include={"compute", "precompute", "store"})
    settings |= {"recipe": "evaluate", "data": data, "evaluate": scoring | {"models": others}}
    settings["model"] = {"path": first, "dtype": recipe.dtype, "trust_remote_code": trusts}
    config: Any = build_config(settings)
    part = build_recipe(config, recipe.store, next(own.model for own in entrants if own.model))
    part.pins.answers_grow = True
    for setting, entrant in zip(config.models, entrants, strict=True):
        if entrant.model:
            generating = settings_to_generate(entrant.model, entrant.record)
            part.pins.models[setting] = entrant.model
            part.pins.files[f"{setting} settings"] = json.dumps(generating).encode()
    complete(part).prepare(files)
    require_usable(part.prepared, config.data)
    part.check_rows()
    return part


def compared(part: Recipe[Any], number: int, among: np.ndarray | None = None) -> Evaluation:
    """Its last model against an earlier one, once its tables are filled."""
    step: Any = part.steps[-1]
    if not (trials := [*step.answers().values()]):
        return Evaluation({})
    pair = {"rival": trials[number], "candidate": trials[-1]}
    if among is not None:
        pair = {name: trial.select(among) for name, trial in pair.items()}
    return step.evaluator().judge(pair, [*pair], overlap=step.overlap(pair), with_page=False)
