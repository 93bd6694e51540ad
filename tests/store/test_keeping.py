"""No command loses a model that a name reaches, or takes one for another."""

import json
import os
import pty
import resource
import shutil
import subprocess
import threading
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

from tests.support.cli import invoke
from tests.support.monet import monet_settings
from tests.support.runs import carry_out, keeping_moments, kto_settings, retry
from tests.support.warm import COMMAND
from vlmcore.errors import RunError
from vlmcore.store import files
from vlmcore.store.garbage import collect_garbage
from vlmcore.store.journal import Journal
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmcore.store.tables import Table

LORA = "train.lora.r=2"


@pytest.fixture
def kto(tmp_path, llada):
    return kto_settings(tmp_path, llada) | {"store": {}}


def finish(settings, *overrides, until=None):
    return carry_out(settings, *overrides, until=until).record


def exported(name, *options):
    folder = Path(os.environ["VLMFLOW_HOME"]).parent / "exported"
    shutil.rmtree(folder, ignore_errors=True)
    invoke("export", name, folder, *options)
    return load_file(folder / "model.safetensors")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def problems(*options, status=1):
    return [d["problem"] for d in invoke("store", "verify", *options, status=status)["damaged"]]


def flip(path, place=-2):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_run_that_stops_at_an_early_stage_is_not_the_latest(tmp_path, vlm):
    settings = monet_settings(tmp_path, vlm("own:qwen3_vl")) | {"store": {}, "name": "m"}
    whole = finish(settings)
    early = finish(settings, "seed=1", until="stage1")
    assert invoke("status", "m@latest")["model"] == whole.model != early.model
    [removed] = invoke("store", "gc", "--older-than=0")["models"]
    assert removed["name"] == early.run and Path(whole.model).exists()


def test_a_failed_retry_of_a_finished_run_moves_no_name(kto, home):
    first, second = finish(kto), finish(kto, "seed=1")
    [rows] = home.glob("store/data/*/*/rows.arrow")
    flip(rows)
    with pytest.raises(ValueError, match="are damaged"):
        retry(home / "store", second.run)
    assert invoke("status", "elbo_kto@latest")["model"] == second.model != first.model


def test_a_damaged_record_does_not_hand_its_name_to_an_older_run(kto, home):
    finish(kto)
    flip(home / "store/runs" / finish(kto, "seed=1").run / "run.json", 40)
    assert "may be elbo_kto@latest" in invoke("status", "elbo_kto@latest", status=1)["error"]
    assert "run.json" in invoke("store", "gc", "--older-than=0", status=1)["error"]
    assert len(list(home.glob("store/models/*/model"))) == 2


def test_gc_keeps_an_unnamed_run_and_the_real_run_behind_a_trial(kto):
    older, real = finish(kto, "seed=1"), finish(kto)
    trial = finish(kto, "train.max_steps=1")
    done = invoke("store", "gc", "--older-than=0")
    assert done["kept"] == [
        {"run": real.run, "why": "it is the longest training of elbo_kto"},
        {"run": trial.run, "why": "it is elbo_kto@latest"},
    ]
    assert [Path(run.model).exists() for run in (older, real, trial)] == [False, True, True]
    [listed] = done["models"]
    assert listed["name"] == older.run and listed["bytes"] > 10_000


def test_a_pin_does_not_move_and_keeps_all_that_its_model_needs(kto):
    parent = finish(kto, LORA)
    child = finish(kto, LORA, "model.path=elbo_kto@latest")
    expected = exported(child.run)
    assert invoke("pin", child.run, "v1")["name"] == "elbo_kto@v1"
    later = finish(kto, "seed=1")
    assert "stays so" in invoke("pin", later.run, "v1", status=2)["error"]
    assert "cannot be a pin" in invoke("pin", later.run, "latest", status=2)["error"]
    assert "cannot be a pin" in invoke("pin", later.run, "../x", status=2)["error"]
    assert invoke("store", "gc", "--older-than=0")["models"] == []
    assert_equal(exported("elbo_kto@v1"), expected)
    assert finish(kto, "model.path=elbo_kto@v1", until="prepare").source["overlays"] == [
        parent.model,
        child.model,
    ]
    invoke("unpin", "elbo_kto@v1")
    assert len(invoke("store", "gc", "--older-than=0")["models"]) == 2


@pytest.mark.parametrize(("typed", "stays"), [("n", True), ("y", False)])
def test_gc_on_a_terminal_lists_finished_models_and_asks(kto, typed, stays):
    older, _ = finish(kto, "seed=1"), finish(kto)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{typed}\n".encode())
    line = [*COMMAND, "store", "gc", "--older-than=0"]
    said = subprocess.run(line, stdin=terminal, capture_output=True, text=True, check=True).stderr
    os.close(keyboard), os.close(terminal)
    assert said.index(older.run) < said.index(" kB") < said.index("Remove them?")
    assert Path(older.model).exists() == stays


def test_gc_removes_no_model_that_it_did_not_list(kto, home):
    finish(kto, "seed=1"), finish(kto, "seed=2")
    second = invoke("status", "elbo_kto@latest")["model"]
    done = collect_garbage(Store(home / "store"), 0, approve=lambda _: finish(kto, "seed=3"))
    assert len(done["models"]) == 1 and Path(second).exists()


