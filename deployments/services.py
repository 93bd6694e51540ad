"""The processes of `vlmflow serve`: Prefect's server and worker, and MLflow's UI."""

import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from vlmcore.config.store import home
from vlmcore.errors import InputError
from vlmflow.deployments.definitions import POOL
from vlmflow.deployments.listen import Listen
from vlmflow.tasks.runs.notes import abandoned_notes
from vlmflow.tasks.services import access, addresses
from vlmflow.tasks.services.access import PASSWORD_VARIABLE, USER
from vlmflow.tasks.services.addresses import SIGN_IN, TOKEN_VARIABLE, Served
from vlmflow.tasks.services.deadline import Deadline
from vlmflow.tasks.services.mlflow_database import follow_moved_home
from vlmflow.tasks.services.prefect_server import starting_lease, use_server, wait_until_up
from vlmflow.tasks.services.processes import Child

_RUNS_AT_ONCE = 8  # each is a process of about 1 GB, even while it waits for a GPU
_SECONDS_TO_STOP = 20
_SHOW_WARNINGS = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING"}

log = logging.getLogger(__name__)


class Services:
    """A server that the environment names already is used, and not started.

    This process keeps the servers' sockets, so that nothing takes a port while one starts again.
    """

    def __init__(self, listen: Listen, is_open: bool) -> None:
        self._listen, self._is_open, self._held = listen, is_open, ExitStack()
        self._password, self._token = "", secrets.token_hex(24)
        self._prefect_sockets: list[int] = []  # which its clients keep too, to outlast a kill
        self._starts: dict[str, Callable[[], Child]] = {}
        self._children: dict[str, Child] = {}
        self._has_prefect = not os.environ.get("PREFECT_API_URL")
        self._has_mlflow = not addresses.tracking_uri().startswith(("http://", "https://"))

    def start_servers(self) -> None:
        if self._has_prefect or self._has_mlflow:
            access.make_home_private()
            if not self._is_open or os.environ.get(PASSWORD_VARIABLE):
                self._password = access.password()
        listen, lease = self._listen, self._held.enter_context(addresses.serving_lease())
        if not lease.try_acquire():
            raise InputError(
                f"`vlmflow serve` is running already, at {Served.read().prefect_ui}. "
                "`vlmflow deploy CONFIG` adds a config to it."
            )
        served = Served()
        served.write()  # no run may look for this server until it answers
        if self._has_prefect:
            prefect = self._held.enter_context(listen.listener(listen.prefect_port, "--port"))
            self._prefect_sockets.append(prefect.fileno())
            served.prefect_password = self._password
            served.prefect_api = f"{listen.own_url(listen.prefect_port)}/api"
            served.prefect_ui = f"{listen.public_url(listen.prefect_port)}/v2"
            use_server(served)
        if self._has_mlflow:
            mlflow = self._held.enter_context(listen.listener(listen.mlflow_port, "--mlflow-port"))
            served.mlflow_ui = listen.public_url(listen.mlflow_port)
        with starting_lease().acquire(), addresses.mlflow_starting_lease().acquire():
            checks = []
            if self._has_prefect:
                checks.append((self._start_prefect(), f"{served.prefect_api}/health"))
            if self._has_mlflow:
                checks.append(
                    (self._start_mlflow(mlflow), f"{listen.own_url(listen.mlflow_port)}/health")
                )
            for server, health_url in checks:
                wait_until_up(server, health_url)
            if addresses.tracking_uri() == addresses.embedded_tracking_uri():
                follow_moved_home()
        served.write()

    def write_sign_in_links(self) -> Path | None:
        """In a private file, since the output of `serve` may go to a log that others can read."""
        if not self._password:
            return None
        listen, path = self._listen, home() / "sign-in.txt"
        ports = [listen.prefect_port] * self._has_prefect + [listen.mlflow_port] * self._has_mlflow
        links = (f"{listen.public_url(port)}{SIGN_IN}#{self._token}\n" for port in ports)
        access.write_private(path, "".join(links))
        self._held.callback(path.unlink, missing_ok=True)
        return path

    def start_worker(self) -> None:
        # The pool's command is `python`, so that it also suits a worker on another machine.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        checked = ["--with-healthcheck"] if "PREFECT_WORKER_WEBSERVER_PORT" in os.environ else []
        self._keep_running(
            "worker",
            ["prefect", "worker", "start", "--pool", POOL, "--limit", _RUNS_AT_ONCE, *checked],
            {"PATH": path, "PREFECT_WORKER_QUERY_SECONDS": "3"} | _SHOW_WARNINGS,
            pass_fds=self._prefect_sockets,
        )

    def supervise(self) -> None:
        """Until interrupted: start again what has died, and reconcile runs that were killed."""
        while True:
            time.sleep(3)
            for name, start in self._starts.items():
                if (child := self._children[name]).process.poll() is not None:
                    log.warning("%s ended, and is started again. See %s", name, child.log)
                    self._children[name] = start()
            reconciler = self._children.get("reconcile")
            if (not reconciler or reconciler.process.poll() is not None) and any(abandoned_notes()):
                self._children["reconcile"] = Child(
                    "vlmflow.tasks.reporting.reconcile",
                    [],
                    _log_of("reconcile"),
                    pass_fds=self._prefect_sockets,
                )

    def __enter__(self) -> "Services":
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            for child in self._children.values():
                self._held.callback(child.kill)
            if worker := self._children.get("worker"):
                _interrupt_runs(worker)

    def _start_prefect(self) -> Child:
        listen = self._listen
        environment = (
            _SHOW_WARNINGS
            | self._secrets()
            | {
                "PREFECT_SERVER_UI_API_URL": "/api",  # so that it works through an SSH tunnel too
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home() / "prefect-ui"),
                # By default any web page that the user visits could call the API.
                "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": listen.public_url(listen.prefect_port),
                "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
            }
        )
        if self._password:
            environment["PREFECT_SERVER_API_AUTH_STRING"] = f"{USER}:{self._password}"
        command = ["vlmflow.deployments.prefect_app", *self._prefect_sockets]
        return self._keep_running("prefect", command, environment, pass_fds=self._prefect_sockets)

    def _start_mlflow(self, listener: socket.socket) -> Child:
        listen = self._listen
        command = [
            *("mlflow", "server", "--host", listen.host, "--port", listen.mlflow_port),
            *("--uvicorn-opts", "--fd 0"),  # MLflow hands uvicorn no other descriptor
            *("--app-name", "vlmflow", "--workers", 1, "--no-serve-artifacts"),
            *("--default-artifact-root", addresses.embedded_artifacts_uri()),
        ]
        environment = self._secrets() | {
            "MLFLOW_BACKEND_STORE_URI": addresses.tracking_uri(),  # no password in a command line
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # 14 processes and 2 GB
        }
        if not listen.is_loopback:
            environment["MLFLOW_SERVER_ALLOWED_HOSTS"] = "*"
        return self._keep_running("mlflow", command, environment, stdin=listener)

    def _secrets(self) -> dict[str, str]:
        return {PASSWORD_VARIABLE: self._password, TOKEN_VARIABLE: self._token}

    def _keep_running(
        self, name: str, command: Sequence[object], environment: dict[str, str], **options: Any
    ) -> Child:
        self._starts[name] = partial(
            Child, "vlmflow.deployments.owned", command, _log_of(name), environment, **options
        )
        self._children[name] = self._starts[name]()
        return self._children[name]


def _log_of(name: str) -> Path:
    return home() / "logs" / f"{name}.log"


def _interrupt_runs(worker: Child) -> None:
    """Give them time to record how they ended, while the servers still listen."""
    runs = []
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(worker.process.pid)
        process.suspend()  # or it would start the next run
        runs = process.children()
    for run in runs:
        with suppress(psutil.NoSuchProcess):
            run.terminate()
    deadline = Deadline(_SECONDS_TO_STOP)
    for run in runs:
        with suppress(psutil.NoSuchProcess):
            while run.status() != psutil.STATUS_ZOMBIE and not deadline.passed:
                time.sleep(0.1)
