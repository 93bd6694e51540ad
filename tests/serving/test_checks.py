"""An export answers its run's held-out rows in stock libraries."""

import json

import pytest

from tests.support.cli import invoke
from tests.support.nights import Nights
from vlmcore.errors import RunError
from vlmcore.models.causal import CausalModel


@pytest.mark.parametrize("flag", ["--dtype=auto", "--dtype=bfloat16", "--adapter"])
def test_the_card_has_the_score_of_the_exported_files(tmp_path, terse, flag):
    nights = Nights(tmp_path, terse, "ABC", when="never")
    run = nights.night("AB", "train.lora.r=16", "train.learning_rate=5e-3")
    found = invoke("export", run.run, tmp_path / "out", flag, f"--store={nights.store.root}")[
        "check"
    ]
    assert found["before"] == found["after"] == pytest.approx(2 / 3) and found["rows"] == 24
    card = (tmp_path / "out/README.md").read_text()
    assert "correct is 0.667 against 0.667 for the run" in card
    assert ("vllm serve out" in card) == (flag != "--adapter")


def test_an_export_that_lost_its_template_is_neither_written_nor_promoted(
    tmp_path, terse, monkeypatch
):
    nights, write = Nights(tmp_path, terse, "ABCD", when="never"), CausalModel.write_processor
    run, store = nights.night("ABCD").run, f"--store={nights.store.root}"

    def with_another_template(family, source, folder):
        write.__func__(family, source, folder)
        (folder / "chat_template.jinja").write_text("{{ messages[-1].content[:1] }}")

    monkeypatch.setattr(CausalModel, "write_processor", classmethod(with_another_template))
    error = invoke("export", run, tmp_path / "out", store, status=1)["error"]
    assert "worse than its run" in error and "against 1.000" in error
    assert not [*tmp_path.glob("out"), *tmp_path.glob(".tmp*")]
    with pytest.raises(RunError, match="worse than its run"):
        nights.run("promote.when=better", f"promote.export={tmp_path}/served")
    assert not nights.champion
    unchecked = invoke("export", run, tmp_path / "out", store, "--check-rows=0")
    assert "have not been scored" in (tmp_path / "out/README.md").read_text()
    assert json.dumps(unchecked["check"]) == "null"


def test_the_check_keeps_to_its_rows_and_says_why_it_could_not_be_made(tmp_path, terse):
    nights = Nights(tmp_path, terse, when="never")
    run, store = nights.night("A", "train.max_steps=1").run, f"--store={nights.store.root}"
    assert invoke("export", run, tmp_path / "a", store, "--check-rows=10")["check"]["rows"] == 10
    (tmp_path / "test.jsonl").unlink()
    assert (
        "test.jsonl does not exist" in invoke("export", run, tmp_path / "b", store)["not_checked"]
    )
