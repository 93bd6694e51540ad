"""`vlmflow chair`: the hallucination scorer on its own."""

from pathlib import Path
from typing import Annotated

import typer

from vlmflow.cli import display
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report


def chair(
    captions: Annotated[Path, typer.Argument(help="Rows of `caption` and `objects`.")],
    vocabulary: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Classes and their synonyms: a path or an address."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score captions for objects that are not in their images."""
    from vlmcore.recipes.chair_dpo.captions import score_captions
    from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary

    with Output(as_json, _show) as output:
        output.report = score_captions(captions, Vocabulary.read(vocabulary))


def _show(report: Report) -> None:
    lines = [
        f"{report['captions']:,} captions, with the vocabulary {report['vocabulary']}",
        f"chair_s  {report['chair_s']:.4f}  of captions name an absent object",
        f"chair_i  {report['chair_i']:.4f}  of mentions are of an absent object",
        f"recall   {report['recall']:.4f}  of the images' classes are named",
    ]
    if unknown := report["unknown_objects"]:
        lines.append(f"Left out, as the vocabulary lacks them: {', '.join(unknown)[:500]}")
    display.show_text({"text": "\n".join(lines)})
