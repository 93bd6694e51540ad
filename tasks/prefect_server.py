"""The embedded Prefect server: a real one, on loopback, for as long as a command runs.

While `vlmflow serve` runs, its server is used instead, which keeps the same database. Prefect's
own temporary server would outlive a killed run, and starts only once a flow needs it.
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
from urllib.parse import urlsplit

from tasks.addresses import PASSWORD_VARIABLE, USER, Served, serving_lease
from tasks.environment import bypass_proxy
from tasks.processes import Child, begin_child
from vlmcore.config.store import home
from vlmcore.errors import RunError, describe, redact
from vlmcore.store.leases import Lease

_START_SECONDS = 300


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """Enter this before importing Prefect. It yields a function that waits for the server."""
    if find_server():
        yield require_server
        return
    os.environ["PREFECT_UI_URL"] = Served.read().prefect_ui  # where this run will show later
    starting = starting_lease().acquire()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
        log = home() / "prefect-server.log"
        environment = {"PREFECT_UI_ENABLED": "false"}
        server = Child(__name__, [descriptor], log, environment, pass_fds=[descriptor])

    def start() -> None:
        with starting:
            wait_until_up(server, f"http://127.0.0.1:{port}/api/health")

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


def find_server() -> bool:
    """Whether a server is running that this process now points at."""
    if not os.environ.get("PREFECT_API_URL"):
        served = Served.read()
        may_enter = not served.has_password or os.environ.get(PASSWORD_VARIABLE)
        if served.prefect_api and may_enter and serving_lease().is_taken():
            use_server(served)
    return bool(os.environ.get("PREFECT_API_URL"))


def starting_lease() -> Lease:
    """Two servers must not create or migrate the database at once."""
    return Lease(home() / "prefect-start.lock")


def use_server(served: Served) -> None:
    """Point this process, and those that it starts, at the server of `vlmflow serve`."""
    assert served.prefect_api
    os.environ.update(PREFECT_API_URL=served.prefect_api, PREFECT_UI_URL=served.prefect_ui)
    bypass_proxy(urlsplit(served.prefect_api).hostname or "")
    if served.has_password:
        os.environ["PREFECT_API_AUTH_STRING"] = f"{USER}:{os.environ[PASSWORD_VARIABLE]}"


def require_server() -> None:
    from httpx import HTTPError
    from prefect import get_client

    with get_client(sync_client=True) as client:
        try:
            client.hello()  # unlike the health check, it needs the password
        except HTTPError as error:
            address = redact(os.environ["PREFECT_API_URL"])
            cause = describe(error).partition("\n")[0]
            raise RunError(f"the Prefect server at {address} gave {cause}") from None


def wait_until_up(server: Child, health_url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _answers(health_url):
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise RunError(f"a server did not start. See {server.log}")
        time.sleep(0.1)


def _flush_clients() -> None:
    """Left for the exit, each would spend over a minute calling a server that has stopped."""
    if logs := sys.modules.get("prefect.logging.handlers"):
        logs.APILogWorker.drain_all(timeout=10)
    if events := sys.modules.get("prefect.events.worker"):
        events.EventsWorker.drain_all(timeout=10)


def _answers(url: str) -> bool:
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc, timeout=5)
    try:
        connection.request("GET", address.path)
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
