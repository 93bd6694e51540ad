"""`answers.html`: each row's image, reference and answers, with those that changed first."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment

from vlmcore.data.examples import Example, origin
from vlmcore.data.images import StoredImage, load
from vlmcore.errors import RunError
from vlmcore.evaluation.scores import Marks, Scores, changes

Runs = Sequence[tuple[str, str]]
"""A text in runs, each with the tag that goes around it, or none."""

_ROWS_SHOWN = 240
_THUMBNAIL = (320, 320)
_PAGE = Environment(autoescape=True).from_string("""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Answers</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; margin: 1em; color: #111; background: #fff }
table { border-collapse: collapse; margin-bottom: 1.5em } .rows { width: 100%; table-layout: fixed }
td, th { border-bottom: 1px solid #ddd; padding: .5em; text-align: left; vertical-align: top }
.rows p { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 0 .5em } img { max-width: 100% }
mark { background: #fcc; font-weight: 600 } u { text-decoration-color: #080 } small { color: #555 }
</style>
<h1 style="font-size: 1.2em">{{ scores.verdict }}</h1>
{% for warning in scores.warnings %}<p><strong>{{ warning }}</strong></p>{% endfor %}
<table><tr><th>{% for name in names %}<th>{{ name }}{% endfor %}
{% for metric in scores.models[-1].metrics %}<tr><td>{{ metric }}{% for model in scores.models %}
<td>{{ model.metrics[metric] | round(4) if metric in model.metrics }}{% endfor %}
{% endfor %}
{% for part in scores.parts %}<tr><td>{{ scores.metric }}: {{ part.name }}
{% for model in part.models %}<td>{{ model.score | round(4) }}{% endfor %}
{% endfor %}
{% for part in scores.categories %}<tr><td>{{ scores.metric }} where {{ scores.by }} is
{{ part.value or "empty" }} ({{ part.rows }} rows)
{% for model in part.models %}<td>{{ model.score | round(4) }}{% endfor %}
{% endfor %}</table>
<p>{{ legend }}</p>
{% for section in sections %}
<h2>{{ section.title }}: {{ section.total }}
{%- if section.rows | length < section.total %}, the first {{ section.rows | length }}{% endif %}
</h2>
<table class="rows"><tr><th>Question<th>Reference{% for name in names %}<th>{{ name }}{% endfor %}
{% for row in section.rows %}
<tr><td>{% for image in row.images %}<img alt="" src="data:image/jpeg;base64,{{ image }}">
{% endfor %}<p>{{ row.question }}</p><small>{{ row.origin }}</small>
<td><p>{{ row.reference }}</p>
{% for answer, remark in row.answers %}<td><p>{% for text, tag in answer -%}
{% if tag %}<{{ tag }}>{{ text }}</{{ tag }}>{% else %}{{ text }}{% endif -%}
{% endfor %}</p><small>{{ remark }}</small>{% endfor %}
{% endfor %}</table>
{% endfor %}</html>
""")


@dataclass(frozen=True)
class Shown:
    """What the page says of one row."""

    origin: str
    images: list[str]
    question: str
    reference: str
    answers: list[tuple[Runs, str]]  # each model's, with its score

    @classmethod
    def of(
        cls, row: Example, index: int, reference: str, said: list[Runs], marks: Sequence[Marks]
    ) -> "Shown":
        images = [found for image in row.get("images", ()) if (found := _thumbnail(image))]
        answers = [(runs, _remark(own, index)) for runs, own in zip(said, marks, strict=True)]
        return cls(origin(row), images, row["question"], reference, answers)


@dataclass(frozen=True)
class PageSection:
    """Some rows under a title, out of `total`."""

    title: str
    total: int
    rows: list[Shown]


def rows_by_section(marks: Sequence[Marks], order: np.ndarray) -> dict[str, tuple[int, list[int]]]:
    """Each section's count of rows, and the indexes of those that there is room for."""
    last = marks[-1]
    assert last.measure
    if len(marks) > 1:
        change = changes(marks[0], last)[order]
        found = {"Better": change > 0, "Worse": change < 0, "The same": change == 0}
    else:
        is_right = last.measure.by_row[order] == 1
        found = {"Wrong, or partly right": ~is_right, "Right": is_right}
    found = {title: rows for title, rows in found.items() if rows.any()}
    room = _ROWS_SHOWN // len(found)
    return {title: (int(rows.sum()), order[rows][:room].tolist()) for title, rows in found.items()}


def render(scores: Scores, sections: Sequence[PageSection], legend: str) -> bytes:
    names = [model["model"] or "prediction" for model in scores["models"]]
    page = _PAGE.render(scores=scores, sections=sections, names=names, legend=legend)
    return page.encode(errors="replace")


def _remark(marks: Marks, index: int) -> str:
    assert marks.measure
    flaws = [
        flaw for flaw in ("cut", "unparsed") if flaw in marks.flaws and marks.flaws[flaw][index]
    ]
    return ", ".join([f"{marks.headline} {marks.measure.by_row[index]:.3g}", *flaws])


def _thumbnail(image: StoredImage) -> str | None:
    """None for an image that was never opened, or that has changed since it was answered."""
    with suppress(RunError):
        if image["width"]:
            picture, content = load(image), io.BytesIO()
            picture.thumbnail(_THUMBNAIL)
            picture.save(content, "JPEG", quality=80)
            return base64.b64encode(content.getvalue()).decode()
    return None
