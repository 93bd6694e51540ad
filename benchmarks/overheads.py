"""What a whole run spends beside computing: start-up, Prefect and the store."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.runs import command, environment, step_named, text_settings, training_seconds
from benchmarks.timing import Stopwatch

TASKS = 5000
_PAGE_MILLISECONDS = 120_000


def waiting(folder: Path) -> dict[str, Any]:
    """A first `elbo_kto` run on an empty home, and the same command again."""
    settings = text_settings(folder, 48, words=20) | {"elbo_kto": {"draws": 4}}
    settings |= {"train": {"global_batch": 4, "lora": {"r": 16}}, "precompute": {"shard_rows": 16}}
    (config := folder / "run.yaml").write_text(json.dumps(settings))
    with Stopwatch() as first:
        report = command(folder, "run", config)
    with Stopwatch() as second:
        command(folder, "run", config)
    training = training_seconds(step_named(report, "train"))
    busy = training["busy"] + _computing_seconds(report)
    return {
        "first_run": first.seconds["wall"],
        "device_idle": first.seconds["wall"] - busy,
        "share_idle_between_steps": 1 - training["busy"] / training["all"],
        "stored_run": second.seconds["wall"],
    }


def tasks(folder: Path) -> dict[str, Any]:
    """A precompute of 5,000 one-row shards under `vlmflow serve`, and then its page in chromium."""
    settings = text_settings(folder, TASKS, words=2) | {"elbo_kto": {"draws": 1}}
    (config := folder / "run.yaml").write_text(
        json.dumps(settings | {"precompute": {"shard_rows": 1}})
    )
    ports = [f"--{name}={_free_port()}" for name in ("port", "mlflow-port")]
    line = [sys.executable, "-m", "vlmflow", "serve", "--json", *ports]
    with subprocess.Popen(line, env=environment(folder), stdout=subprocess.PIPE) as serve:
        try:
            assert serve.stdout and serve.stdout.readline(), "serve did not start"
            with Stopwatch() as run:
                report = command(folder, "run", config, "--until", "bref")
            page = _page_seconds(report["prefect_url"], folder / "home/sign-in.txt")
        finally:
            serve.terminate()
    assert len(step_named(report, "bref")["tasks"]) == TASKS
    idle = run.seconds["wall"] - _computing_seconds(report)
    return {"run": run.seconds["wall"], "idle_seconds_a_task": idle / TASKS, "page": page}


def _computing_seconds(report: dict[str, Any]) -> float:
    logs = (Path(report["store"]) / "runs" / report["run"] / "logs").glob("bref-*.log")
    text = "".join(log.read_text() for log in logs)
    return sum(map(float, re.findall(r"computed \d+ rows in ([\d.]+) s", text)))


def _page_seconds(address: str, links: Path) -> dict[str, float]:
    """Until its log shows, and until its list of tasks does."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.set_default_timeout(_PAGE_MILLISECONDS)
        page.route("**/v2/**", lambda route: route.fulfill(body=""))  # or the UI would be cached
        page.goto(links.read_text().split()[0], wait_until="commit")
        page.wait_for_url("**/v2/**")
        page.unroute("**/v2/**")
        started = time.perf_counter()
        page.goto(address)
        page.get_by_role("link", name="/artifacts/artifact/").wait_for()
        log = time.perf_counter() - started
        page.get_by_role("tab", name="Task Runs").click()
        page.get_by_role("link", name="bref/").first.wait_for()
        return {"log": log, "tasks": time.perf_counter() - started}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
