"""The GPUs that `plan --gpu` knows by name."""

import re
from typing import NamedTuple

from vlmcore.errors import InputError


class Card(NamedTuple):
    """A kind of GPU."""

    name: str
    memory: int
    bfloat16: bool = True


# GiB that a process can use, rounded down. With ECC on, that is less than the name says.
_MEMORY = {
    **{"t4": 14.5, "v100-16": 15.7, "v100-32": 31.7, "l4": 22, "a10": 22, "a10g": 22},
    **{"rtx3090": 23.5, "rtx4090": 23.5, "rtx5090": 31.3, "a40": 44.3, "l40": 44.3, "l40s": 44.3},
    **{"a6000": 47.4, "a100-40": 39.3, "a100-80": 79.1, "h100": 79.1, "h200": 139.7, "b200": 178.3},
}
_BEFORE_AMPERE = ("t4", "v100-16", "v100-32")


def find_card(typed: str) -> Card:
    """By its name, as in `A100 80GB`, or any recent card by its memory, as in `48GB`."""
    words = re.sub(r"\b(nvidia|geforce|tesla|sxm\d?|pcie|hbm\de?)\b", " ", typed.lower())
    if size := re.fullmatch(r"\s*([1-9][0-9]{0,3})\s*gi?b\s*", words):
        return Card(f"{size[1]} GiB card", int(size[1]) * 2**30)
    plain = re.sub(r"[\s_-]|gi?b\b", "", words).replace("rtxa", "a")
    for name, gibibytes in _MEMORY.items():
        if plain in (name.replace("-", ""), f"{name}80" * (name == "h100")) and plain:
            return Card(name.upper(), int(gibibytes * 2**30), name not in _BEFORE_AMPERE)
    if sizes := [name for name in _MEMORY if name.partition("-")[0] == plain]:
        raise InputError(f"--gpu: say which {typed}: {' or '.join(sizes)}")
    raise InputError(
        f"--gpu: {typed!r} is none of {', '.join(_MEMORY)}. For another, give its memory, as in "
        "48GB."
    )
