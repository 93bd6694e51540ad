"""The half of a staged vision-language family that needs no weights: its pixels and positions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import PIL.Image
import torch

from vlmcore.data.chat import Chat
from vlmcore.data.conversation import Conversation, ConversationFormat
from vlmcore.data.images import StoredImage, load
from vlmcore.data.rows import Turn
from vlmcore.models.features import Features, image_key
from vlmcore.models.processing.media import MediaProcessing
from vlmcore.models.processing.packs import PackedRows, PackImages, Pixels, Unseen
from vlmcore.models.processing.text import Sequences


class StagedProcessing(MediaProcessing, ABC):
    """It knows an image's tokens from its size, so the processor sees only rows with a video."""

    stores_features = True
    fixed_image_tokens: ClassVar[bool] = True  # for each image or tile, whatever its size

    @property
    def image_markup(self) -> str:
        return "<image>"

    @property
    def image_id(self) -> int:
        return self.config.image_token_id

    @cached_property
    def media_ids(self) -> frozenset[int]:
        video_id = getattr(self.config, "video_token_id", None)
        return frozenset({self.image_id, self.image_id if video_id is None else video_id})

    def reload_tokenizer(self) -> None:
        chat = Chat(self.tokenizer, self.template, True, self.media_ids)
        self.format = ConversationFormat(chat, self.image_id, self.image_markup)

    @abstractmethod
    def image_ids(self, width: int, height: int) -> list[int]:
        """The tokens that the processor gives an image of this size."""

    def pixels(self, pictures: list[PIL.Image.Image]) -> Pixels:
        return dict(self.processor.image_processor(pictures, return_tensors="pt"))

    def video_pixels(self, video: StoredImage) -> Unseen:
        """As the tower takes an image's."""
        raise NotImplementedError

    @staticmethod
    def joined(images: Sequence[Pixels]) -> Pixels:
        """Several images' pixels, as the input of one call."""
        return {name: torch.cat([image[name] for image in images]) for name in images[0]}

    def encode(
        self, turns: Sequence[Turn], images: Sequence[StoredImage], generation_prompt: bool = False
    ) -> Conversation:
        if _has_video(images):
            return super().encode(turns, images, generation_prompt)
        ids = [self.image_ids(image["width"], image["height"]) for image in images]
        return self.format.encode(turns, ids, generation_prompt)

    def pack(self, sequences: Sequences, images: Sequence[StoredImage]) -> PackedRows:
        pack = super().pack(sequences, images)
        keys = list(map(image_key, images))
        distinct = dict(zip(keys, images, strict=True))
        if self.features:
            return replace(pack, images=self._look_up(self.features, keys, distinct))
        if len(distinct) == len(keys) and not _has_video(images):
            return replace(pack, pixels=self.pixels(list(map(load, images)))) if images else pack
        unseen = list(map(self._unseen, distinct.values()))
        tokens = [own.tokens for own in unseen]
        features = dict(zip(distinct, torch.arange(sum(tokens)).split(tokens), strict=True))
        repeats = torch.cat([features[key] for key in keys])
        return replace(pack, pixels=self.joined([own.pixels for own in unseen]), repeats=repeats)

    def _look_up(
        self, features: Features, keys: list[str], distinct: dict[str, StoredImage]
    ) -> PackImages:
        found = PackImages(keys, {}, {})
        for (key, image), own in zip(distinct.items(), features.find([*distinct]), strict=True):
            if own is None:
                found.unseen[key] = self._unseen(image)
            else:
                found.stored[key] = own
        return found

    def _unseen(self, image: StoredImage) -> Unseen:
        if image.get("clip"):
            return self.video_pixels(image)
        tokens = self.image_ids(image["width"], image["height"]).count(self.image_id)
        return Unseen(self.pixels([load(image)]), tokens)


def _has_video(media: Sequence[StoredImage]) -> bool:
    return any(own.get("clip") for own in media)
