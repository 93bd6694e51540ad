"""What pages and the terminal say of the gate: a run's decision, and a name's nights."""

import io
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from vlmcore.hashing import digest
from vlmcore.store.champions import CHAMPION, Title
from vlmcore.store.journal import Entry
from vlmflow.tasks.reporting.markdown import Link, escape, table

CHECKS = ("rows", "against", "metric", "it", "this run", "gain (95% interval)", "")
HISTORY = ("when", "what", "champion", "before", "why")
_ROWS_SHOWN = 30
_COLOURS = {"promoted": "tab:green", "held back": "tab:gray", "held back, worse": "tab:red"}


def page_key(name: str) -> str:
    """Prefect's keys have only lower-case letters, digits and dashes."""
    plain = re.sub("[^a-z0-9]+", "-", name.lower())
    return f"{CHAMPION}-{plain}" + f"-{digest(name)[:6]}" * (plain != name)


def headline(name: str, decision: Mapping[str, Any]) -> str:
    if (now := decision["champion"]) != decision.get("champion_then", now):
        past = headline(name, {**decision, "champion": decision["champion_then"]})
        return f"{past} Since then, {name}@{CHAMPION} has gone to {now or 'nobody'}."
    if decision["promoted"]:
        return f"Promoted to {name}@{CHAMPION}. {decision['reason']}"
    said = f"{'Held back. ' * decision.get('held_back', False)}{decision['reason']}"
    if decision["champion"]:
        return f"{said} {name}@{CHAMPION} stays {decision['champion']}."
    return f"{said} {name} has no champion yet."


def check_rows(decision: Mapping[str, Any]) -> list[list[str]]:
    """Under `CHECKS`."""
    return [
        [
            *(f"{check['on']} ({check['rows']:,})", check["against"], check["metric"] or ""),
            *("" if check[x] is None else f"{check[x]:.3f}" for x in ("before", "after")),
            *(_gain(check), "passed" if check["passed"] else "failed"),
        ]
        for check in decision.get("checks", ())
    ]


def history_rows(history: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Under `HISTORY`, newest first."""
    return [
        [when(x["time"]), x["action"], x["run"], x["before"] or "", x["reason"]]
        for x in reversed(history[-_ROWS_SHOWN:])
    ]


def decision_summary(name: str, decision: Mapping[str, Any]) -> list[str]:
    parts = [f"**{escape(headline(name, decision))}**"]
    if worse := decision["worse_rows"]:
        parts += ["### Rows that got worse", table([*worse[0]], (row.values() for row in worse))]
    if rows := check_rows(decision):
        parts += ["### The gate's checks", table(CHECKS, rows)]
    return parts


def standing(title: Title) -> str:
    return escape(
        f"{title.name}@{CHAMPION} is {title.champion.run if title.champion else 'nobody'}"
    )


def nights_summary(title: Title, nights: Sequence[Entry]) -> str:
    parts = []
    rows = [
        [
            *(when(night["time"]), Link(night["run"], night["url"] or ""), _ending(night)),
            *([_first(night)["against"], _gain(_first(night))] if _first(night) else ["", ""]),
        ]
        for night in reversed(nights[-_ROWS_SHOWN:])
    ]
    if history := history_rows(title.model_dump(mode="json")["history"]):
        parts += ["### Champions", table(HISTORY, history)]
    parts += ["### Nights", table(("when", "run", "", "against", "gain (95% interval)"), rows)]
    return "\n\n".join(parts)


def plot_nights(nights: Sequence[Entry]) -> bytes:
    """Each night against the champion of its day, on the held-out rows that neither trained on."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for ending, colour in _COLOURS.items():
        own = [
            (n, _first(x)) for n, x in enumerate(nights, 1) if _ending(x) == ending and _first(x)
        ]
        if numbers := [number for number, _ in own]:
            low, gain, high = ([x[end] for _, x in own] for end in ("low", "gain", "high"))
            axes.vlines(numbers, low, high, colour)
            axes.plot(numbers, gain, "o", color=colour, markersize=4, label=ending)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(
        xlabel="night", ylabel="gain over that night's champion", xlim=(0.5, len(nights) + 0.5)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    if any(map(_first, nights)):
        axes.legend()
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


def _first(night: Entry) -> Entry:
    """Its check on the held-out rows, if that gave figures."""
    return next((check for check in night["checks"][:1] if check["gain"] is not None), {})


def _ending(night: Entry) -> str:
    if not night["held_back"]:
        return "promoted" if night["promoted"] else "the same model"
    is_worse = any(x["outcome"] == "worse" and not x["passed"] for x in night["checks"])
    return "held back, worse" if is_worse else "held back"


def _gain(check: Mapping[str, Any]) -> str:
    return (
        "" if check["gain"] is None else "{gain:+.3f} ({low:+.3f} to {high:+.3f})".format(**check)
    )


def when(moment: str) -> str:
    return datetime.fromisoformat(moment).astimezone().strftime("%Y-%m-%d %H:%M")
