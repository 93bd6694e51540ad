"""Reports as a person reads them. Whatever came from a user is printed as plain text."""

import shlex
import shutil
import sys
from datetime import timedelta
from pathlib import Path

from rich import filesize
from rich.text import Text

from vlmcore.config.store import default_store
from vlmcore.evaluation.promotion import Figures
from vlmcore.store.runs import GATE, KILLED, outcome_of
from vlmflow.cli.reports import Report
from vlmflow.cli.terminal import coloured, out, show_line, show_table
from vlmflow.tasks.reporting import champion_page
from vlmflow.tasks.reporting.comparison import (
    comparison_table,
    left_out_lines,
    ranked_by,
    verdict_lines,
)
from vlmflow.tasks.reporting.data_summary import overlap_warning
from vlmflow.tasks.reporting.score_tables import score_tables
from vlmflow.tasks.reporting.step_details import BEFORE_AND_AFTER, before_and_after, step_details
from vlmflow.tasks.services.addresses import Served, serving_lease

_ROWS_SHOWN, _KEYS_SHOWN = 5, 40


def show_run(report: Report) -> None:
    out.print(Text.assemble((report["run"], "bold"), "  ", coloured(report["outcome"])))
    rows = [
        (s["name"], coloured(outcome_of(s["state"], s.get("error"))), _step_details(s, report))
        for s in report["steps"]
    ]
    show_table(None, rows)
    show_left_out(report)
    for step in report["steps"]:
        failed = [task for task in step.get("tasks", ()) if task["state"] == "failed"]
        for task in failed[:20]:
            show_line(f"{task['name']} failed: {task['error']}", "red")
            if "origin" in task:
                show_line(f"  It holds {task['origin']}.")
        for reason in step.get("failed_rows", ())[:_ROWS_SHOWN]:
            show_line(f"{step['name']} went on without {reason}", "yellow")
        if lines := step.get("job", {}).get("log_tail"):
            show_line("\n  ".join([f"The end of {step['job']['log']}:", *lines]))
    own_store = report["store"] != str(default_store())
    store = ["--store", report["store"]] if own_store else []
    out.print()
    jobs = [step["job"] for step in report["steps"] if "log_tail" in step.get("job", {})]
    if report["error"] == KILLED and jobs and jobs[0]["state"].startswith(("RUNNING", "PENDING")):
        show_line(f"Job {jobs[0]['id']} goes on. Finishing the run attaches to it.")
    if report["state"] == "failed":
        show_line(f"Finish it:  {_command('vlmflow', 'retry', report['run'], *store)}")
    elif report["model"]:
        show_line(f"Model:      {report['model']}")
        has_processor = any(Path(report["model"]).glob("*processor_config.json"))
        run, image = report["run"], ["--image", "FILE"] * has_processor
        show_line(f"Try it:     {_command('vlmflow', 'generate', run, 'PROMPT', *image, *store)}")
        show_line(f"Export it:  {_command('vlmflow', 'export', run, f'{run}-model', *store)}")
    last = next(step for step in reversed(report["steps"]) if step["name"] != GATE)
    _show_link("Wrote:", last.get("written"))
    _show_link("Answers:", next((x for x in last.get("files", ()) if x.endswith(".html")), None))
    _show_link("Its page:", report["prefect_url"])
    _show_link("Curves:" if report["model"] else "MLflow:", report["mlflow_url"])
    _show_how_to_serve(report["mlflow_url"], report["prefect_url"])
    if changes := before_and_after(last.get("metrics", {})):
        out.print()
        show_table(BEFORE_AND_AFTER, changes)
    if report["verdict"]:
        for table in score_tables(last.get("scores", {}), with_models=not report["model"]):
            out.print()
            show_table(*table)
        out.print()
        for warning in report["warnings"]:
            show_line(warning, "yellow")
        show_line(report["verdict"], "bold")
    if "checks" in report["promotion"] or "history" in report:
        out.print()
        show_promotion(report)


def show_promotion(report: Report) -> None:
    if "history" in report:
        show_table(champion_page.HISTORY, champion_page.history_rows(report["history"]))
        _show_link("Exported:", report["export"])
        show_line(f"{report['title']}@champion is {report['run']}.", "bold")
    elif report["state"] == "failed" and "checks" not in report["promotion"]:
        show_run(report)
    else:
        if len(rows := champion_page.check_rows(decision := report["promotion"])) > 1:
            show_table(champion_page.CHECKS, rows)
        colour = "bold yellow" if report["held_back"] else "bold"
        show_line(champion_page.headline(report["title"], decision), colour)


def show_scores(report: Report) -> None:
    show_run(report.get("details", report))  # a failure's report is its run's


def show_runs(report: Report) -> None:
    if not report["runs"]:
        show_line("No runs yet. Try `vlmflow demo`.")
        return
    rows = [
        (
            *(run["run"], run["recipe"]),
            Text("held back", "yellow") if run["held_back"] else coloured(run["outcome"]),
            champion_page.when(run["created"]),
            *headline_cells(run),
            filesize.decimal(run["bytes"]) if run["bytes"] else "",
        )
        for run in report["runs"]
    ]
    show_table(("run", "recipe", "state", "started", "model", "metric", "took", "size"), rows)
    for run in (run for run in report["runs"] if run["outcome"] == "failed"):
        show_line(f"{run['run']}: {run['error']}", "red")
    if "older" in report:
        show_line(f"`vlmflow status --all` also lists the {report['older']:,} older runs.")


