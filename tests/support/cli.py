"""The real command, in a process of its own."""

import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from typer.testing import CliRunner

from tests.support import warm
from vlmflow.cli.main import app


def vlmflow(*arguments, status=0, cwd=None):
    with TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = warm.start(arguments, out, err, cwd)
        try:
            done = subprocess.CompletedProcess((), process.wait(), out.read_text(), err.read_text())
        finally:
            process.kill()
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def report(*arguments, **options):
    return json.loads(vlmflow(*arguments, "--json", **options).stdout)


def invoke(*arguments, status=0):
    """The `--json` report of a command that needs no server, from this process."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def write_config(folder, settings):
    (folder / "config.yaml").write_text(json.dumps(settings))
    return folder / "config.yaml"


def steps(found):
    return {step["name"]: step for step in found["steps"]}


def wait_for(condition, seconds=300, every=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(every)
    return found


def descendants(process, module=""):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            if module in " ".join([child.name(), *child.cmdline()]):
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
