"""What `run` and `plan` say about the rows."""

from vlmflow._reports import Report
from vlmflow._terminal import show_line
from vlmflow.tasks.reporting.data_summary import overlap_warning

_ROWS_SHOWN, _KEYS_SHOWN = 5, 40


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
