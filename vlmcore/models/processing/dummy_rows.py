"""Small made-up rows of each kind, for the probe and for fillers."""

import io

import numpy as np
import PIL.Image

from vlmcore.data.images import Clip, StoredImage
from vlmcore.data.rows import Image, Part, Turn, Video
from vlmcore.hashing import digest, digest_bytes
from vlmcore.models.route import Kind

_SIZES = ((96, 64), (64, 128))
_QUESTIONS = ("What is it?", "Say in a few plain words what there is to see here, and why.")
_ANSWERS = ("A small red bird.", "There are two tall trees by a stone, since it was made so.")


def dummy_row(
    kind: Kind, number: int = 0, images: int = 1, seed: int = 0
) -> tuple[list[Turn], list[StoredImage]]:
    """Numbers 0 and 1 differ in every length and size, and seeds in their pixels alone."""
    sizes = [_SIZES[(number + n) % 2] for n in range(images * ("image" in kind))]
    media = [_noise(size, [seed, number, n]) for n, size in enumerate(sizes)]
    if "video" in kind:
        stills = [_noise(_SIZES[number], [seed, number, 9, n]) for n in range(4)]
        clip = Clip(frames=len(stills), fps=None, stills=list(stills))
        media.append(stills[0] | {"digest": digest([x["digest"] for x in stills]), "clip": clip})
    parts: list[Part] = [Video("") if own.get("clip") else Image("") for own in media]
    asked = Turn("user", (*parts, _QUESTIONS[number]))
    return [asked, Turn("assistant", (_ANSWERS[number],))], media


def _noise(size: tuple[int, int], seed: list[int]) -> StoredImage:
    """In large squares, which no resizing averages away."""
    squares = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(squares).resize(size, PIL.Image.Resampling.NEAREST).save(file, "PNG")
    content, (width, height) = file.getvalue(), size
    return StoredImage(
        path=None, content=content, digest=digest_bytes(content), width=width, height=height
    )
