"""`store.mirror`, on a real S3 server."""

import shutil

import httpx
import pytest
import torch
from safetensors.torch import load_file

from tests.support.cli import descendants, is_gone, steps, wait_for, write_config
from tests.support.watching import started, steps_taken
from vlmcore.errors import InputError
from vlmcore.store.checkpoints import MOMENTS, WEIGHTS, Checkpoints
from vlmcore.store.garbage import collect_garbage
from vlmcore.store.mirror import Mirror, MirroredEntry
from vlmcore.store.root import Store
from vlmcore.store.rungs import Rung
from vlmcore.store.tensor_files import TensorPiece

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1500)]


def step_number(path):
    return int(str(path).rpartition("step-")[2].partition("/")[0])


def assert_no_credential(s3, *texts, folders):
    files = [path.read_bytes() for f in folders for path in f.rglob("*") if path.is_file()]
    for content in (*files, *map(str.encode, texts)):
        assert s3.key.encode() not in content and s3.secret.encode() not in content


def test_a_run_outlives_an_outage_and_the_loss_of_its_disk(
    tmp_path, home, kto, s3, bucket, prefect_api
):
    (settings, expected), store = kto, home / "store"
    s3.files.put(f"{settings['model']['path']}/", f"{bucket}/model", recursive=True)
    s3.files.put_file(settings["data"]["train"], f"{bucket}/train.jsonl")
    settings = settings | {
        "model": settings["model"] | {"path": f"{bucket}/model"},
        "data": {"train": f"{bucket}/train.jsonl"},
        "store": {"mirror": f"{bucket}/mirror"},
        "train": settings["train"] | {"save_every": 10},
    }
    config = write_config(tmp_path, settings)

    def here():
        return sorted(map(step_number, store.glob("models/*/checkpoints/step-*")))

    def there():
        manifests = s3.files.glob(f"{bucket}/mirror/models/*/checkpoints/*/manifest.json")
        return sorted(map(step_number, manifests))

    trained = expected.recipe.step("train").job().entry.folder.name
    with started(config) as first:
        with Store(store).lease(f"ranks/{trained}").acquire():  # which training waits for
            tables = f"{bucket}/mirror/tables/*/shards/*/manif*"
            first.until(lambda: len(s3.files.glob(tables)) == 12)
            s3.stop()
        rank = wait_for(lambda: descendants(first.process, "vlmflow-rank"), seconds=60)[0]
        wait_for(lambda: 40 in here())
        rank.suspend()
        first.until(lambda: "an upload failed, and will be tried again" in first.stderr)
        # Without a mirror, two would be kept.
        [entry] = store.glob("models/*")
        assert here()[:4] == [10, 20, 30, 40]
        assert all(found.has_optimizer_state for found in Checkpoints(entry).all())

        s3.start()
        kept = here()[-2:]
        first.until(lambda: here() == there() == kept)
        tree = descendants(first.process)
        first.process.kill()
        rank.kill()
    wait_for(lambda: all(map(is_gone, tree)))
    [run] = store.glob("runs/*")
    assert_no_credential(s3, folders=[tmp_path])
    shutil.rmtree(home)

    with started(config) as second:
        done = second.report()
    bref = steps(done)["bref"]
    assert (done["run"], bref["rows_computed"], bref["rows_reused"]) == (run.name, 0, 12)
    assert f"resuming after step {kept[-1]}" in (run / "logs/train.log").read_text()
    assert steps_taken(store) == list(range(1, 101)) and here() == there() == [90, 100]
    weights = load_file(f"{done['model']}/model.safetensors")
    reference = expected.recipe.step("train").job().model_folder / "model.safetensors"
    torch.testing.assert_close(weights, load_file(reference), atol=0, rtol=0)

    s3.files.get(f"{bucket}/mirror/", f"{tmp_path}/copy", recursive=True)
    mirrored = tmp_path / "copy" / entry.relative_to(store) / "model/model.safetensors"
    torch.testing.assert_close(load_file(mirrored), weights, atol=0, rtol=0)
    assert not list(store.glob("*/*/awaiting-upload"))
    shown = [
        httpx.post(f"{prefect_api}/{kind}/filter", trust_env=False).raise_for_status().text
        for kind in ("flow_runs", "logs", "artifacts")
    ]
    assert all(run.name.removeprefix("elbo_") in text for text in shown)  # Markdown escapes `_`
    assert_no_credential(s3, *shown, folders=[tmp_path])


def model_entry(folder, bucket, steps=()):
    store = Store(folder)
    entry = store.entry("models", {"name": "train"})
    entry.create()
    for step in steps:
        pieces = {"w": TensorPiece.whole(torch.full([4], float(step)))}
        Checkpoints(entry.folder).write(step, dict.fromkeys((WEIGHTS, *MOMENTS), pieces), {})
    store.close()
    return MirroredEntry(Mirror(store, bucket), entry, keep_checkpoints=3)


@pytest.mark.parametrize("fault", ["cut short", "damaged"])
def test_a_checkpoint_that_is_not_whole_in_the_bucket_is_passed_over(tmp_path, s3, bucket, fault):
    first = model_entry(tmp_path / "a", bucket, [1])
    Rung(first.entry.folder, 1, "rows").note({"loss": 0.5})
    assert list(first.send()) == ["checkpoints/step-00000001"]
    second = model_entry(tmp_path / "b", bucket, [2])
    assert next(second.send()) == "checkpoints/step-00000002"  # and it is killed before it prunes
    newest = f"{bucket}/models/{first.entry.key}/checkpoints/step-00000002"
    if fault == "cut short":
        s3.files.rm_file(f"{newest}/manifest.json")
    else:
        weights = f"{newest}/weights-0000.safetensors"
        s3.files.pipe_file(weights, s3.files.cat_file(weights)[:-1] + b"\x01")

    empty = model_entry(tmp_path / "c", bucket)
    assert empty.restore() == 1
    [restored] = Checkpoints(empty.entry.folder).all()
    assert restored.has_optimizer_state and dict(restored.tensors())["w"].tolist() == [1] * 4
    assert Rung(empty.entry.folder, 1, "rows").figures() == {"loss": 0.5}


def test_nothing_is_pruned_or_collected_before_its_upload(tmp_path, s3, bucket):
    mirrored = model_entry(tmp_path, bucket, [1, 2, 3, 4])
    checkpoints = Checkpoints(mirrored.entry.folder)

    def with_moments():
        return {step_number(c.folder): c.has_optimizer_state for c in checkpoints.all()}

    list(mirrored.send())
    assert with_moments() == {1: True, 2: True, 3: True, 4: True}
    list(mirrored.send())
    assert with_moments() == {1: True, 2: True, 3: True, 4: True}
    assert collect_garbage(Store(tmp_path))["removed"] == []  # though no run refers to it
    while mirrored.pending():
        list(mirrored.send())
    assert with_moments() == {2: False, 3: True, 4: True}
    mirrored.unmark()
    assert len(collect_garbage(Store(tmp_path))["removed"]) == 1


def test_a_mirror_that_refuses_the_key_is_bad_input(tmp_path, s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a-key-that-is-unknown")
    with pytest.raises(InputError, match="was refused") as raised:
        Mirror(Store(tmp_path), "s3://tests/mirror").require_writable()
    assert "a-key-that-is-unknown" not in str(raised.value)