def headline_cells(run: Report) -> tuple[str, str, str]:
    metric = "{name} {value:.3f}".format(**run["metric"]) if run["metric"] else ""
    return run["base"], metric, str(timedelta(seconds=run["seconds"]))


def show_comparison(report: Report) -> None:
    show_line(
        f"{report['sweep']}. {ranked_by(report)}" if "sweep" in report else ranked_by(report),
        "bold",
    )
    header, rows = comparison_table(report)
    # Few runs and many metrics fit a terminal better with a column for each run.
    if len(rows) < len(header) - 2:
        columns = list(zip(header, *rows, strict=True))
        show_table(("", *columns[1][1:]), [columns[0], *columns[2:]])
    else:
        show_table(header, rows)
    for line in left_out_lines(report):
        show_line(line, "yellow")
    for line in verdict_lines(report):
        show_line(line)
    if report.get("error"):
        show_line(report["error"], "red")
    out.print()
    _show_link("Plot:", report["plot"])
    _show_link("Curves:", report["mlflow_curves"])
    _show_link("MLflow:", report["mlflow"])
    for run in report["runs"]:
        _show_link(f"{run['run']} ", run["mlflow"])
    _show_how_to_serve(report["mlflow"])


def show_deployed(report: Report) -> None:
    rows = [(found["name"], found["schedule"] or "") for found in report["deployments"]]
    show_table(("deployment", "schedule"), rows)
    out.print()
    _show_link("Prefect:", f"{report['prefect']}/deployments")
    _show_link("MLflow:", report["mlflow"])


def show_served(report: Report) -> None:
    show_deployed(report)
    show_line("Ctrl-C stops them, and the runs that were started from the browser.")


def show_text(report: Report) -> None:
    show_line(report["text"])


def show_export(report: Report) -> None:
    show_line(f"Wrote {report['model']} ({filesize.decimal(report['bytes'])})")
    if report["check"]:
        show_line(Figures(**report["check"]).said("the run"))
    else:
        show_line(f"It was not checked, since {report['not_checked']}.", "yellow")
    _show_link("Pushed to:", report["url"])


def _step_details(step: Report, report: Report) -> str:
    details = []
    if step["name"] == "prepare" and report["rows"]["read"]:
        details.append(count_rows(report))
    details += step_details(step, step.get("tasks", ()))
    if "error" in step and not any(task["state"] == "failed" for task in step.get("tasks", ())):
        details.append(step["error"])
    return "\n".join(details)


def _show_link(label: str, link: str | None) -> None:
    if link:
        show_line(f"{label:<12}{link}")


def _show_how_to_serve(*links: str | None) -> None:
    served = Served.read()
    is_embedded = any(
        link.startswith((served.mlflow_ui, served.prefect_ui)) for link in links if link
    )
    if is_embedded and not serving_lease().is_taken():
        show_line(f"{'':<12}Start `{_command('vlmflow', 'serve')}` first.")


def _command(program: str, *arguments: str) -> str:
    """A command that works as printed, even if the virtual environment is not active."""
    own = Path(sys.executable).with_name(program)
    if shutil.which(program) != str(own) and own.exists():
        program = f"./{own.relative_to(Path.cwd())}" if own.is_relative_to(Path.cwd()) else str(own)
    return shlex.join([program, *arguments])


def count_rows(report: Report) -> str:
    rows = report["rows"]
    counts = " + ".join(f"{rows[split]:,}" for split in ("train", "eval") if split in rows)
    counts += " held-out" * ("train" in rows and "eval" in rows)
    return (
        f"{counts} rows, {report['tokens']:,} tokens; "
        f"{rows['rejected']:,} rejected, {rows['cut']:,} cut"
    )


def show_left_out(report: Report) -> None:
    """The rows that were rejected, and what of the others the model does not see as it stands."""
    for other in report.get("other_rows", {}).values():
        show_left_out(other)
    for row in report["rejected"][:_ROWS_SHOWN]:
        show_line(f"Rejected {row['file']} row {row['row']}: {row['reason']}", "yellow")
    if report["rows"]["rejected"] > _ROWS_SHOWN:
        show_line(f"All rejected rows: {', '.join(report['rejected_files'])}", "yellow")
    if unread := list(report.get("unread_keys", {}).items()):
        keys = ", ".join(f"{key} ({_rows(rows)})" for key, rows in unread[:_KEYS_SHOWN])
        more = f", and {len(unread) - _KEYS_SHOWN} more in --json" * (len(unread) > _KEYS_SHOWN)
        show_line(f"Keys that were not read: {keys}{more}", "yellow")
    if parts := report.get("not_read"):
        more = ", and more in --json" * (len(parts) > _KEYS_SHOWN)
        show_line(f"Not read: {'; '.join(parts[:_KEYS_SHOWN])}{more}", "yellow")
    if warning := overlap_warning(report):
        show_line(warning, "yellow")
    for note in report.get("notes", ()):
        where = f"{_rows(note['rows'])}, first {note['file']} row {note['row']}"
        show_line(f"Note ({where}): {note['note']}", "yellow")


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
