"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE: any image size, and three rotary axes."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vlmcore.data.boxes import BOX_TOKENS, BoxConvention
from vlmcore.data.images import StoredImage
from vlmcore.models.modules.attention import use_packed_attention
from vlmcore.models.processing.packs import Pixels, Unseen
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.models.staged import StagedVisionModel


class QwenProcessing(StagedProcessing):
    """An image's grid of patches, and its positions on three rotary axes."""

    fixed_image_tokens = False

    @property
    def image_markup(self) -> str:
        return "<|vision_start|><|image_pad|><|vision_end|>"

    @property
    def token_side(self) -> int:
        images = self.processor.image_processor
        return images.patch_size * images.merge_size

    def image_ids(self, width: int, height: int) -> list[int]:
        rows, columns = self._grid(width, height)
        return [self.image_id] * (rows * columns)

    @cached_property
    def box_convention(self) -> BoxConvention:
        tokens = self.tokenizer.get_added_vocab()
        return BoxConvention(self._box_extent, all(token in tokens for token in BOX_TOKENS))

    def _box_extent(self, width: int, height: int) -> tuple[int, int]:
        """Qwen2.5-VL counts in the pixels of the resized image, and the others from 0 to 1,000."""
        if self.config.model_type != "qwen2_5_vl":
            return 1000, 1000
        rows, columns = self._grid(width, height)
        return columns * self.token_side, rows * self.token_side

    def positions(
        self, sequences: Sequence[np.ndarray], images: Sequence[StoredImage]
    ) -> np.ndarray:
        grids = [grid for image in images for grid in self._runs(image)]
        return rotary_positions([np.isin(ids, [*self.media_ids]) for ids in sequences], grids)

    def video_pixels(self, video: StoredImage) -> Unseen:
        assert self.videos
        found = self.videos.processed(video)
        patches, grid = found["pixel_values_videos"], found["video_grid_thw"]
        tokens = len(patches) // self.videos.processor.merge_size**2
        return Unseen({"pixel_values": patches, "image_grid_thw": grid}, tokens)

    def _runs(self, image: StoredImage) -> list[tuple[int, ...]]:
        """Qwen3-VL writes a time stamp before each frame. The others count time in positions."""
        if not (image.get("clip") and self.videos):
            return [self._grid(image["width"], image["height"])]
        own, tower = self.videos.processor, self.config.vision_config
        [[steps, *sides]] = self.videos.processed(image, blank=True)["video_grid_thw"].tolist()
        grid = tuple(side // own.merge_size for side in sides)
        if self.config.model_type.startswith("qwen3"):
            return [grid] * steps
        times = torch.arange(steps)
        if self.config.model_type == "qwen2_5_vl":  # in float32, where the stock model rounds
            seconds = own.temporal_patch_size / self.videos.metadata(image).sampled_fps
            times = (times * (tower.tokens_per_second * torch.tensor(seconds))).long()
        return [(*grid, *times.tolist())]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of an image's tokens."""
        size, side = self.processor.image_processor.size, self.token_side
        height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        return height // side, width // side


def rotary_positions(is_image: Sequence[np.ndarray], grids: Iterable[Sequence[int]]) -> np.ndarray:
    """M-RoPE for a pack: [3, tokens]. A grid is an image's rows and columns of tokens.

    Text counts up on all three axes. An image holds time still and counts along its grid. A
    video's grid goes on with the time of each of its steps.
    """
    pieces, remaining = [], iter(grids)
    for flags in is_image:
        position = 0
        for run in np.split(flags, np.flatnonzero(np.diff(flags)) + 1):
            if run[0]:
                rows, columns, *times = next(remaining)
                offsets = np.indices((len(times) or 1, rows, columns)).reshape(3, -1)
                offsets[0] = np.repeat(times or [0], rows * columns)
            else:
                offsets = np.tile(np.arange(len(run)), (3, 1))
            pieces.append(position + offsets)
            position += offsets.max() + 1
    return np.concatenate(pieces, axis=1)


class QwenVl(StagedVisionModel):
    """Its tower and merger, as the stage before the language model."""

    processing_class = QwenProcessing
    tower = "model.visual"
    projector = ("model.visual.merger", "model.visual.deepstack_merger_list")

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        use_packed_attention(network.model.visual.config)

    @property
    def patches_a_token(self) -> int:
        return self.network.config.vision_config.spatial_merge_size**2

    def blank_pixels(self) -> Pixels:
        tower = self.network.config.vision_config
        side, numbers = (
            tower.spatial_merge_size,
            3 * tower.temporal_patch_size * tower.patch_size**2,
        )
        grid = torch.tensor([[1, side, side]])
        return {"pixel_values": torch.ones(side * side, numbers), "image_grid_thw": grid}
