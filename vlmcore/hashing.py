"""The one hash behind every key and checksum: XXH3, 128 bits. Tests pin its results."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def digest_bytes(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(value: Any) -> str:
    """Hash a JSON value. The order of a mapping's keys does not matter."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def seed_from(*values: Any) -> int:
    """A 64-bit seed that depends on `values` alone."""
    return int(digest(values)[:16], 16)
