"""Setting a run's model against the champion: on the held-out rows, and on each guard.

Each of those is a recipe inside the run. A guard is an `evaluate` of the starting model, the
champion and the candidate. For the held-out rows it is the run's own recipe, with the champion in
the starting model's place. So the answers that the champion gave in its own run serve again.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from vlmcore.config.evaluation import Scoring
from vlmcore.config.fields import is_address
from vlmcore.config.loading import build_config
from vlmcore.config.promotion import Guard, Promote
from vlmcore.config.run import ModelSettings
from vlmcore.data.overlap import Overlap
from vlmcore.data.prepare import reopen
from vlmcore.data.sources import Files, find_files
from vlmcore.errors import DamagedError, InputError
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.evaluation.promotion import (
    HELD_OUT,
    Check,
    Decision,
    Needs,
    deciding,
    fall_since,
    rows_to_rule_out,
)
from vlmcore.hashing import digest
from vlmcore.models.source import Source, resolve_model
from vlmcore.steps.checking import require_gguf
from vlmcore.steps.comparing import Entrant, compared, evaluating, on_held_out_rows, scores_answers
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.finding import find_model, settings_to_generate
from vlmcore.steps.lineage import overlap_with_training
from vlmcore.steps.opening import run_identity
from vlmcore.steps.pins import Subrecipe, resolving
from vlmcore.steps.pipeline import starting_model
from vlmcore.steps.recipe import Recipe
from vlmcore.store.champions import CHAMPION, Champions, Change, Title
from vlmcore.store.files import MANIFEST, check
from vlmcore.store.runs import RunRecord, title_of
from vlmcore.store.swapping import SwappedFolder

START = "the starting model"
_MAIN = "held-out"
_KNOWN_ROWS = "the held-out rows that the champion's run had too"


class IncomparableError(Exception):
    """The champion cannot be scored beside this model, and no further attempt would help."""


@dataclass(frozen=True)
class Terms:
    """What the gate will ask, as it is known before training."""

    key: str  # changes with the rules, and with any guard's rows
    warnings: list[str]


def terms_of(recipe: Recipe[Any]) -> Terms:
    """Raises `InputError` for a guard or a folder that would fail the run at its very end."""
    settings, keys, warnings = recipe.config.promote, [], []
    if settings.export:
        with resolving("promote.export"):
            name = title_of(recipe.config.model_dump(include={"name", "recipe", "tracking"}))
            SwappedFolder(Path(settings.export), f"{name}@{CHAMPION}").require_own()
    if settings.gguf:
        with resolving("promote.gguf"):
            require_gguf(recipe.base, settings.gguf, checks=True)
    for number, guard in enumerate(settings.guards):
        with resolving(f"promote.guards[{number}]"):
            part, files = _guarding(
                recipe, guard, [Entrant(START, start := starting_model(recipe))]
            )
            rows = part.rows()["eval"]
            known = recipe.rows_read | part.prepared
            overlap = overlap_with_training(rows, known, [start], recipe.store)
            if overlap.is_trained.all():
                raise InputError("each of its rows is trained on, so it cannot show a loss")
        part.pins.session = None  # which is new each time
        keys.append([run_identity(part, files), part.prepared["eval"].folder.name])
        count, tolerance = len(set(overlap.groups[~overlap.is_trained])), _allowed(guard, settings)
        if count < (needed := rows_to_rule_out(tolerance)):
            warnings.append(
                f"{_label(guard)} has {count:,} separate rows. If one answer in 20 changes, it "
                f"takes {needed:,} to rule out a loss of {tolerance:g}, so it may hold back a "
                "model that has lost nothing. Add rows, or raise its tolerance"
            )
    return Terms(digest([settings.model_dump(mode="json"), keys]), warnings)


@dataclass
class Contest:
    """Of the finished model of `record`, against `title` as it was read."""

    recipe: Recipe[Any]
    record: RunRecord
    title: Title

    def foregone(self) -> Decision | None:
        """The decision, where it needs no scores."""
        champion, model = self.title.champion, self._champions.stored_as(str(self.record.model))
        if champion and champion.run == self.record.run:
            return Decision(promoted=True, **champion.model_dump(include={"reason", "checks"}))
        if champion and champion.model == model:
            return Decision(reason=f"This is the very model of the champion, {champion.run}.")
        if model in self.title.rejected and not self.recipe.pins.is_put_forward:
            return Decision(reason="A person rolled this very model back.", held_back=True)
        return None

    def parts(self) -> dict[str, Subrecipe]:
        found: dict[str, Subrecipe] = {}
        with suppress(*[IncomparableError] * (not self._champion)):  # its own verdict then serves
            found |= {_MAIN: self._on_held_out_rows()} if self._rivals else {}
        entrants = [self._start, *self._champion, self._candidate]
        for number, guard in enumerate(self._settings.guards):
            with resolving(f"promote.guards[{number}]"):
                found[f"guard{number + 1}"] = _guarding(self.recipe, guard, entrants)[
                    0
                ].as_subrecipe()
        return found

    def decide(self, parts: Mapping[str, Recipe[Any]]) -> Decision:
        """Once the tables of `parts` are filled."""
        checks, evaluations = zip(*self._checks(parts), strict=True)
        main = deciding(checks)
        doubt = self._contradiction(parts) if main.passed else None
        return Decision(
            promoted=main.passed and not doubt,
            held_back=not main.passed or bool(doubt),
            reason=doubt or str(main),
            checks=[own.model_dump() | {"passed": own.passed} for own in checks],
            worse_rows=[] if main.passed else evaluations[checks.index(main)].worse_rows,
        )

    def _contradiction(self, parts: Mapping[str, Recipe[Any]]) -> str | None:
        """Under `eval_share`, labels that replace the champion's would be their own judge."""
        record = next((own.record for own in self._champion), None)
        if not (record and self.recipe.config.data.eval_share):
            return None
        found = _on_known_rows(parts[_MAIN], record) or compared(parts[_MAIN], 0)
        if not (fall := fall_since(record.scoring.scores or {}, found.scores or {})):
            return None
        return (
            f"Tonight's labels contradict those that {record.run} won on: {fall}. If they are "
            f"right, use `vlmflow promote {self.record.run} --force`."
        )

    def _checks(self, parts: Mapping[str, Recipe[Any]]) -> Iterator[tuple[Check, Evaluation]]:
        settings = self._settings
        rule: Needs = "not_worse" if settings.when == "not_worse" else "better"

        def checked(found: Evaluation, on: str, against: str, needs: Needs, within: float) -> Any:
            own = {"on": on, "against": against, "needs": needs, "tolerance": within}
            return Check.of(found.scores or {}, **own), found

        for number, rival in enumerate(self._rivals if _MAIN in parts else ()):
            found = compared(parts[_MAIN], number)
            yield checked(found, HELD_OUT, rival.name, rule, settings.tolerance)
        if _MAIN not in parts or (rule == "not_worse" and not self.title.last_winner):
            found = self._scoring.results() or Evaluation({})
            yield checked(found, HELD_OUT, START, rule, settings.tolerance)
        # Wrong labels that arrive in bulk are held out too, and reward the model that learned them.
        for own in self._champion:
            if own.record and (known := _on_known_rows(parts[_MAIN], own.record)):
                yield checked(known, _KNOWN_ROWS, own.name, "no_loss_shown", settings.tolerance)
        names = [START, *(rival.name for rival in self._champion)]
        for index, guard in enumerate(settings.guards):
            for number, name in reversed([*enumerate([*names, *filter(None, [guard.baseline])])]):
                found = compared(parts[f"guard{index + 1}"], number)
                yield checked(found, _label(guard), name, "not_worse", _allowed(guard, settings))

    @property
    def _settings(self) -> Promote:
        return self.recipe.config.promote

    @property
    def _champions(self) -> Champions:
        return Champions(self.recipe.store)

    @cached_property
    def _scoring(self) -> Evaluate:
        return self.recipe.steps_of(Evaluate)[-1]

    @cached_property
    def _candidate(self) -> Entrant:
        return Entrant(self.record.run, self._scoring.model(), self.record)

    @cached_property
    def _rivals(self) -> list[Entrant]:
        """A pipeline's own verdict is over its last stage, and a first champion's over them all."""
        if not self.title.champion:
            return [self._start] * (self._start.model != self.recipe.source)
        return [*map(self._entrant, self.title.rivals(self._settings.when == "not_worse"))]

    @property
    def _champion(self) -> list[Entrant]:
        return self._rivals[:1] if self.title.champion else []

    @property
    def _start(self) -> Entrant:
        return Entrant(START, starting_model(self.recipe))

    def _entrant(self, change: Change) -> Entrant:
        store, folder = self.recipe.store, self._champions.folder_of(change)
        store.use(folder)
        record, trusts = None, self.recipe.config.model.trust_remote_code
        with suppress(InputError, DamagedError):
            record = self._champions.record_of(change)
        try:
            if (folder / MANIFEST).exists():  # damage would make it easy to beat
                check(folder, digest_of=store.file_digest)
            model = resolve_model(ModelSettings(path=str(folder), trust_remote_code=trusts), store)
        except (InputError, DamagedError) as error:
            raise IncomparableError(f"{change.run} does not load ({error})") from error
        return Entrant(change.run, model, record)

    def _on_held_out_rows(self) -> Subrecipe:
        own, evaluator = self.recipe, self._scoring.evaluator()
        if all(self._reads_alike(rival, evaluator.is_over_the_start) for rival in self._rivals):
            part = own.as_subrecipe()
            part.pins["rivals"] = [x.model.model_dump(mode="json") for x in self._rivals if x.model]
            part.config["precompute"]["image_features"] = False  # they are of one tower
            return part
        if not scores_answers(evaluator):
            raise IncomparableError(
                "the champion comes from another model or template, and only answers can be "
                "compared across those"
            )
        answering = on_held_out_rows(own, evaluator, [*self._rivals, self._candidate])
        return answering.as_subrecipe(own.config.data.eval_share)

    def _reads_alike(self, rival: Entrant, needs_one_start: bool) -> bool:
        """Whether the rows, as this run prepared them, are the rival's too."""
        own, model = self.recipe, self._candidate.model
        assert model and rival.model
        start = Source(**rival.record.source) if rival.record else rival.model
        if needs_one_start and not {start.weights, rival.model.weights} & {own.source.weights}:
            return bool(rival.model.overlays) and rival.model.folder == model.folder
        if settings_to_generate(rival.model, None) != settings_to_generate(model, None):
            return False
        sizes = [(own.added_tokens, _size(own)) for own in (rival.model, model)]
        has_one_start = start.processing == own.source.processing and sizes[0] == sizes[1]
        return has_one_start or rival.model.processing == model.processing


