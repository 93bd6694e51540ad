"""A `llama-server` of this process's own, on loopback, for as long as an export is checked."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

import httpx

from vlmcore.config.fields import KEYS_VARIABLE
from vlmcore.errors import RunError
from vlmflow.tasks.services.deadline import Deadline

_START_SECONDS = 900
_PR_SET_PDEATHSIG = 1


@contextmanager
def llama_server(command: Sequence[str]) -> Iterator[str]:
    """Yields its address. Its key keeps other accounts out, and is known to this process alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, key, prctl = f"http://127.0.0.1:{port}", secrets.token_hex(16), ctypes.CDLL(None).prctl
    keys = os.environ.get(KEYS_VARIABLE, "")
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"LLAMA_API_KEY": key},
            stdout=log,
            stderr=log,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        ) as server,
    ):
        try:
            deadline = Deadline(_START_SECONDS)
            while not _is_up(address):
                if server.poll() is not None or deadline.passed:
                    log.seek(0)
                    last = log.read().decode(errors="replace").splitlines()[-8:]
                    raise RunError("\n".join(["llama-server did not start:", *last]))
                time.sleep(0.1)
            os.environ[KEYS_VARIABLE] = f"{address}={key},{keys}"
            yield f"{address}/v1"
        finally:
            os.environ[KEYS_VARIABLE] = keys
            server.kill()


def _is_up(address: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/health", trust_env=False).is_success
    return False
