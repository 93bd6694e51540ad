"""Scores as tables, for the terminal and for the run's page."""

from collections.abc import Mapping
from typing import Any

from vlmflow.tasks.reporting.markdown import escape, table

Scores = Mapping[str, Any]
Table = tuple[list[str], list[list[str]]]
_IN_WORDS = {"chance": "within chance", "form": "no gain in content"}


def score_tables(scores: Scores, with_models: bool) -> list[Table]:
    """A header and rows for each: the models, a model's variants, the parts and the categories."""
    tables = []
    if with_models and "models" in scores:
        changes = ["", *map(_change, scores["differences"])]
        header = ["model", f"{scores['metric']} (95% interval)", "change", "cut", "unparsed"]
        rows = [
            [_name(m), _estimate(m), change, *(f"{m.get(x, 0):,}" for x in ("cut", "unparsed"))]
            for m, change in zip(scores["models"], changes, strict=True)
        ]
        tables.append((header, rows))
    if variants := scores.get("variants"):
        rows = [[variant["model"], _change(variant)] for variant in variants]
        tables.append((["answers", f"change in {scores['metric']} (95% interval)"], rows))
    if parts := scores.get("parts"):
        header = [scores["metric"], *map(_name, scores["models"])]
        header += ["change (95% interval)"] * bool(scores["differences"])
        rows = [
            [part["name"], *(f"{model['score']:.3f}" for model in part["models"])]
            + [_change(difference) for difference in part["differences"][-1:]]
            for part in parts
        ]
        tables.append((header, rows))
    if categories := scores.get("categories"):
        header = [scores["by"], "rows", *map(_name, scores["models"])]
        header += ["change"] * bool(scores["differences"])
        rows = [
            [part["value"] or "(empty)", f"{part['rows']:,}", *map(_estimate, part["models"])]
            + [_change(difference) for difference in part["differences"][-1:]]
            for part in categories
        ]
        tables.append((header, rows))
    return tables


def scores_summary(scores: Scores) -> list[str]:
    """As Markdown."""
    if not scores:
        return []
    tables = score_tables(scores, with_models=len(scores.get("models", ())) > 2)
    warnings = map(escape, scores["warnings"])
    return [f"**{escape(scores['verdict'])}**", *warnings, *(table(*found) for found in tables)]


def _name(model: Scores) -> str:
    return model["model"] or "prediction"


def _estimate(found: Scores, sign: str = "") -> str:
    return f"{found['score']:{sign}.3f} ({found['low']:{sign}.3f} to {found['high']:{sign}.3f})"


def _change(difference: Scores) -> str:
    outcome = difference["outcome"]
    return f"{_estimate(difference, '+')}, {_IN_WORDS.get(outcome, outcome)}"
