"""The part of a run's summary that is about its rows, as Markdown."""

from typing import Any

from vlmflow.tasks.reporting.markdown import escape, table

_ROWS_SHOWN = 20


def overlap_warning(report: dict[str, Any]) -> str | None:
    if not (overlap := report.get("overlap")) or not overlap["first"]:
        return None
    counts = [
        f"{n:,} {kind}{'s' * (n != 1)}" for kind in ("row", "image") if (n := overlap[f"{kind}s"])
    ]
    return (
        f"In both train and eval: {' and '.join(counts)}, first {overlap['first']}. Such rows "
        "do not count, and a gain must hold without such images."
    )


def data_summary(report: dict[str, Any], title: str = "Data") -> list[str]:
    parts = [
        f"### {title}",
        "{read:,} rows read: {kept:,} kept, {rejected:,} rejected, and {cut:,} cut to "
        "length.".format(**report["rows"]),
    ]
    if lengths := report.get("lengths"):
        rows = [
            (split, *(f"{n:,}" for n in (report["rows"][split], *found.values())))
            for split, found in lengths.items()
        ]
        header = ("Split", "Rows", "Fewest tokens", "Median", "95th percentile", "Most")
        parts.append(table(header, rows))
    if files := report.get("files"):
        rows = [
            (x["file"], x["split"], f"{x['rows']:,}", x["changed"][:16].replace("T", " "))
            for x in files
        ]
        parts.append(table(("Newest files", "Split", "Rows kept", "Changed (UTC)"), rows))
    if rejected := report["rejected"][:_ROWS_SHOWN]:
        reasons = [(row["file"], row["row"], row["reason"]) for row in rejected]
        parts.append(table(("Rejected from", "Row", "Why"), reasons))
    if report["rows"]["rejected"] > len(rejected):
        parts.append(escape(f"All rejected rows are in {', '.join(report['rejected_files'])}"))
    if warning := overlap_warning(report):
        parts.append(f"**{escape(warning)}**")
    if unread := report.get("unread_keys"):
        parts.append(table(("Key that was not read", "Rows"), list(unread.items())))
    if not_read := report.get("not_read"):
        parts.append(table(("Not read",), [(part,) for part in not_read]))
    if notes := report.get("notes"):
        rows = [(n["note"], n["rows"], f"{n['file']} row {n['row']}") for n in notes]
        parts.append(table(("Note", "Rows", "First"), rows))
    return parts
