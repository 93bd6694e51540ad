from datetime import UTC, datetime, timedelta

import pytest

from tests.support.runs import carry_out, keeping_moments, kto_settings, prepared
from vlmcore.store import upkeep
from vlmcore.store.files import remove
from vlmcore.store.garbage import collect_garbage
from vlmcore.store.root import Store
from vlmcore.store.runs import KILLED, RunRecord, Runs


@pytest.fixture
def finished(tmp_path, llada):
    """A recipe that holds its entries, none of which any run refers to."""
    with keeping_moments():  # as a run does that is killed at its end
        outcome = carry_out(settings := kto_settings(tmp_path, llada))
    remove(Runs(outcome.recipe.store).folder(outcome.record.run))
    (recipe := prepared(settings)).step("train").job().is_finished()
    return recipe


def record(recipe, run, name=None, days_ago=0, state="completed"):
    found = RunRecord(
        run=run,
        identity="",
        config={"name": name, "recipe": "elbo_kto"},
        source={},
        steps=[],
        state=state,
        entries=recipe.store.in_use,
        model=str(recipe.step("train").job().model_folder),
        finished=(moment := datetime.now(UTC) - timedelta(days=days_ago)),
        made=moment,
    )
    Runs(recipe.store).save(found)


def kinds(store):
    return [entry["kind"] for entry in upkeep.list_entries(store)]


def test_gc_keeps_what_is_leased_and_removes_what_no_run_needs(finished):
    store = Store(finished.store.root)
    assert collect_garbage(store)["removed"] == []
    finished.store.close()
    assert len(collect_garbage(store, dry_run=True)["removed"]) == 3
    assert kinds(store) == ["data", "tables", "models"]
    collect_garbage(store)
    assert kinds(store) == [] and not list((store.root / "leases").iterdir())


def test_gc_prunes_leftovers_and_optimizer_state_from_what_a_run_needs(finished):
    record(finished, "a")
    job = finished.step("train").job()
    (job.entry.folder / ".tmp-killed").mkdir()
    finished.store.close()
    removed = collect_garbage(finished.store)["removed"]
    assert len(removed) == 3 and not list(job.entry.folder.rglob("exp_avg*"))
    assert job.is_finished() and upkeep.verify(finished.store)["damaged"] == []


def test_gc_of_old_runs_spares_the_latest_of_each_name(finished):
    for run, name, days_ago in (("a", "x", 9), ("b", "x", 8), ("c", None, 9), ("d", None, 1)):
        record(finished, run, name, days_ago)
    collect_garbage(finished.store, older_than_days=5)
    assert [found.run for found in Runs(finished.store).all()] == ["b", "d"]


def test_verify_names_damage_and_repair_removes_it(finished):
    [values] = finished.store.root.glob("tables/*/shards/*/values.arrow")
    values.write_bytes(values.read_bytes()[:-1] + b"?")
    [damage] = upkeep.verify(finished.store)["damaged"]
    assert str(values) in damage["problem"] and values.exists()
    upkeep.verify(finished.store, repair=True)
    assert upkeep.verify(finished.store)["damaged"] == [] and not values.exists()


def test_a_running_run_without_its_lease_was_killed(finished):
    record(finished, "a", state="running")
    runs = Runs(finished.store)
    with runs.lease("a").acquire():
        assert runs.load("a").state == "running"
    assert (runs.load("a").state, runs.load("a").error) == ("failed", KILLED)
