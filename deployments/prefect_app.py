"""The Prefect server of `vlmflow serve`, where a request waits for a busy database.

Prefect reads and then writes in one SQLite transaction, which fails at once, as a 503, when another
write came in between. Its Python client sends the request again, but its UI does not.
"""

import socket
import sys
from collections import deque

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_fixed

from vlmflow.deployments.password import guard_prefect

_PATIENCE_SECONDS = 30  # half of what Prefect's client waits for an answer
_PAUSE_SECONDS = 0.05


def retry_when_busy(app: ASGIApp) -> ASGIApp:
    async def patient(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        exchange = _Exchange(receive, send)
        trying = AsyncRetrying(
            retry=retry_if_exception(lambda error: _is_busy(error) and not exchange.answered),
            stop=stop_after_delay(_PATIENCE_SECONDS),
            wait=wait_fixed(_PAUSE_SECONDS),
            before=lambda _: exchange.rewind(),
            reraise=True,
        )
        async for attempt in trying:
            with attempt:
                await app(dict(scope), exchange.receive, exchange.send)

    return patient


class _Exchange:
    """One request, whose body can be read again."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._received: list[Message] = []
        self._unread: deque[Message] = deque()
        self.answered = False

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.popleft()
        self._received.append(message := await self._receive())
        return message

    async def send(self, message: Message) -> None:
        self.answered = True
        await self._send(message)

    def rewind(self) -> None:
        self._unread = deque(self._received)


def _is_busy(error: BaseException) -> bool:
    cause = getattr(error, "orig", None)  # where SQLAlchemy keeps the driver's error
    return getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _serve(descriptor: int) -> None:
    app, settings = create_app(final=True), get_current_settings().server
    app.api_app.add_middleware(retry_when_busy)  # type: ignore[attr-defined]
    config = uvicorn.Config(
        guard_prefect(app),
        timeout_keep_alive=settings.api.keepalive_timeout,
        log_level=settings.logging_level.lower(),
    )
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
