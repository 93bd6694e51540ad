"""Idefics3, which SmolVLM is: a fixed count of tokens for an image and for each of its tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import PIL.Image
import torch

from vlmcore.data.chat import Rendered
from vlmcore.models.processing import Pixels, Processing
from vlmcore.models.vision import VisionModel


class Idefics3Processing(Processing):
    settings = ("image_splitting",)

    def apply(self, settings: Mapping[str, Any]) -> None:
        images = self.processor.image_processor
        images.do_image_splitting = settings.get("image_splitting", images.do_image_splitting)

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.scale_factor

    def image_ids(self, width: int, height: int) -> list[int]:
        _, rows, columns = self.processor.image_processor.get_number_of_image_patches(height, width)
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return self.format.chat.tokenize(Rendered(text, ())).ids

    def pixels(self, pictures: list[PIL.Image.Image]) -> Pixels:
        # As one row's images they need no padding, and every tile is full, so no mask either.
        found = self.processor.image_processor([pictures], return_tensors="pt", do_pad=False)
        return {"pixel_values": found["pixel_values"]}


class Idefics3(VisionModel):
    processing_class = Idefics3Processing
    tower = "model.vision_model"
    projector = ("model.connector",)

    @property
    def patches_a_token(self) -> int:
        return self.network.config.scale_factor**2

    def joined(self, images: Sequence[Pixels]) -> Pixels:
        return {"pixel_values": torch.cat([image["pixel_values"] for image in images], 1)}

    def blank_pixels(self) -> Pixels:
        return {"pixel_values": super().blank_pixels()["pixel_values"][None]}
