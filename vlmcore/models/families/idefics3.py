"""Idefics3, SmolVLM and SmolVLM2: a fixed count of tokens for an image, a tile or a frame."""

from collections.abc import Sequence

import PIL.Image
import torch

from vlmcore.data.chat import Rendered
from vlmcore.data.images import StoredImage
from vlmcore.models.processing.packs import Pixels, Unseen
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.models.staged import StagedVisionModel


class Idefics3Processing(StagedProcessing):
    """An image's tiles, and the tokens for each."""

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.scale_factor

    def image_ids(self, width: int, height: int) -> list[int]:
        images = self.processor.image_processor
        _, rows, columns = images.get_number_of_image_patches(height, width, {})
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return self.format.chat.tokenize(Rendered(text, ())).ids

    def pixels(self, pictures: list[PIL.Image.Image]) -> Pixels:
        # As one row's images they need no padding, and every tile is full, so no mask either.
        found = self.processor.image_processor([pictures], return_tensors="pt", do_pad=False)
        return {"pixel_values": found["pixel_values"]}

    def video_pixels(self, video: StoredImage) -> Unseen:
        assert self.videos
        frames = self.videos.processed(video)["pixel_values"]
        return Unseen({"pixel_values": frames}, frames.shape[1] * self.processor.image_seq_len)

    @staticmethod
    def joined(images: Sequence[Pixels]) -> Pixels:
        return {"pixel_values": torch.cat([image["pixel_values"] for image in images], 1)}


class Idefics3(StagedVisionModel):
    """Its tower and connector, as the stage before the language model."""

    processing_class = Idefics3Processing
    tower = "model.vision_model"
    projector = ("model.connector",)

    @property
    def patches_a_token(self) -> int:
        return self.network.config.scale_factor**2

    def blank_pixels(self) -> Pixels:
        return {"pixel_values": super().blank_pixels()["pixel_values"][None]}
