"""The embedded Prefect server: a real one, on loopback, for as long as a command runs.

Prefect's own temporary server would outlive a killed run, and starts only once a flow needs it.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from tasks.processes import Child, begin_child
from vlmcore.config.run import home
from vlmcore.errors import RunError
from vlmcore.store.leases import Lease

_START_SECONDS = 300


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """Enter this before importing Prefect. It yields a function that waits for the server."""
    if os.environ.get("PREFECT_API_URL"):
        yield lambda: None
        return
    # Two servers must not create or migrate the database at once.
    starting = Lease(home() / "prefect-start.lock").acquire()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
        log = home() / "prefect-server.log"
        environment = {"PREFECT_UI_ENABLED": "false"}
        server = Child(__name__, [descriptor], log, environment, pass_fds=[descriptor])

    def wait() -> None:
        with starting:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    raise RunError(f"the embedded Prefect server did not start. See {log}")
                time.sleep(0.1)

    with server, starting:
        try:
            yield wait
        finally:
            _flush_clients()
            del os.environ["PREFECT_API_URL"]
            server.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(10)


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
