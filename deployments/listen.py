"""Where `vlmflow serve` listens."""

import os
import socket
from dataclasses import dataclass
from ipaddress import ip_address

from vlmcore.errors import InputError
from vlmflow.tasks.services.access import listen_on


@dataclass(frozen=True)
class Listen:
    """The host, and the two servers' ports."""

    host: str
    prefect_port: int
    mlflow_port: int

    @property
    def is_loopback(self) -> bool:
        return ip_address(self._address).is_loopback

    def check(self) -> None:
        if self.prefect_port == self.mlflow_port:
            raise InputError("--port and --mlflow-port must differ")

    def listener(self, port: int, flag: str) -> socket.socket:
        try:
            return listen_on(self._address, port)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise InputError(f"{self.host}:{port}: {cause}. Choose another with {flag}.") from None

    def own_url(self, port: int) -> str:
        """For this machine's processes."""
        return f"http://{'127.0.0.1' if self._is_any else self._address}:{port}"

    def public_url(self, port: int) -> str:
        return f"http://{socket.gethostname() if self._is_any else self.host}:{port}"

    @property
    def _is_any(self) -> bool:
        return ip_address(self._address).is_unspecified

    @property
    def _address(self) -> str:
        try:
            return socket.gethostbyname(self.host)
        except (OSError, UnicodeError):
            raise InputError(f"--host: {self.host!r} is no IPv4 address or known name") from None
