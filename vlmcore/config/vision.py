"""What the configs of the vision-language recipes share."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from vlmcore.config.keys import Keyed
from vlmcore.config.run import Config, ModelSettings

Match = Literal["exact", "boxed", "numeric"]


class VisionModelSettings(ModelSettings):
    """A model, and the sizes at which it sees images and videos."""

    min_pixels: Keyed[PositiveInt | None] = None
    """Qwen: smaller images are scaled up to this area. By default, the processor's."""
    max_pixels: Keyed[PositiveInt | None] = None
    """Qwen: larger images are scaled down to this area. By default, the processor's."""
    image_fit: Keyed[Literal["pad", "crop"] | None] = None
    """LLaVA-1.5: `pad` (the default) to a square of the mean colour, or `crop` to one."""
    image_splitting: Keyed[bool | None] = None
    """SmolVLM: whether an image is also cut into tiles. By default, the processor's choice."""
    video_fps: Keyed[PositiveFloat | None] = None
    """Frames taken from each second of a video. By default the processor's, or else 2."""
    video_max_frames: Keyed[int | None] = Field(None, ge=2)
    """At most this many, spread over the whole video. By default, the processor's."""
    video_max_pixels: Keyed[PositiveInt | None] = None
    """Qwen2 and 2.5: a frame's largest area. Qwen3 and 3.5: that of all frames together."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels is above max_pixels")
        return self


class VisionConfig(Config):
    """The config of a recipe whose model may see images."""

    model: VisionModelSettings
