"""A stand-in for the hub on loopback, which serves the revisions of one data set."""

import json
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit


def commit_of(revision):
    return sha1(revision.encode()).hexdigest()


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        words = urlsplit(self.path).path.removeprefix("/api").split("/")[4:]
        action, asked, *path = (
            [*words, "main"] if len(words) == 1 else words or ["revision", "main"]
        )
        named = (own for own in self.server.revisions if asked in (own, commit_of(own)))
        if not (revision := next(named, None)):
            return self._answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = self.server.revisions[revision], commit_of(revision)
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self._answer({"id": "owner/rows", "sha": commit, "siblings": siblings})
        if action in ("tree", "paths-info"):
            sizes = {} if path else {name: len(text) for name, text in files.items()}
            if action == "paths-info":
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                sizes = {name: size for name, size in sizes.items() if f"={name}" in form}
            own = [{"type": "file", "path": x, "size": n, "oid": commit} for x, n in sizes.items()]
            return self._answer(own)
        if (text := files.get("/".join(path))) is None:
            return self._answer(b"", 404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.fetched.append(f"{revision}/{path[-1]}")
        return self._answer(text.encode(), 200, {"X-Repo-Commit": commit, "ETag": commit_of(text)})

    do_HEAD = do_POST = do_GET

    def _answer(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def hub_with(revisions):
    """`revisions` has the text of each file of `owner/rows`, by revision and name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.revisions, server.fetched = revisions, []
        server.address = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
