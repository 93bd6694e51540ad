"""The process of a user's function. It answers a line of JSON with a line of JSON.

It imports nothing of vlmflow, so it starts at once, and it ends when its input does. Each reply
also says what the function has read and written since the last.
"""

# The hook runs at every `stat`, and takes paths as they were given.
# ruff: noqa: PTH100, PTH109, PTH112, PTH113, PTH118, PTH120

import json
import os
import signal
import site
import sys
import sysconfig
import threading
import time
import traceback
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from math import inf
from numbers import Real
from stat import S_ISREG
from types import CodeType, ModuleType
from typing import Any

_GRACE_SECONDS = 10
_STANDARD = (f"{sysconfig.get_path('stdlib')}/", "<", __file__)
_INSTALLED = tuple(f"{x}/" for x in (*site.getsitepackages(), site.getusersitepackages()))
_NO_INPUT = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", *_STANDARD, *_INSTALLED)
_stat = os.stat


class Watcher:
    """Notes the files, folders and libraries that the function uses, as it uses them."""

    def __init__(self, path: str) -> None:
        self._path, self._cwd, self._modules = path, os.getcwd(), set(sys.modules)
        self._reads: dict[tuple[str, str], object] = {}  # each with its stamp
        self._told: dict[tuple[str, str], object] = {}
        self._written: set[str] = set()
        self._newly_written: set[str] = set()
        self._may_be_written: dict[str, object] = {}  # such as a database, with its stamp
        self._scratch: set[str] = set()
        self._first_child: float | None = None  # when this call first started a program
        self._busy = threading.local()
        self.is_on = False
        sys.addaudithook(self._hear)
        sys.meta_path.append(self)
        stock_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """From the source, since a .pyc misses an edit of the same size and second."""
            if loader.path.startswith(_NO_INPUT):
                return stock_code(loader, name)
            self._hear("module", (loader.path,))
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        def stat(path: Any, **how: Any) -> os.stat_result:
            """Which has no audit event, and is behind every test of whether a file exists."""
            if how.get("dir_fd") is None:
                self._hear("stat", (path,))
            return _stat(path, **how)

        def expanduser(path: Any, stock: Any = os.path.expanduser) -> Any:
            """The last that Python sees of a path that pyarrow or polars will open."""
            self._hear("path", (path := stock(path),))
            return path

        os.path.expanduser = expanduser
        SourceFileLoader.get_code, os.stat = get_code, stat  # type: ignore[method-assign,assignment]
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            able.add(stat)

    def find_spec(self, name: str, path: Any = None, _target: object = None) -> None:
        """As the last finder, it hears of the imports that fail."""
        self._hear("missing", (name, path))

    def start(self) -> None:
        """What changed between two calls is not the function's doing."""
        for path, stamp in [*self._may_be_written.items()]:
            if (now := _stamp(path)) != stamp:
                self._may_be_written[path] = now
                self._reads |= dict.fromkeys(self._told_as(path), now)
        self.is_on = True

    def report(self, has_failed: bool) -> dict[str, Any]:
        """A call that failed gave no value, so what it did not find may be put there."""
        for path, stamp in [*self._may_be_written.items()]:
            if _stamp(path) != stamp:
                self._write(path)
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            if "." not in name and name not in sys.stdlib_module_names:
                file = str(getattr(sys.modules[name], "__file__", None))
                if file.startswith(_INSTALLED) or not file.startswith(os.path.dirname(self._path)):
                    self._reads["library", name] = True
        reads, self._reads, self._first_child = self._reads, {}, None
        found = {
            read: stamp
            for read, stamp in reads.items()
            if (stamp or not has_failed)
            and not (read[0] == "file" and os.path.join(self._cwd, read[1]) in self._written)
        }
        self._told |= found
        written, self._newly_written = self._newly_written, set()
        lasting = [x for x in written if _stamp(x) or self._told_as(x)]
        return {"reads": [*found], "written": lasting}

    def _told_as(self, path: str) -> set[tuple[str, str]]:
        return self._told.keys() & {("file", path), ("file", os.path.relpath(path, self._cwd))}

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if self.is_on and event in _EVENTS and not getattr(self._busy, "now", False):
            self._busy.now = True
            with suppress(TypeError, ValueError, OSError):  # a descriptor, or no path at all
                _EVENTS[event](self, *args)
            self._busy.now = False

    def _on_open(self, path: Any, _mode: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL):
            self._write(path)
        elif flags & os.O_RDWR:
            self._read_or_write(path)
        elif (caller := _caller()) == "user" or (caller == "library" and _stamp(path)):
            self._on_file(path)

    def _on_file(self, path: Any) -> None:
        with suppress(OSError):
            status = _stat(path)
            if not S_ISREG(status.st_mode):
                return
            if self._first_child and status.st_mtime >= self._first_child:
                self._write(path)  # by that program
        if os.path.abspath(path) != self._path:
            self._read("file", path)

    def _on_listing(self, path: Any) -> None:
        if _caller() == "user":
            self._read("folder", path or ".")

    def _on_missing(self, name: str, folders: Any) -> None:
        if _caller(through_imports=True) == "user":
            last = name.rpartition(".")[2]
            for folder in folders or [os.path.dirname(self._path)]:
                self._read("file", f"{folder}/{last}.py")
                self._read("file", f"{folder}/{last}")
            if not folders:
                self._reads["library", name] = None

    def _on_program(self, _program: object, words: Any, cwd: Any, _environment: object) -> None:
        self._first_child = self._first_child or time.time() - 0.02  # a file's clock is coarse
        for word in map(os.fsdecode, words):
            for path in (os.path.join(cwd or "", x) for x in {word, *word.split()[:20]}):
                if not os.path.isfile(path) or os.path.realpath(path) == _PYTHON:
                    continue
                if path.endswith((".py", ".sh")) or os.access(path, os.X_OK):
                    self._read("file", path)
                else:
                    self._read_or_write(path)

    def _on_path(self, path: Any) -> None:
        if _caller() == "library" and os.path.isfile(path):
            self._read_or_write(path)

    def _on_database(self, name: Any) -> None:
        if (path := os.fsdecode(name).removeprefix("file:").partition("?")[0]) != ":memory:":
            self._read_or_write(path)

    def _read_or_write(self, path: Any) -> None:
        if not os.path.isdir(path := os.fsdecode(path) or "."):
            self._may_be_written[os.path.abspath(path)] = _stamp(path)
            self._read("file", path)

    def _read(self, kind: str, path: Any) -> None:
        whole = os.path.abspath(path := os.fsdecode(path))
        if not whole.startswith((*_NO_INPUT, *self._scratch)):
            read = kind, os.path.normpath(path) if os.getcwd() == self._cwd else whole
            if self._told.get(read, "") != (stamp := _stamp(whole)):
                self._reads[read] = stamp

    def _on_entry(self, path: Any, *others: Any) -> None:
        """Made or removed. The last argument is the folder that `path` is in, if it is open."""
        if others[-1] in (None, -1):
            self._write(path)

    def _write(self, path: Any) -> None:
        whole = os.path.abspath(os.fsdecode(path))
        self._may_be_written.pop(whole, None)
        if whole not in self._written and not whole.startswith((*_NO_INPUT, *self._scratch)):
            self._written.add(whole)
            self._newly_written.add(whole)

    def _on_scratch(self, folder: str) -> None:
        self._scratch = {*filter(_stamp, self._scratch), f"{os.path.abspath(folder)}/"}


