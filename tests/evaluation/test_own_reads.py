"""A function's key follows all that it imports and reads, and nothing that it writes."""

import os
import py_compile
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.recipes.test_dpo import with_reward
from tests.recipes.test_grpo import grpo_settings
from tests.support.runs import carry_out, prepared, retry, write_rows
from vlmcore.config.loading import build_config
from vlmcore.errors import ChangedError
from vlmcore.evaluation.own_metric import OwnMetric
from vlmcore.evaluation.own_reads import Reads
from vlmcore.hashing import digest_bytes
from vlmcore.store.root import Store
from vlmflow.tasks.runs.inputs import RunInputs

HEAD = "import os, sys\nfrom pathlib import Path\nHERE = Path(__file__).resolve().parent\n"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def function(folder, top, body, project="project", cwd="cwd"):
    code = f"{HEAD}{top}\ndef f(answer, row):\n    {body}\n"
    put(folder, {f"{project}/own.py": code, f"{cwd}/empty": ""})
    own = str(folder / project / "own.py"), "f", code.encode()
    reads = Reads(Store(folder / "store"), *own, str(folder / cwd), None)
    return OwnMetric("reward", *own, 60, False, reads, lambda: {"n": 0})


def night(*arguments, **places):
    """A run's key and version, and what it gives the last of two rows."""
    own = function(*arguments, **places)
    return own.key, own.reads.version, [own("", {"n": n})[0] for n in (0, 1)][-1]


@pytest.mark.parametrize(
    ("top", "body", "name", "text"),
    [
        ("from helper import X", "return X", "project/helper.py", "X = {}"),
        ("", "import helper; return helper.X", "project/helper.py", "X = {}"),
        ("from .helper import X", "return X", "project/helper.py", "X = {}"),
        ("from package import X", "return X", "project/package/inner.py", "X = {}"),
        ("from plain.inner import X", "return X", "project/plain/inner.py", "X = {}"),
        ("sys.path.append(f'{HERE}/../lib')\nimport far", "return far.X", "lib/far.py", "X = {}"),
        ("X = int((HERE / 'x').read_text())", "return X", "project/x", "{}"),
        ("", "return int(open('x').read())", "cwd/x", "{}"),
        ("os.chdir(HERE)", "return int(open('x').read())", "project/x", "{}"),
        ("", "return row['n'] and int(open(HERE / str(row['n'])).read())", "project/1", "{}"),
        ("", "return row['n'] and __import__('helper').X", "project/helper.py", "X = {}"),
        ("", "return int(open('x', 'r+').read())", "cwd/x", "{}"),
        ("import subprocess", "return int(subprocess.check_output(['cat', 'x']))", "cwd/x", "{}"),
    ],
)
def test_an_edit_gives_another_key_and_undoing_it_the_first(tmp_path, top, body, name, text):
    put(tmp_path, {"project/package/__init__.py": "from .inner import X"})
    nights = []
    for value in (1, 1, 2, 2, 1):
        put(tmp_path, {name: text.format(value), "project/other.txt": str(len(nights))})
        os.utime(tmp_path / name, (10**9, 10**9))
        if name.endswith(".py") and not nights:
            py_compile.compile(tmp_path / name)
        nights.append(night(tmp_path, top, body))
    first, second = nights[0], nights[2]
    assert nights == [first, first, second, second, first]
    assert first[0] != second[0] and first[1] != second[1] and (first[2], second[2]) == (1, 2)


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("", "return (HERE / 'new.py').exists()"),
        ("", "return len([*HERE.glob('n*.py')])"),
        ("try:\n    from new import X\nexcept ImportError:\n    X = 0", "return X"),
    ],
)
def test_a_file_that_appears_is_a_change(tmp_path, top, body):
    before = night(tmp_path, top, body)
    put(tmp_path, {"project/new.py": "X = 1"})
    after = night(tmp_path, top, body)
    assert before[0] != after[0] and (before[2], after[2]) == (0, 1)


def test_a_database_that_is_only_read_counts(tmp_path):
    body = "return sqlite3.connect(HERE / '../x.db').execute('pragma user_version').fetchone()[0]"
    nights = []
    for value in (1, 2):
        with closing(sqlite3.connect(tmp_path / "x.db")) as database:
            database.execute(f"pragma user_version = {value}")
        nights.append(night(tmp_path, "import sqlite3", body))
    assert nights[0][0] != nights[1][0] and nights[1][2] == 2


def test_a_file_that_pyarrow_opens_counts(tmp_path):
    body, nights = "return pq.read_table(HERE / '../x.parquet')['x'][0].as_py()", []
    for value in (1, 1, 2):
        pq.write_table(pa.table({"x": [value]}), tmp_path / "x.parquet")
        nights.append(night(tmp_path, "import pyarrow.parquet as pq", body))
    assert nights[0] == nights[1] and nights[1][0] != nights[2][0]


