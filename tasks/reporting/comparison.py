"""Runs side by side: the settings that differ, their results, and their rank."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal

from vlmcore.config.operation import SWEEP_TAG
from vlmcore.errors import InputError
from vlmcore.metrics import ANSWER_METRICS, OWN_METRIC, declared
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.tasks.reporting.comparable import left_out
from vlmflow.tasks.reporting.plots import Curve, main_curve, main_figure, panel, plot_curves, stages
from vlmflow.tasks.reporting.results import final_metrics, flat_settings, scores_of
from vlmflow.tasks.services.addresses import mlflow_comparison_link, mlflow_link

# A preference loss changes with beta, so the measures that do not come first.
_RANK_BY = [
    f"eval/{x}"
    for x in (
        *ANSWER_METRICS,
        OWN_METRIC,
        "accuracy",
        "chair_i",
        "auc",
        "preference_accuracy",
        "reward_accuracy",
        "kl",
        "loss",
    )
]


def find_runs(store: Store, names: Sequence[str]) -> list[RunRecord]:
    """Each name is a run, `NAME@latest`, a pin or a sweep."""
    records = Runs(store).all()
    found: list[RunRecord] = []
    for name in names:
        of_sweep = [r for r in records if r.config["tracking"]["tags"].get(SWEEP_TAG) == name]
        if of_sweep:
            found += {record.config["name"]: record for record in of_sweep}.values()  # the newest
        else:
            found.append(Names(store).find(name))
    return list({record.run: record for record in found}.values())


def compare(
    store: Store,
    records: list[RunRecord],
    by: str | None = None,
    reverse: bool = False,
    best: Literal["lowest", "highest"] | None = None,
) -> dict[str, Any]:
    """The runs, best first. Those that cannot be ranked with the rest come last, and say why."""
    metrics = {record.run: final_metrics(record) for record in records}
    known = sorted({name for found in metrics.values() for name in found})
    if by and by not in known:
        hint = "".join(f" Did you mean {name}?" for name in get_close_matches(by, known, 1, 0.4))
        raise InputError(f"none of these runs has the metric {by!r}.{hint}")
    is_asked, by = bool(by), by or _common_metric(records, list(metrics.values()))
    metric = declared(by)
    if not (best := best or (metric.best if metric else None)):
        raise InputError(
            f"{by} does not say which run is better. Add --best lowest or --best highest."
        )
    lower_is_better = (best == "lowest") != reverse
    sign = 1 if lower_is_better else -1
    reasons = left_out(store, records, by, is_asked)
    scores = {run: sign * found[by] for run, found in metrics.items() if run not in reasons}
    settings = {record.run: flat_settings(record) for record in records}
    differing = [key for key in _differing(list(settings.values())) if key != "name"]
    counts = [name for name in _differing(list(metrics.values())) if name.startswith("rows/")]
    shown = dict.fromkeys(
        [by, "eval/gain", *(n for n in known if n.startswith("eval/")), "train/loss", *counts]
    )
    rows = [
        {
            "run": run,
            "state": record.state,
            "outcome": record.outcome,
            "error": record.error,
            "rank": 1 + sum(x < scores[run] for x in scores.values()) if run in scores else None,
            "left_out": reasons.get(run),
            "settings": {key: settings[run].get(key) for key in differing},
            "metrics": {name: metrics[run].get(name) for name in shown if name in known},
            "model": record.model,
            "mlflow": mlflow_link(record),
            "prefect": record.prefect_url,
            "verdict": scores_of(record).get("verdict"),
            "warnings": scores_of(record).get("warnings", []),
        }
        for record in sorted(records, key=lambda record: scores.get(record.run, float("inf")))
        for run in [record.run]
    ]
    trained = (step for record in records for step in record.steps if step.curves)
    curves = [*{f"{step.name}/{main_figure(step.last)}": None for step in trained}]
    links = {
        "mlflow": mlflow_comparison_link(records),
        "mlflow_curves": mlflow_comparison_link(records, curves) if curves else None,
    }
    return {"by": by, "lower_is_better": lower_is_better, "runs": rows} | links


def comparison_table(
    comparison: Mapping[str, Any], metrics: int | None = None
) -> tuple[list[str], list[list[str]]]:
    """A header and a row for each run, with the first few `metrics` or all."""
    first = comparison["runs"][0]
    shown = list(first["metrics"])[:metrics]
    rows = [
        [
            str(run["rank"] or ("-" if run["state"] == "completed" else run["outcome"])),
            run["run"],
            *("-" if value is None else str(value) for value in run["settings"].values()),
            *("-" if value is None else f"{value:.4g}" for value in map(run["metrics"].get, shown)),
        ]
        for run in comparison["runs"]
    ]
    return ["rank", "run", *first["settings"], *shown], rows


def ranked_by(comparison: Mapping[str, Any]) -> str:
    best = "lowest" if comparison["lower_is_better"] else "highest"
    if not any(run["rank"] for run in comparison["runs"]):
        return f"These runs cannot be ranked by {comparison['by']}."
    return f"Ranked by {comparison['by']}, {best} first."


def left_out_lines(comparison: Mapping[str, Any]) -> list[str]:
    unranked = (run for run in comparison["runs"] if run["left_out"])
    return [f"Not ranked: {run['run']} {run['left_out']}." for run in unranked]


def verdict_lines(comparison: Mapping[str, Any]) -> list[str]:
    judged = (run for run in comparison["runs"] if run["verdict"])
    return [" ".join([f"{run['run']}:", run["verdict"], *run["warnings"]]) for run in judged]


def comparison_plot(records: list[RunRecord]) -> bytes | None:
    panels: dict[tuple[str, str], dict[str, Curve]] = {}
    for record in records:
        for step, entries in stages(record):
            panels.setdefault(panel(step, entries), {})[record.run] = main_curve(step, entries)
    return plot_curves(panels) if panels else None


def _common_metric(records: list[RunRecord], metrics: list[dict[str, float]]) -> str:
    """Of the held-out metrics that the most runs have, a verdict's or else the first usual one.

    A sweep's runs have them on validation rows too, which rank them, so that the held-out rows
    choose nothing. One on which all of them tie does not.
    """
    of_verdicts = {f"eval/{scores_of(record).get('metric')}" for record in records}
    names = sorted(_RANK_BY, key=lambda name: name not in of_verdicts)
    of_sweeps = [f"{name}/validation" for name in names]
    of_sweeps.sort(key=lambda name: len({found[name] for found in metrics if name in found}) < 2)
    counts = {name: sum(name in found for found in metrics) for name in (*of_sweeps, *names)}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    return "train/reward" if any("train/reward" in found for found in metrics) else "train/loss"


def _differing(values: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for found in values for key in found)
    return [key for key in keys if any(found.get(key) != values[0].get(key) for found in values)]
