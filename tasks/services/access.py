"""What keeps a machine's other accounts out of the embedded servers.

Whoever can call Prefect's server, or write its database, can run any command as its owner.
"""

import errno
import os
import secrets
import socket
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from vlmcore.config.store import home
from vlmcore.errors import InputError
from vlmcore.store.files import staged
from vlmcore.store.leases import Lease

PASSWORD_VARIABLE = "VLMFLOW_PASSWORD"
USER = "vlmflow"


def make_home_private() -> None:
    (folder := home()).mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    is_own = found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX  # unlike /tmp
    if is_own and found.st_mode & 0o077:
        folder.chmod(found.st_mode & ~0o077)
    if not is_own or folder.stat().st_mode & 0o077:  # some file systems ignore chmod
        raise InputError(
            f"{folder} cannot be closed to other accounts, which could run commands as you "
            "through it. Set VLMFLOW_HOME to a folder of your own, and share a store by store.path."
        )


def password() -> str:
    """The user's choice, or else the one that is made on first use."""
    if not (found := os.environ.get(PASSWORD_VARIABLE)):
        path = password_file()
        with Lease(path.with_suffix(".lock")).acquire():
            if not (found := _read_if_own(path)):
                found = secrets.token_hex(24)
                write_private(path, f"{found}\n")
    if not found.isascii():
        raise InputError("Prefect accepts only a password of ASCII characters")
    return found


def password_file() -> Path:
    return home() / "password"


def write_private(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.touch(mode=0o600)
        draft.write_text(text)


def listen_on(address: str, port: int) -> socket.socket:
    """A socket whose port this account's clients can `hold`."""
    with ExitStack() as unless_done:
        listener = unless_done.enter_context(socket.socket())
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            listener.setsockopt(socket.SOL_SOCKET, option, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((address, port))
        with socket.socket() as probe:  # the bind lets a server of another home pass
            if probe.connect_ex(listener.getsockname()) == 0:
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        listener.listen(socket.SOMAXCONN)
        unless_done.pop_all()
    return listener


def hold(address: str, port: int) -> bool:
    """Keep other accounts off a port until this process ends. False if something else has it.

    A client sends the password to whatever listens there, also after its server has died. Linux
    lets sockets share a port by SO_REUSEPORT only within one account, so while this one is bound,
    its server can start again and no stranger can.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            holder.bind((address, port))
        except OSError:
            return False
        holder.detach()
    return True


def _read_if_own(path: Path) -> str:
    """Others could have left a file in a home that was open to them."""
    with suppress(FileNotFoundError):
        if path.lstat().st_uid == os.geteuid():
            path.chmod(0o600)
            return path.read_text().strip()
    return ""
