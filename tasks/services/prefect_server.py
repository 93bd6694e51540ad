"""The embedded Prefect server: a real one, on loopback, for as long as a command runs.

While `vlmflow serve` runs, its server is used instead, which keeps the same database. Prefect's
own temporary server would outlive a killed run, and starts only once a flow needs it.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from threading import Event, Thread
from urllib.parse import urlsplit

from vlmcore.config.store import home
from vlmcore.errors import RunError, describe, redact
from vlmcore.store.leases import Lease
from vlmflow.tasks.services.access import USER, hold, listen_on, make_home_private, password
from vlmflow.tasks.services.addresses import Served, serving_lease
from vlmflow.tasks.services.deadline import Deadline
from vlmflow.tasks.services.environment import bypass_proxy
from vlmflow.tasks.services.processes import Child, begin_child

_START_SECONDS = 300
_UNSEEN = {  # nobody opens this server's pages, which alone list the kinds of block
    "PREFECT_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # or `serve` would skip it too
}


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """Enter this before importing Prefect. It yields a function that waits for the server."""
    if find_server():
        yield require_server
        return
    os.environ["PREFECT_UI_URL"] = Served.read().prefect_ui  # where this run will show later
    login = f"{USER}:{password()}"
    with listen_on("127.0.0.1", 0) as listener, closing(_Embedded(listener, login)) as server:
        hold(*listener.getsockname())
        os.register_at_fork(after_in_child=listener.close)
        os.environ.update(PREFECT_API_URL=server.api, PREFECT_API_AUTH_STRING=login)
        try:
            yield server.wait
        finally:
            _flush_clients()
            del os.environ["PREFECT_API_URL"], os.environ["PREFECT_API_AUTH_STRING"]


class _Embedded:
    """A server that dies is started again on the same socket, where requests wait meanwhile.

    It has no thread until it is waited for, so that this process can fork before that.
    """

    def __init__(self, listener: socket.socket, login: str) -> None:
        self._listener = listener
        self._environment = _UNSEEN | {"PREFECT_SERVER_API_AUTH_STRING": login}
        self.api = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        self._over, self._keeper = Event(), Thread(target=self._keep_up, name="Prefect's server")
        self._server = self._start()

    def wait(self) -> None:
        self._wait_until_up()
        self._keeper.start()

    def close(self) -> None:
        self._over.set()
        if self._keeper.is_alive():
            self._keeper.join()
        with self._server:
            self._server.process.terminate()
            self._server.has_ended(10)

    def _start(self) -> Child:
        descriptor, log = self._listener.fileno(), home() / "prefect-server.log"
        return Child(__name__, [descriptor], log, self._environment, pass_fds=[descriptor])

    def _wait_until_up(self) -> None:
        wait_until_up(self._server, f"{self.api}/health", give_up=self._over.is_set)

    def _keep_up(self) -> None:
        try:
            while not self._over.wait(0.5):
                if self._server.status is not None:
                    self._server = self._start()
                    self._wait_until_up()
        except (RunError, OSError):
            self._listener.close()  # so that requests fail, and do not wait


def find_server() -> bool:
    """Whether a server is running that this process now points at."""
    if not (named := os.environ.get("PREFECT_API_URL")):
        make_home_private()
    served = Served.read()
    if served.prefect_api and serving_lease().is_taken():
        own = urlsplit(served.prefect_api)
        spellings = (served.prefect_api, f"http://localhost:{own.port}/api")
        is_wanted = not named or named.rstrip("/") in spellings
        if is_wanted and hold(own.hostname or "", own.port or 0):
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
    os.environ["PREFECT_API_AUTH_STRING"] = f"{USER}:{served.prefect_password}"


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


def wait_until_up(server: Child, health_url: str, give_up: Callable[[], bool] = bool) -> None:
    deadline = Deadline(_START_SECONDS)
    while not (give_up() or _answers(health_url)):
        if server.process.poll() is not None or deadline.passed:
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
    connection = HTTPConnection(address.netloc, timeout=1)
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

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with starting:
                await super().startup(sockets)

    starting = starting_lease().acquire()
    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