def test_a_librarys_version_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    put(tmp_path / "site", {"lib.py": "", "a_lib.dist-info/top_level.txt": "lib"})
    keys = []
    for version in (1, 1, 2):
        put(tmp_path, {"site/a_lib.dist-info/METADATA": f"Name: a-lib\nVersion: {version}\n"})
        keys.append(night(tmp_path, "import lib, yaml", "return 1")[0])
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import logging\nlogging.basicConfig(filename='log')", "logging.warning(answer)"),
        ("log = HERE / 'log'", "log.write_text((log.read_text() if log.exists() else '') + 'x')"),
        ("Path('n').exists() and open('n').read()", "row['n'] and open('n', 'a').write('x')"),
        ("", "open(os.urandom(4).hex(), 'w'), os.listdir()"),
        ("", "os.system('date +%N > out'), open('out').read()"),
        (
            "import sqlite3",
            "sqlite3.connect('db').execute(f'create table t{os.urandom(4).hex()}(a)')",
        ),
        (
            "from tempfile import TemporaryDirectory as T",
            "t = T(); os.system(f'date > {t.name}/x'); open(f'{t.name}/x').read(); t.cleanup()",
        ),
    ],
)
def test_what_it_writes_is_no_change(tmp_path, top, body):
    assert len({night(tmp_path, top, f"{body}; return 1") for _ in range(3)}) == 1


def test_a_function_that_reads_nothing_has_the_key_of_its_file(tmp_path):
    own = function(tmp_path, "import json, decimal", "import statistics; return 1")
    assert own.key == digest_bytes(own.code)
    reading = function(tmp_path, "", "return len(open('empty').read())")
    assert reading.key != digest_bytes(reading.code)  # which earlier releases stored it under


def test_a_copy_elsewhere_shares_the_key_only_with_the_same_files(tmp_path):
    own = tmp_path, "", "return row['n'] and int((HERE.parent / 'x').read_text())"
    put(tmp_path, {"a/x": "1", "b/x": "1", "c/x": "2"})
    a, b, c = (night(*own, project=f"{x}/project", cwd=x) for x in "abc")
    assert a == b and c[0] != a[0] and c[2] == 2


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_edit_in_the_middle_of_a_run_stops_it(tmp_path, mode):
    put(tmp_path, {"cwd/x": "1"})
    own = function(tmp_path, "", f"return int(open('x', {mode!r}).read())")
    assert own("", {}) == (1, {})
    put(tmp_path, {"cwd/x": "22"})
    for _ in range(2):
        with pytest.raises(ChangedError, match="reads the file x, which has changed"):
            own("", {})
    put(tmp_path, {"cwd/x": "1"})
    assert own("", {}) == (1, {})


HELPED = "import helper\ndef reward(answer, row):\n    return helper.X * sum(answer.encode())\n"


def test_dpo_scores_again_and_a_retry_takes_a_fix_to_what_it_imports(tmp_path, tiny):
    put(tmp_path, {"helper.py": "X = 1"})
    settings = with_reward(tmp_path, tiny("llama"), HELPED)
    first = carry_out(settings, until="score")
    assert carry_out(settings, until="score").computed == {"sample": 0, "score": 0}
    put(tmp_path, {"helper.py": "X = 2"})
    assert retry(tmp_path / "store", first.record.run).computed["score"] == 6
    assert carry_out(settings, until="score").computed == {"sample": 0, "score": 0}


def test_grpo_trains_another_model(tmp_path, tiny):
    settings = grpo_settings(tmp_path, tiny("llama"), HELPED, reward=f"{tmp_path}/own.py:reward")
    keys = []
    for value in (1, 1, 2):
        put(tmp_path, {"helper.py": f"X = {value}"})
        keys.append(prepared(settings).step("train").job().entry.key)
    assert keys[0] == keys[1] != keys[2]


def test_a_run_is_another_once_a_file_that_its_metric_read_is_edited(tmp_path):
    body = "return row['n'] and float((HERE / 'x').read_text())"
    put(tmp_path, {"project/x": "1"})
    rows = write_rows(tmp_path / "rows.jsonl", [{"prediction": "a", "n": n} for n in (0, 1)])
    settings = {"recipe": "evaluate", "data": {"eval": str(rows)}}
    settings["evaluate"] = {"metric": f"{function(tmp_path, '', body).path}:f"}
    settings["store"] = {"path": str(tmp_path / "store")}
    identity = carry_out(settings).record.identity
    assert RunInputs.of(build_config(settings)).identity == identity
    put(tmp_path, {"project/x": "0"})
    assert RunInputs.of(build_config(settings)).identity != identity
