"""Which runs' values of a metric can be ranked together, and why the others' cannot."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError
from vlmcore.hashing import digest
from vlmcore.metrics import Metric, declared
from vlmcore.store.files import MANIFEST, read_manifest
from vlmcore.store.root import Store
from vlmcore.store.runs import STOPPED, RunRecord
from vlmflow.tasks.reporting.results import final_metrics, flat_settings

_CHOOSE_THE_LAST_BATCH = ("seed", "global_batch", "epochs", "max_steps")
_SCALE_A_LOSS = ("beta", "loss", "sft_weight")  # all that is known of a record with no objective
_KEEP_A_SHARE = ("keep_desirable", "keep_undesirable", "weights")


@dataclass(frozen=True)
class _Basis:
    """What a run's value of a metric rests on."""

    rows: frozenset[str]  # digests of its rows, any one of which shows that they are the same
    settings: dict[str, Any]
    objective: str | None = None  # a digest of what its loss is made of

    def differs_from(self, other: "_Basis") -> str | None:
        if not self.rows & other.rows:
            return "was scored on other rows"
        names = dict.fromkeys([*self.settings, *other.settings])
        changed = (name for name in names if self.settings.get(name) != other.settings.get(name))
        if name := next(changed, None):
            return f"was scored with another {name}"
        objectives = {self.objective, other.objective} - {None}
        return "has other terms or weights in its loss" if len(objectives) > 1 else None


def left_out(store: Store, records: list[RunRecord], metric: str, is_asked: bool) -> dict[str, str]:
    """The reason for each run that is not in the largest set of comparable ones.

    A smaller weight or a nearer teacher lowers a loss, whatever the model has learned. So a loss
    ranks runs of different objectives only if it `is_asked`.
    """
    reasons, bases = {}, {}
    for record in records:
        if math.isfinite(final_metrics(record).get(metric, math.nan)):
            bases[record.run] = basis = _basis(store, record, metric)
            group, figure, *_ = metric.split("/")
            if not is_asked and figure == "loss":
                weights = basis.settings | _by_name(record, _SCALE_A_LOSS)
                bases[record.run] = _Basis(basis.rows, weights, _objective(record, group))
        elif record.outcome == "stopped":
            reasons[record.run] = f"was stopped{str(record.error).removeprefix(STOPPED)}"
        else:
            reasons[record.run] = f"has no {metric}"
    if len(bases) < 2:
        return reasons
    alike = {
        run: sum(not own.differs_from(x) for x in bases.values()) for run, own in bases.items()
    }
    anchor = max(alike, key=alike.__getitem__)
    for run, basis in bases.items():
        # Where no two are alike, none has a claim to be first.
        other = anchor if alike[anchor] > 1 else next(name for name in bases if name != run)
        if why := basis.differs_from(bases[other]):
            reasons[run] = f"{why} than {other}"
    return reasons


def judged_under(record: RunRecord, metric: Metric) -> dict[str, Any]:
    """The run's settings that define the metric."""
    settings = _by_name(record, metric.judged_by)
    if "tokenizer" in metric.judged_by:
        settings["tokenizer"] = _tokenizer(record)
    if "vocabulary" in metric.judged_by:  # by its content, where a step has recorded that
        for step in (step for step in record.steps if "vocabulary" in step.keys):
            settings["vocabulary"] = step.keys["vocabulary"]
    return settings


def _objective(record: RunRecord, group: str) -> str | None:
    """Of the stage with that name, or else of the last."""
    found = {step.name: step.keys.get("objective") for step in record.steps if "rows" in step.keys}
    return found.get(group, next(reversed(found.values()), None))


def _basis(store: Store, record: RunRecord, name: str) -> _Basis:
    metric, group = declared(name) or Metric(None), name.partition("/")[0]
    if not metric.of_rows:
        return _Basis(frozenset({"any"}), {})
    settings = judged_under(record, metric)
    stages = {step.name: step for step in record.steps if "rows" in step.keys}
    last = next(reversed(stages.values()), None)
    if name.endswith("/validation"):
        return _Basis(frozenset({record.step("evaluate").keys["validation"]}), settings)
    if group == "eval":
        failed = sorted(record.step("evaluate").failed_rows)
        split, trained_on = "eval", last and last.keys.get("held_out")
    else:
        stage = last if group == "train" else stages.get(group)
        split, failed, trained_on = "train", [], stage and stage.keys["rows"]
        if stage:
            settings |= {"stage": stage.name} | _settings(record, _CHOOSE_THE_LAST_BATCH)
    rows = {f"of {record.run}", *([digest([trained_on, failed])] if trained_on else [])}
    with suppress(KeyError, DamagedError, FileNotFoundError):  # the prepared rows are gone
        rows.add(_origins(store, record, split))
    return _Basis(frozenset(rows), settings)


def _origins(store: Store, record: RunRecord, split: str) -> str:
    """A digest of the rows' files, places and images. Unlike their tokens, any model shares it."""
    # Not at the top, since every command imports this module.
    from vlmcore.data.prepare import reopen
    from vlmcore.data.splitting import image_digests

    prepared = reopen(store, record.prepared, record.config["data"].get("eval_share"))[split]
    description = read_manifest(prepared.folder.parent / MANIFEST)["description"]
    files = {name: content for _, name, content in description["files"]}
    rows = prepared.examples
    contents = [files[name] for name in rows.column("file")]
    places = sorted(zip(contents, rows.column("row").tolist(), strict=True))
    images = []
    if "images" in rows.table.column_names:
        images = image_digests(rows)[0].to_pylist()
    # A failure's reason starts with the row's file and number.
    failed = {why.partition(": ")[0] for step in record.steps for why in step.failed_rows.values()}
    failed = {place for place in failed if place.rpartition(" row ")[0] in files}
    if split == "train":
        chosen: Any = _settings(record, _KEEP_A_SHARE)
    elif any(limit < len(rows) for limit in _settings(record, ("eval_rows",)).values()):
        chosen = record.run  # which rows were scored depends on their tokens
    else:
        chosen = None
    columns = {role: name for role, name in description["columns"].items() if name}
    return digest([places, sorted(images), sorted(failed), columns, chosen])


def _tokenizer(record: RunRecord) -> str | None:
    """A digest of its vocabulary, which a model's sizes and exports share."""
    with suppress(KeyError, OSError):
        text = Path(record.source["folder"], "tokenizer.json").read_bytes()
        return digest(json.loads(text)["model"]["vocab"])
    return record.source.get("processing")


def _by_name(record: RunRecord, names: tuple[str, ...]) -> dict[str, Any]:
    """Without their sections, so that `sft.match` meets `monet.match`."""
    return {key.rpartition(".")[2]: value for key, value in _settings(record, names).items()}


def _settings(record: RunRecord, names: tuple[str, ...]) -> dict[str, Any]:
    """Those that have one of these names, in any section."""
    found = flat_settings(record)
    found["teacher"] = found.get("distill.teacher.path")  # a section, and not a value
    settings = found.items()
    return {k: v for k, v in settings if k.rpartition(".")[2] in names and v not in (None, [])}
