"""A few types of the survey. `python -m benchmarks.survey` has them all."""

import pytest

from benchmarks.survey.__main__ import survey
from benchmarks.survey.building import write_image_model
from benchmarks.survey.comparing import compare
from vlmcore.models.families import registry as families
from vlmcore.models.route import Route


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        *((kind, "fast") for kind in ("qwen2_vl", "qwen3_5", "gemma4", "internvl", "mistral3")),
        *(("llava_onevision", "fast"), ("lfm2_vl", "padded"), ("paligemma", "refused")),
    ],
)
def test_a_type_equals_its_stock_model_or_is_refused(tmp_path, kind, verdict):
    found = survey(kind, tmp_path)
    assert (found["verdict"], found.get("rows", 4)) == (verdict, 4), found


def test_the_survey_would_see_a_wrong_route(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "remembered", lambda *_: Route(general=True))
    gaps = compare(write_image_model(tmp_path / "model", "lfm2_vl"), tmp_path)
    assert not gaps.agree and gaps.gradient > 0.01
