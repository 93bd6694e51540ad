"""Which frames of a video a model sees, and how its stock processor is told of them."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from vlmcore.data.images import StoredImage, load_frames
from vlmcore.errors import RowError

_USUAL_FPS = 2  # Qwen2-VL's processor has no rate of its own, and its authors' tools take this


class Videos:
    """The settings go into the video processor itself, so that an export keeps them."""

    settings: ClassVar[tuple[str, ...]] = ("video_fps", "video_max_frames", "video_max_pixels")
    limit_name: ClassVar[str] = "max_frames"

    def __init__(self, processor: Any, settings: Mapping[str, Any]) -> None:
        self.processor = processor
        if set(settings) & set(self.settings):
            self.apply(settings)

    def apply(self, settings: Mapping[str, Any]) -> None:
        own = self.processor
        own.do_sample_frames, own.fps = True, settings.get("video_fps", self.fps)
        setattr(own, self.limit_name, settings.get("video_max_frames", self.max_frames))
        if most := settings.get("video_max_pixels"):
            own.size.longest_edge, own.size.shortest_edge = most, min(most, own.size.shortest_edge)

    @property
    def stock_template(self) -> str | None:
        """One that the processor takes for a conversation with a video, in place of the model's."""
        return None

    @property
    def fps(self) -> float:
        return getattr(self.processor, "fps", None) or _USUAL_FPS

    @property
    def max_frames(self) -> int:
        return getattr(self.processor, self.limit_name)

    def metadata(self, video: StoredImage) -> VideoMetadata:
        """A list's frames were sampled by its maker, and are taken to lie `1 / fps` apart."""
        clip = video.get("clip")
        assert clip
        frames, fps = clip["frames"], clip["fps"] or self.fps
        if frames < 2:
            raise RowError("its video has one frame. Give it as an image.")
        found = VideoMetadata(total_num_frames=frames, fps=fps, duration=frames / fps)
        if clip["stills"]:
            indexes = np.linspace(0, frames - 1, min(frames, self.max_frames)).round()
        else:
            indexes = self.processor.sample_frames(found, fps=self.fps)
        found.frames_indices = [min(int(index), frames - 1) for index in indexes]
        return found

    def arguments(self, by_row: Sequence[Sequence[StoredImage]], blank: bool) -> dict[str, Any]:
        """For a call of the processor. `blank` frames have their shape and no pixels."""
        known = [[(video, self.metadata(video)) for video in row] for row in by_row]
        return {
            "videos": [[_frames(*pair, blank) for pair in row] for row in known],
            "video_metadata": [metadata for row in known for _, metadata in row],
            "do_sample_frames": False,
        }

    def processed(self, video: StoredImage, blank: bool = False) -> Any:
        return self.processor(**self.arguments([[video]], blank), return_tensors="pt")


class SmolVideos(Videos):
    """SmolVLM2's, whose processor writes each frame's time into the prompt."""

    settings = ("video_fps", "video_max_frames")
    limit_name = "num_frames"

    def apply(self, settings: Mapping[str, Any]) -> None:
        super().apply(settings)
        if sampling := getattr(self.processor, "video_sampling", None):  # it wins when loaded
            sampling.update(fps=self.fps, max_frames=self.max_frames)

    @property
    def stock_template(self) -> str:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return DEFAULT_CHAT_TEMPLATE


VIDEOS: dict[str, type[Videos]] = {
    "smolvlm": SmolVideos,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), Videos),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Videos),
}


def _frames(video: StoredImage, metadata: VideoMetadata, blank: bool) -> Tensor:
    """[frames, 3, height, width]."""
    if blank:
        shape = len(metadata.frames_indices), 3, video["height"], video["width"]
        return torch.empty(shape, dtype=torch.uint8, device="meta")
    pictures = load_frames(video, metadata.frames_indices)
    return (
        torch.from_numpy(np.stack([np.asarray(x) for x in pictures]))
        .permute(0, 3, 1, 2)
        .contiguous()
    )
