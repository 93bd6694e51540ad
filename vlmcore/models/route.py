"""How a model is run: what the probe has shown to give the stock model's results."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from vlmcore.data.images import StoredImage

Kind = Literal["text", "image", "video", "image and video"]
"""What a row holds. Rows of one kind call the same modules."""


def kind_of(media: Sequence[StoredImage]) -> Kind:
    videos = sum(bool(own.get("clip")) for own in media)
    if not videos:
        return "image" if media else "text"
    return "video" if videos == len(media) else "image and video"


class Route(BaseModel, frozen=True):
    """How a model's rows are batched, how its head is called, and which rows it takes."""

    general: bool = False  # through the stock forward pass, and not in an adapter's own stages
    rows: Literal["packed", "padded", "alone"] = "packed"
    head: Literal["chunked", "targets", "whole"] = "chunked"
    generates_alone: bool = False
    unfit: dict[Kind, str] = {}  # why the model takes no rows of that kind
    one_image: bool = False  # a row, at most
    unshardable: str = ""  # why ranks that share its weights would wait for each other for ever
    why: list[str] = []  # it is not the fast path

    @property
    def is_fast(self) -> bool:
        return (self.rows, self.head) == ("packed", "chunked")

    def __str__(self) -> str:
        rows = {"packed": "packed rows", "padded": "padded batches", "alone": "one row at a time"}
        head = {
            "chunked": "the chunked head",
            "targets": "the stock head at the targets",
            "whole": "all the logits",
        }
        return f"{rows[self.rows]} and {head[self.head]}"
