"""The embedded Prefect server: a real one, on loopback, for as long as a command runs.

Prefect's own temporary server would outlive a killed run, and starts only once a flow needs it.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from tasks.processes import Child, begin_child
from vlmcore.config.store import home
from vlmcore.errors import RunError, describe, redact
from vlmcore.store.leases import Lease

_START_SECONDS = 300


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """Enter this before importing Prefect. It yields a function that waits for the server."""
    if os.environ.get("PREFECT_API_URL"):
        yield _require_own_server
        return
    # Two servers must not create or migrate the database at once.
    starting = Lease(home() / "prefect-start.lock").acquire()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
        log = home() / "prefect-server.log"
        environment = {"PREFECT_UI_ENABLED": "false"}
        server = Child(__name__, [descriptor], log, environment, pass_fds=[descriptor])

    def start() -> None:
        with starting:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    raise RunError(f"the embedded Prefect server did not start. See {log}")
                time.sleep(0.1)

    # In a thread, so that the lock is not held while this process downloads a model.
    with ThreadPoolExecutor(1) as thread, server:
        try:
            yield thread.submit(start).result
        finally:
            _flush_clients()
            del os.environ["PREFECT_API_URL"]
            server.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(10)


def _require_own_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            address = redact(os.environ["PREFECT_API_URL"])
            raise RunError(f"PREFECT_API_URL is {address}, which gave {describe(error)}")


def _flush_clients() -> None:
    """Left for the exit, each would spend over a minute calling a server that has stopped."""
    if logs := sys.modules.get("prefect.logging.handlers"):
        logs.APILogWorker.drain_all(timeout=10)
    if events := sys.modules.get("prefect.events.worker"):
        events.EventsWorker.drain_all(timeout=10)


def _answers(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _serve(descriptor: int) -> None:
    begin_child()
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