def test_a_moved_home_keeps_its_names_and_its_chains_of_adapters(kto, home, monkeypatch):
    parent = finish(kto, LORA, "name=parent")
    child = finish(kto, LORA, "name=child", "model.path=parent@latest")
    expected = exported("child@latest")
    moved = home.rename(home.with_name("moved"))
    monkeypatch.setenv("VLMFLOW_HOME", str(moved))
    assert_equal(exported("child@latest"), expected)
    assert "text" in invoke("generate", "child@latest", "a cat", "--max-new-tokens=2")
    assert str(home) not in json.dumps(invoke("status", child.run)) and not problems(status=0)
    assert not retry(moved / "store", child.run).trained and not home.exists()

    shutil.rmtree(moved / Path(parent.model).relative_to(home))
    found = problems()
    assert any(problem.startswith(f"{parent.run} refers to") for problem in found)
    assert any(Path(child.model).parent.name in p and "is gone" in p for p in found)
    assert "vlmflow retry" in invoke("generate", "parent@latest", "a", status=2)["error"]
    retry(moved / "store", parent.run)
    assert_equal(exported("child@latest"), expected)


def test_a_copied_store_does_not_lean_on_the_original(kto, home, tmp_path):
    finish(kto, LORA)
    finish(kto, LORA, "model.path=elbo_kto@latest")
    copy = shutil.copytree(home / "store", tmp_path / "copy")
    again = retry(copy, invoke("status", "elbo_kto@latest")["run"]).record
    assert all(path.startswith(str(copy)) for path in (again.model, *again.source["overlays"]))


def test_a_base_that_has_moved_is_named_and_can_be_pointed_to(kto, llada, tmp_path):
    base = shutil.copytree(llada, tmp_path / "far/away/base")
    finish(kto, LORA, f"model.path={base}")
    expected = exported("elbo_kto@latest")
    moved = base.rename(tmp_path / "far/renamed")
    assert str(base) in problems()[0]
    assert "as model.path" in invoke("generate", "elbo_kto@latest", "a", status=2)["error"]
    assert_equal(exported("elbo_kto@latest", f"model.path={moved}"), expected)
    assert not carry_out(kto, LORA, f"model.path={moved}").trained
    assert_equal(exported("elbo_kto@latest"), expected)


def test_a_damaged_checkpoint_costs_the_steps_since_the_one_before(kto, home):
    changes = ("train.max_steps=6", "train.save_every=2")
    with keeping_moments():
        model = Path(finish(kto, *changes).model)
    expected, curve = exported("elbo_kto@latest"), (model.parent / "metrics.jsonl").read_text()
    shutil.rmtree(model)
    flip(model.parent / "checkpoints/step-00000006/weights-0000.safetensors")
    finish(kto, *changes)
    assert_equal(exported("elbo_kto@latest"), expected)
    again = (model.parent / "metrics.jsonl").read_text()
    same = [a == b for a, b in zip(curve.splitlines(), again.splitlines(), strict=True)]
    assert same == [True] * 4 + [False] * 2  # each line has the time at which it was taken


def test_a_damaged_journal_line_is_named_and_never_read(kto, home):
    run = finish(kto).run
    path = home / "store/runs" / run / "tasks.jsonl"
    path.write_text(path.read_text().replace('"completed", "rows": 12', '"completed", "rows": 13'))
    assert [task["rows"] for task in invoke("status", run)["steps"][1]["tasks"]] == [12]
    assert problems() == [f"{path} line 3 does not match its checksum"]
    assert problems("--repair", status=0) and not problems(status=0)


def test_no_flipped_bit_in_a_journal_gives_another_entry(tmp_path):
    journal, entry = Journal(tmp_path / "journal"), {"step": 12, "train": {"loss": 0.5}}
    journal.append(entry)
    whole = journal.path.read_bytes()
    for place in range(len(whole)):
        for bit in range(8):
            journal.path.write_bytes(
                whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :]
            )
            assert journal.read() in ([], [entry])


def test_a_shard_that_cannot_be_opened_is_kept(tmp_path):
    table = Table(Store(tmp_path).entry("tables", {"name": "states"}))
    table.write({"a": {"states": torch.ones(2)}}, pa.schema([]))
    assert table["a"]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises((OSError, RunError)) as raised:
            table["a"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.match("Too many open files") and table["a"]["states"].tolist() == [1, 1]


def test_gc_does_not_take_runs_that_it_cannot_list_for_none(kto, home, monkeypatch):
    model, listdir = finish(kto).model, os.listdir

    def refusing(folder):  # root may read any folder, so its mode would not do
        if Path(folder).name == "runs":
            raise PermissionError(13, "Permission denied", str(folder))
        return listdir(folder)

    monkeypatch.setattr(files.os, "listdir", refusing)
    assert "Permission denied" in invoke("store", "gc", status=1)["error"]
    assert Path(model).exists()


def test_looking_at_a_lease_never_keeps_it_from_a_taker(tmp_path):
    path, stop = tmp_path / "lease", threading.Event()

    def look():
        while not stop.is_set():
            Lease(path).is_taken()

    (looker := threading.Thread(target=look)).start()
    try:
        for _ in range(2000):
            with Lease(path) as lease:
                assert lease.try_acquire()
    finally:
        stop.set()
        looker.join()
