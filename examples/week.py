"""Plays a week of nights through `vlmflow serve`, and checks the champion after each.

    python examples/week.py FOLDER    # a new one, which also gets the store

Each night is the run that the config's schedule has planned next, brought forward to now.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from typing import Any

import httpx
import psutil
from bookings import booking, cancellation, write
from mlflow import MlflowClient, pyfunc, set_tracking_uri

import vlmflow

PORTS = ("--port=4290", "--mlflow-port=5090")
API, INBOX = "http://127.0.0.1:4290/api", Path("inbox")


def prefect(path: str, **body: Any) -> Any:
    login = "vlmflow", Path("home/password").read_text().strip()
    answer = httpx.post(API + path, json=body, auth=login, timeout=60, trust_env=False)
    return answer.raise_for_status().json()


def flow_runs(**wanted: Any) -> list[dict[str, Any]]:
    return prefect("/flow_runs/filter", flow_runs=wanted, sort="EXPECTED_START_TIME_ASC")


def wait_for(found: Callable[[], Any], seconds: float = 2) -> Any:
    while not (result := found()):
        time.sleep(seconds)
    return result


def night(is_killed: bool = False) -> str:
    """Returns the state in which Prefect shows it."""
    planned = wait_for(lambda: flow_runs(state={"type": {"any_": ["SCHEDULED"]}}))[0]["id"]
    now = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
    prefect(f"/flow_runs/{planned}/set_state", state=now, force=True)
    if is_killed:  # as the new champion's export is being written
        wait_for(lambda: [*Path(".served.versions").glob(".tmp-*")], 0.01)
        for process in psutil.Process().children(recursive=True):
            if "vlmflow.deployments.engine" in process.cmdline():
                process.send_signal(signal.SIGKILL)
    ended = {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}
    return wait_for(lambda: flow_runs(id={"any_": [planned]}, state=ended))[0]["state_name"]


def tell(what: str, state: str) -> None:
    """The store, the folder and MLflow must have one model."""
    champion, newest = vlmflow.status("nightly@champion"), vlmflow.status()["runs"][-1]
    entry = f"models/{Path(champion['model']).parent.name}"
    assert json.loads(Path("served/vlmflow_config.json").read_text())["trained_as"] == [entry]
    version = MlflowClient().get_model_version_by_alias("nightly", "champion")
    assert version.tags["vlmflow.run"] == champion["run"]
    line = {"night": what, "state": state, "run": newest["run"], "champion": champion["run"]}
    line |= {"version": version.version, "gate": vlmflow.status(newest["run"])["promotion"]}
    print(json.dumps(line), flush=True)


def play(random: Random) -> None:
    def drawn(count: int, kind: Callable[[Random], Any] = booking) -> list[dict[str, str]]:
        return [kind(random) for _ in range(count)]

    write(Path("test.jsonl"), drawn(200))
    write(Path("cancellations.jsonl"), drawn(100, cancellation))
    write(INBOX / "monday.jsonl", drawn(64) + drawn(16, cancellation))
    tell("the first rows", night())
    write(INBOX / "tuesday.jsonl", drawn(160))
    tell("more good rows", night())
    tell("nothing new", night())
    flipped = drawn(240)
    for row in flipped:
        row["answer"] = f"{row['answer'][3:5]}-{row['answer'][:2]}{row['answer'][5:]}"
    write(INBOX / "thursday.jsonl", flipped)
    tell("day and month flipped", night())
    (INBOX / "thursday.jsonl").unlink()
    good, wrong = drawn(240), drawn(60)
    for row in wrong:
        row["question"] = row["question"].replace("\n", "\nPlease cancel what I wrote yesterday: ")
    write(INBOX / "friday.jsonl", good + wrong)
    tell("good rows, and cancellations labelled as bookings", night())
    write(INBOX / "friday.jsonl", good)
    tell("the good rows alone, and a kill during promotion", night(is_killed=True))
    tell("nothing new", night())
    vlmflow.rollback("nightly")
    tell("a rollback, and nothing new", night())
    question = booking(random)["question"]
    print(question, pyfunc.load_model("models:/nightly@champion").predict([question]))


if __name__ == "__main__":
    config = Path(__file__).absolute().with_name("nightly-bookings-smollm2.yaml")
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    shutil.copyfile(config, "nightly.yaml")
    os.environ["VLMFLOW_HOME"] = str(home := Path("home").absolute())
    os.environ["PREFECT_SERVER_SERVICES_SCHEDULER_MIN_RUNS"] = "8"  # it plans three by itself
    command = [sys.executable, "-m", "vlmflow", "serve", "nightly.yaml", "--json", *PORTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serving:
        try:
            assert serving.stdout and "}\n" in serving.stdout  # its report, once it is up
            set_tracking_uri(f"sqlite:///{home}/mlflow.db")
            play(Random(0))
        finally:
            serving.terminate()
