"""A run's settings and results by the flat names that MLflow and `compare` show."""

import re
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from vlmcore.config.keys import flatten
from vlmcore.evaluation.promotion import Figures
from vlmcore.store.moving import entry_of, hub_name
from vlmcore.store.runs import DONE, RunRecord

_NOTHING_HELD_OUT = (
    "No rows were held out, so this run cannot say whether it helped. Set data.eval_share: 0.1."
)


def flat_settings(record: RunRecord) -> dict[str, Any]:
    return flatten({key: value for key, value in record.config.items() if key != "tracking"})


def scores_of(record: RunRecord) -> dict[str, Any]:
    """The finished run's `verdict` and `warnings`, with the scores behind them. It may be empty."""
    last = record.scoring
    if last.state in DONE and last.name == "evaluate" and "eval" not in record.prepared:
        return {"verdict": _NOTHING_HELD_OUT, "warnings": []}
    return last.scores or {} if last.state in DONE else {}


def result_of(record: RunRecord) -> dict[str, Any] | None:
    """The verdict's figures, for the last model against the first."""
    return (
        Figures.of(scores).model_dump()
        if (scores := scores_of(record)).get("differences")
        else None
    )


def final_metrics(record: RunRecord) -> dict[str, float]:
    metrics = flatten(record.data_report.get("rows", {}), "rows/")
    for step in record.steps:
        if step.state in DONE:
            counts = {}
            if step.rows_computed is not None:
                reused = max(0, (step.rows_reused or 0) - (step.rows_computed_earlier or 0))
                counts = {"rows_computed": step.rows_ever_computed, "rows_reused": reused}
            metrics |= flatten(counts | (step.last or {}), f"{step.name}/")
            group = "eval" if step.name == "evaluate" else step.name
            metrics |= flatten(step.metrics or {}, f"{group}/")
    metrics |= flatten(_gain(scores := scores_of(record)) | _parts(scores), "eval/")
    trained = [step.last for step in record.steps if step.last and "loss" in step.last]
    if trained and record.state == "completed":  # one name, whatever a recipe calls its stages
        last = trained[-1]
        metrics |= {f"train/{name}": last[name] for name in ("loss", "reward") if name in last}
    return metrics


def base_name(record: RunRecord) -> str:
    """Of the model that it started from. An earlier run's goes by the name that the config gave."""
    folder, given = Path(record.source["folder"]), record.config["model"]["path"] or ""
    if entry_of(str(folder)):
        return str(entry_of(given) or PurePosixPath(given).name)
    return hub_name(folder) or folder.name


def headline_of(record: RunRecord) -> dict[str, Any]:
    """What a list says of a run."""
    scores = scores_of(record)
    last = scores["models"][-1] if scores.get("models") else None
    if record.state == "running":
        seconds = (datetime.now(UTC) - record.created).total_seconds()
    else:
        ended = record.finished or record.created
        seconds = record.seconds or (ended - record.created).total_seconds()
    return {
        "name": record.name,
        "base": base_name(record),
        "metric": last and {"name": scores["metric"], "value": last["score"]},
        "seconds": round(seconds),
    }


def _gain(scores: dict[str, Any]) -> dict[str, float]:
    """The last model's over the first, so signed that more is better."""
    found = Figures.of(scores)
    if found.gain is None or found.low is None or found.high is None:
        return {}
    return {"gain": found.gain, "gain_low": found.low, "gain_high": found.high}


def _parts(scores: dict[str, Any]) -> dict[str, float]:
    """As in `fields/total` and `fields_before/total`, under names that MLflow takes."""
    found: dict[str, float] = {}
    for part in scores.get("parts", ()):
        name = re.sub(r"[^\w .-]+", "_", part["name"])[:200].strip(" .") or "_"
        while f"{scores['metric']}/{name}" in found:
            name += "_"
        *earlier, last = part["models"]
        found[f"{scores['metric']}/{name}"] = last["score"]
        if earlier:
            found[f"{scores['metric']}_before/{name}"] = earlier[0]["score"]
    return found
