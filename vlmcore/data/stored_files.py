"""An image's or a video's file as a prepared row has it, and reading its bytes again."""

from pathlib import Path
from typing import TypedDict

from vlmcore.data.pixels import MAX_BYTES
from vlmcore.errors import ChangedError, RunError
from vlmcore.hashing import digest_bytes


class StoredFile(TypedDict):
    """A file by its path or by its content, with its hash."""

    path: str | None
    content: bytes | None  # of one that has no file of its own
    digest: str


def content_of(image: StoredFile) -> bytes:
    if image["content"] is not None:
        return image["content"]
    path = Path(str(image["path"]))
    try:
        content = read_file(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        content = b""
    except OSError as error:
        raise RunError(f"the image {path} cannot be read: {error.strerror}") from None
    if digest_bytes(content) != image["digest"]:
        raise ChangedError(
            f"the image {path} was changed or removed after prepare. "
            "Start the run afresh with `vlmflow run`."
        )
    return content


def read_file(path: Path) -> bytes:
    """Of a file past the limit, just enough to tell."""
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_BYTES) + 1)