def _size(model: Source) -> int | None:
    config = model.raw_config
    return (config.get("text_config") or config).get("vocab_size")


def _on_known_rows(part: Recipe[Any], record: RunRecord) -> Evaluation | None:
    """On those that this earlier run held out too, unless that is all of them or none."""
    step: Any = part.steps[-1]
    for trial in [*step.answers().values()][-1:]:
        with suppress(KeyError, DamagedError, FileNotFoundError):  # it had none, or they are gone
            earlier = reopen(part.store, record.prepared, record.config["data"].get("eval_share"))
            known = Overlap.of(trial.rows, [earlier["eval"].examples]).is_trained
            return compared(part, 0, known) if known.any() and not known.all() else None
    return None


def _guarding(
    recipe: Recipe[Any], guard: Guard, entrants: list[Entrant]
) -> tuple[Recipe[Any], Files]:
    def given(*names: str) -> dict[str, Any]:
        return guard.model_dump(mode="json", include={*names}, exclude_none=True)

    data = {"eval": guard.data} | given("prompt", "limit")
    scoring = given(*Scoring.model_fields, "max_new_tokens")
    files = find_files(build_config({"recipe": "evaluate", "data": data}).data)
    if guard.baseline:  # before the last, which is the candidate
        settings = ModelSettings(path=guard.baseline)
        found = (None,) if is_address(guard.baseline) else find_model(recipe.store, settings)
        place = max(1, len(entrants) - 1)
        entrants = [*entrants[:place], Entrant(guard.baseline, *found), *entrants[place:]]
    return evaluating(recipe, data, scoring, entrants, files), files


def _allowed(guard: Guard, settings: Promote) -> float:
    return settings.tolerance if guard.tolerance is None else guard.tolerance


def _label(guard: Guard) -> str:
    return f"the guard {', '.join(Path(source).name for source in guard.data)}"
