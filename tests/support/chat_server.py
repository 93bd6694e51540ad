"""Servers of OpenAI's API on loopback: transformers' real one, and one that misbehaves on cue."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock, Thread

import httpx

from tests.support.cli import wait_for
from tests.support.servers import free_ports, kill_tree


@contextmanager
def transformers_serve(model, log):
    [port] = free_ports(1)
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--device=cpu"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={port}"], stdout=output, stderr=output
        )

    def is_up():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    try:
        wait_for(is_up, every=0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_tree(process)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked, server = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            self.server,
        )
        text = asked["messages"][-1]["content"]
        with server.lock:
            server.asked.append((time.monotonic(), self.headers["Authorization"], asked))
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
            status = next(server.faults.get(text, iter(())), 200)
            ending = next(server.endings.get(text, iter(())), "stop")
        time.sleep(server.pauses.get(text, 0.05))
        said = server.says(text)
        choice = {
            "message": {"role": "assistant", "content": said if ending == "stop" else said[:3]},
            "finish_reason": ending,
        }
        choice["message"]["reasoning"] = server.thought
        content = (
            {"choices": [choice]} if status == 200 else {"error": self.headers["Authorization"]}
        )
        if refused := [why for name, why in server.refuses.items() if name in asked]:
            status, content = 400, {"error": {"message": refused[0]}}
        with server.lock:
            server.busy -= 1
        self.send_response(200 if status == "page" else status)
        self.send_header("Content-Type", "text/html" if status == "page" else "application/json")
        if pause := server.retry_after if status == 429 else "0.01":
            self.send_header("Retry-After", pause)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def moody_server():
    """It shouts each question back, after the statuses in `faults` and the `endings` for it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.faults, server.busy, server.busiest = [], {}, 0, 0
        server.endings, server.says = {}, str.upper
        server.pauses, server.refuses, server.thought, server.retry_after = {}, {}, None, "0.7"
        server.lock, server.url = Lock(), f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
