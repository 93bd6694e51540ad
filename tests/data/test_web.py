import asyncio
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vlmcore.data import web
from vlmcore.errors import InputError
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary

OK = b"HTTP/1.0 200 OK\r\n"
MOVED = b"HTTP/1.0 302 Found\r\nLocation: %b\r\n\r\n"
REPLIES = {  # its start, and what then repeats until the client hangs up
    "/small": (OK + b"\r\ncat, kitten", b""),
    "/moved": (MOVED % b"/small", b"x" * 2**16),
    "/circle": (MOVED % b"/circle", b""),
    "/cut": (OK + b"Content-Length: 9\r\n\r\ncat", b""),
    "/large": (OK + b"\r\n", b"x" * 2**16),
    "/announced": (OK + b"Content-Length: 9999999999\r\n\r\n", b"x"),
    "/slow-body": (OK + b"\r\n", b"x"),
    "/slow-header": (OK + b"Note: ", b"x"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start, repeated = REPLIES[self.path]
        with suppress(ConnectionError):
            self.wfile.write(start)
            for _ in range(1000 if repeated else 0):
                self.wfile.write(repeated)
                time.sleep(0.01)


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_redirect_is_followed_also_inside_a_notebooks_loop(server):
    async def cell():
        return web.download(f"{server}/moved", 2**20)

    assert asyncio.run(cell()) == b"cat, kitten"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("large", "past the limit of 1 MiB"),
        ("announced", "past the limit of 1 MiB"),
        ("circle", "past the limit of 10 redirects"),
        ("cut", "without sending complete message body"),
    ],
)
def test_a_bad_download_has_a_cause(server, path, cause):
    with pytest.raises(web.DownloadError, match=cause):
        web.download(f"{server}/{path}", 2**20)


@pytest.mark.parametrize("path", ["slow-body", "slow-header"])
def test_the_time_limit_is_for_the_whole_download(server, path, monkeypatch):
    monkeypatch.setattr(web, "DOWNLOAD_SECONDS", 0.2)
    with pytest.raises(web.DownloadError, match=r"past the limit of 0\.2 s"):
        web.download(f"{server}/{path}", 2**20)


def test_a_vocabulary_has_the_same_limits_and_repeats_no_password(server):
    assert Vocabulary.read(f"{server}/small").classes[("kitten",)] == "cat"
    with pytest.raises(InputError, match="large cannot be read: it is past the limit") as raised:
        Vocabulary.read(server.replace("//", "//me:secret@") + "/large")
    assert "secret" not in str(raised.value)
