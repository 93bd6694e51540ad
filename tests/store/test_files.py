import os
import subprocess
import sys

import pytest

from vlmcore.errors import redact
from vlmcore.store import root
from vlmcore.store.files import staged
from vlmcore.store.journal import Journal
from vlmcore.store.leases import Lease


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "out") as draft:
        draft.write_text(str(1 / len(draft.with_name("x").suffix)))
    assert not list(tmp_path.iterdir())


def test_a_journal_survives_a_torn_line_and_a_rewrite(tmp_path):
    writer, reader = Journal(tmp_path / "j"), Journal(tmp_path / "j")
    writer.append({"step": 1}, {"step": 2})
    with writer.path.open("a") as file:
        file.write('{"step": ')
    assert reader.read_new() == [{"step": 1}, {"step": 2}]
    writer.append({"step": 3})
    assert reader.read_new() == [{"step": 3}]
    writer.keep(lambda entry: entry["step"] < 2)
    assert reader.read_new() == [{"step": 1}]


def test_shared_leases_exclude_only_an_exclusive_one(tmp_path):
    with Lease(tmp_path / "l", shared=True).acquire(), Lease(tmp_path / "l", shared=True).acquire():
        assert not Lease(tmp_path / "l").try_acquire()
    assert Lease(tmp_path / "l").try_acquire()


def test_a_lease_ends_with_its_holder(tmp_path):
    hold = (
        "import sys, pathlib; from vlmcore.store.leases import Lease;"
        "Lease(pathlib.Path(sys.argv[1])).acquire(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / "l"], **pipes) as holder:
        holder.stdout.readline()
        assert Lease(tmp_path / "l").is_taken()
        holder.kill()
    assert not Lease(tmp_path / "l").is_taken()


def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    reads, digest_file = [], root.digest_file
    monkeypatch.setattr(root, "digest_file", lambda path: reads.append(path) or digest_file(path))
    weights, store = tmp_path / "weights", root.Store(tmp_path / "store")
    weights.write_bytes(b"a" * 2**20)
    first, times = store.file_digest(weights), weights.stat()
    assert store.file_digest(weights) == first and len(reads) == 1
    weights.write_bytes(b"b" * 2**20)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` does
    assert store.file_digest(weights) != first


def test_secrets_in_addresses_are_dropped():
    text = "postgresql://me:p@ss@db.example/x and https://files.example/a.png?signature=abc failed"
    assert redact(text) == "postgresql://db.example/x and https://files.example/a.png failed"
