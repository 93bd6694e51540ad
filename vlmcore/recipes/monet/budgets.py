"""Scaling a row's images down to a number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qwen_vl_utils.vision_process import MAX_RATIO

from vlmcore.data.images import StoredImage

Size = tuple[int, int]  # width, height
_CLEAR_QUESTION, _OTHERS = 1280, 800


def fitted(sizes: Sequence[Size], row_tokens: int, image_tokens: int, side: int) -> list[Size]:
    """Within the row's budget nothing changes, not even an image that is over its own."""

    def tokens(size: Size) -> float:
        return size[0] * size[1] / side**2

    def scaled(size: Size, share: float) -> Size:
        width, height = (max(1, int(length * math.sqrt(share) / side)) for length in size)
        longest = MAX_RATIO * min(width, height)  # flooring the short side can pass Qwen's limit
        return min(width, longest) * side, min(height, longest) * side

    if (total := sum(map(tokens, sizes))) <= row_tokens:
        return list(sizes)
    sizes = [scaled(size, row_tokens / total) for size in sizes]
    return [scaled(s, image_tokens / tokens(s)) if tokens(s) > image_tokens else s for s in sizes]


@dataclass(frozen=True)
class Budget:
    """The most image tokens for a row, and for one image."""

    row_tokens: int
    image_tokens: int
    token_side: int
    clear_question: bool = False

    def apply(self, images: Sequence[StoredImage], is_helper: Sequence[bool]) -> list[StoredImage]:
        shares = [(list(range(len(images))), self.row_tokens, self.image_tokens)]
        if self.clear_question:
            shares = [
                ([i for i, helper in enumerate(is_helper) if helper == kind], tokens, tokens)
                for kind, tokens in ((False, _CLEAR_QUESTION), (True, _OTHERS))
            ]
        resized = [image.copy() for image in images]
        for members, together, each in shares:
            sizes = [(images[index]["width"], images[index]["height"]) for index in members]
            for index, size in zip(
                members, fitted(sizes, together, each, self.token_side), strict=True
            ):
                resized[index]["width"], resized[index]["height"] = size
        return resized
