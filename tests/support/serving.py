"""A real `vlmflow serve`, and its two servers as a client sees them."""

import json
import os
import subprocess

import httpx
import psutil
from mlflow import MlflowClient

from tests.support.cli import descendants, is_gone, wait_for
from tests.support.servers import free_ports
from tests.support.warm import COMMAND
from vlmcore.store.journal import Journal
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs

ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def stop(process):
    """Asks it to end, and returns the processes that it leaves behind."""
    tree = descendants(process) if process.poll() is None else []
    process.terminate()
    process.wait(90)
    return [child for child in psutil.wait_procs(tree, timeout=5)[1] if not is_gone(child)]


class Prefect:
    def __init__(self, api, password):
        self.api, self.password, auth = api, password, ("vlmflow", password)
        # Both ends drop an idle connection after 5 seconds, so reusing one would be a race.
        once = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=api, auth=auth, timeout=60, limits=once, trust_env=False)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def start(self, name, run_name=None, environment=None, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        named = {"name": run_name} if run_name else {}
        named |= {"job_variables": {"env": environment}} if environment else {}
        return self.post(path, parameters=parameters, **named)["id"]

    def state(self, flow_run):
        return self.get(f"/flow_runs/{flow_run}")["state"]

    def wait(self, flow_run, *wanted):
        def reached():
            state = self.state(flow_run)
            return state["type"] in (wanted or ENDED) and state

        return wait_for(reached, every=1)

    def ended_runs(self, name):
        return self.post(
            "/flow_runs/filter",
            deployments={"id": {"any_": [self.deployment(name)["id"]]}},
            flow_runs={"state": {"type": {"any_": ENDED}}},
            sort="EXPECTED_START_TIME_ASC",
        )

    def tasks(self, flow_run):
        found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [flow_run]}})
        return sorted((task["name"], task["state_type"]) for task in found)

    def log(self, flow_run):
        found = self.post("/logs/filter", logs={"flow_run_id": {"any_": [flow_run]}})
        return "\n".join(line["message"] for line in found)

    def summary(self, flow_run):
        own = {"flow_run_id": {"any_": [flow_run]}, "key": {"any_": ["summary"]}}
        return "".join(found["data"] for found in self.post("/artifacts/filter", artifacts=own))


class Serving:
    def __init__(self, folder, *arguments, **environment):
        self.folder, self.home = folder, folder / "home"
        self.runs = Runs(Store(self.home / "store"))
        port, mlflow_port = free_ports(2)
        ports = ["--port", port, "--mlflow-port", mlflow_port]
        foreign = ("PREFECT_API_URL", "PREFECT_HOME", "MLFLOW_TRACKING_URI", "VLMFLOW_PASSWORD")
        own = {name: value for name, value in os.environ.items() if name not in foreign}
        self.process = subprocess.Popen(
            [*COMMAND, "serve", "--json", *map(str, (*ports, *arguments))],
            cwd=folder,
            env=own | {"VLMFLOW_HOME": str(self.home)} | environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.report = json.loads("".join(iter(self._line, "}\n")) + "}")
        password = environment.get("VLMFLOW_PASSWORD") or (self.home / "password").read_text()
        self.prefect = Prefect(f"http://127.0.0.1:{port}/api", password.strip())

    @property
    def mlflow(self):
        return MlflowClient(f"sqlite:///{self.home}/mlflow.db")

    def link(self, deployment):
        return next(d["url"] for d in self.report["deployments"] if d["name"] == deployment)

    def record(self, flow_run):
        return next((run for run in self.runs.all() if run.flow_run == flow_run), None)

    def steps_taken(self, flow_run):
        record = self.record(flow_run)
        curves = record and record.step("train").curves
        return len(Journal(self.folder / curves).read()) if curves else 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            assert stop(self.process) == []

    def _line(self):
        line = self.process.stdout.readline()
        assert line, "serve ended"
        return line