_PYTHON = os.path.realpath(sys.executable)
_EVENTS: dict[str, Callable[..., None]] = {
    "open": Watcher._on_open,
    "stat": lambda watcher, path: watcher._on_open(os.fsdecode(path), None, os.O_RDONLY),
    "module": lambda watcher, path: watcher._read("file", path),
    "path": Watcher._on_path,
    "missing": Watcher._on_missing,
    **dict.fromkeys(("os.listdir", "os.scandir"), Watcher._on_listing),
    **dict.fromkeys(("os.remove", "os.mkdir"), Watcher._on_entry),
    "os.rename": lambda watcher, _old, new, *_: watcher._write(new),
    "tempfile.mkdtemp": Watcher._on_scratch,
    "sqlite3.connect": Watcher._on_database,
    "subprocess.Popen": Watcher._on_program,
    "os.system": lambda watcher, line: watcher._on_program(None, [line], None, None),
}


def _caller(through_imports: bool = False) -> str | None:
    """Who asked, apart from the standard library: `user`, `library`, or None for an import."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith(_INSTALLED):
            found = "library"
        elif "importlib" in file and file.startswith(_STANDARD) and "resources" not in file:
            if not through_imports:
                return None
        elif not file.startswith(_STANDARD):
            return found or "user"
    return "library"  # in a thread of its own


def _stamp(path: Any) -> tuple[int, int] | None:
    with suppress(OSError):
        status = _stat(path)
        return status.st_size, status.st_ctime_ns
    return None


def main() -> None:
    # The function may print, or read its input.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    module = sys.modules["vlmflow_metric"] = ModuleType("vlmflow_metric")
    module.__file__ = sys.argv[1]
    # It imports what lies beside it as a script does, and also as a package does.
    folders = [*dict.fromkeys(map(os.path.dirname, (sys.argv[1], os.path.realpath(sys.argv[1]))))]
    sys.path[:0] = module.__path__ = folders
    module.__package__ = module.__name__
    watcher = Watcher(module.__file__)
    for request in map(json.loads, requests):
        watcher.start()
        signal.alarm(int(request["seconds"]) + _GRACE_SECONDS)  # should the run be killed meanwhile
        try:
            if "code" in request:
                name = request["name"]
                exec(compile(b64decode(request["code"]), module.__file__, "exec"), vars(module))
                reply: dict[str, Any] = {"value": callable(getattr(module, name, None))}
            else:
                reply = {"value": _plain(getattr(module, name)(request["answer"], request["row"]))}
        except (Exception, SystemExit) as error:
            watcher.is_on = False
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame.lineno for frame in frames if frame.filename == module.__file__]
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            reply = {"error": cause + (f", at line {own[-1]}" if own else "")}
        signal.alarm(0)
        watcher.is_on = False
        value = reply.get("value")
        has_failed = isinstance(value, str | None) or value in (inf, -inf) or value != value
        reply |= watcher.report(has_failed)
        replies.write(json.dumps(reply, default=repr) + "\n")


def _plain(value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # numpy's or torch's
        value = value.item()
    if isinstance(value, dict):
        return {str(name): _plain(part) for name, part in value.items()}
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if isinstance(value, Real) else repr(value)


if __name__ == "__main__":
    main()
