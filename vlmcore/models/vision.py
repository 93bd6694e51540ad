"""A staged vision-language model, whose `embed` puts each image's features among the tokens."""

from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlmcore.models.base import AnyPart, Stack
from vlmcore.models.causal import SeesImages
from vlmcore.models.packs import PackImages, Pixels, Unseen, VisionPack
from vlmcore.models.stages import Inputs
from vlmcore.models.text import TextModel


class VisionModel(SeesImages, TextModel):
    tower: ClassVar[str]
    projector: ClassVar[tuple[str, ...]]

    def image_features(self, pixels: Pixels) -> tuple[Tensor, list[Tensor]]:
        """[image tokens, width], and the same for each deepstack layer.

        A frozen tower needs no guard: nothing in it asks for a gradient, so none is recorded.
        """
        on_device = {name: x.to(self.device, non_blocking=True) for name, x in pixels.items()}
        output = self.network.model.get_image_features(**on_device, return_dict=True)
        deepstack = getattr(output, "deepstack_features", None) or ()
        return torch.cat(list(output.pooler_output)), [torch.cat(layer) for layer in deepstack]

    def blank_pixels(self) -> Pixels:
        """The smallest input that calls every module of the tower and projector."""
        side = self.network.config.vision_config.image_size
        return {"pixel_values": torch.ones(1, 3, side, side)}

    def embed(self, pack: VisionPack) -> Inputs:
        text, places = super().embed(pack), pack.image_places.to(self.device, non_blocking=True)
        embeds, positions = text.embeds, text.positions
        found = self._stored_or_encoded(pack.images) if pack.images else self._encoded(pack.pixels)
        if found is None:
            return text
        features, deepstack = found
        if pack.repeats is not None:
            repeats = pack.repeats.to(self.device, non_blocking=True)
            features, *deepstack = (x.index_select(0, repeats) for x in (features, *deepstack))
        assert not len(places) or len(features) == len(places), "tokens and features differ"
        embeds = embeds.index_copy(0, places, features[: len(places)].to(embeds.dtype))
        is_image = embeds.new_zeros(len(embeds), dtype=torch.bool).index_fill_(0, places, True)
        return Inputs(embeds, positions, is_image, [x[: len(places)] for x in deepstack])

    def _encoded(self, pixels: Pixels | None) -> tuple[Tensor, list[Tensor]] | None:
        # Sharded ranks wait for each other in the tower, and a tuned projector needs a gradient.
        if pixels or self.in_lockstep or (torch.is_grad_enabled() and self._tunes_vision):
            return self.image_features(pixels or self.blank_pixels())
        return None

    def _stored_or_encoded(self, images: PackImages) -> tuple[Tensor, list[Tensor]] | None:
        assert not self._tunes_vision, "stored features need a frozen tower and projector"
        found, unseen = dict(images.stored), dict(images.unseen)
        for key in images.unseen:
            if self.feature_writer and (recent := self.feature_writer.recent(key)) is not None:
                found[key] = recent
                del unseen[key]
        for batch in self._tower_batches(unseen):
            found |= self._encode_and_keep(batch)
        if not images.keys:
            return None
        on_device = [found[key].to(self.device, non_blocking=True) for key in images.keys]
        features, *deepstack = torch.cat(on_device, 1)
        return features, deepstack

    def _tower_batches(self, unseen: dict[str, Unseen]) -> list[dict[str, Unseen]]:
        """Sharded ranks get equally many, so some may be empty."""
        if self.device.type != "cpu":
            return [unseen] if unseen or self.in_lockstep else []
        # Alone, an image has the same bits whatever else is stored, so a resumed run has too.
        count = torch.tensor(len(unseen))
        if self.in_lockstep:
            dist.all_reduce(count, dist.ReduceOp.MAX)
        return [{key: image} for key, image in unseen.items()] + [{}] * (int(count) - len(unseen))

    def _encode_and_keep(self, batch: dict[str, Unseen]) -> dict[str, Tensor]:
        if not batch:
            self.image_features(self.blank_pixels())
            return {}
        pixels = self.processing_class.joined([x.pixels for x in batch.values()])
        features, deepstack = self.image_features(pixels)
        pieces = torch.stack([features, *deepstack]).split([x.tokens for x in batch.values()], 1)
        found = dict(zip(batch, pieces, strict=True))
        if self.feature_writer:
            for key, own in found.items():
                self.feature_writer.add(key, own)
        return found

    @classmethod
    def part_of(cls, name: str) -> AnyPart:
        if f"{name}.".startswith(tuple(f"{prefix}." for prefix in cls.projector)):
            return "projector"
        return "vision_tower" if f"{name}.".startswith(f"{cls.tower}.") else "language_model"

    def stacks(self) -> list[Stack]:
        if "vision_tower" not in self.trained_parts():
            return super().stacks()
        return [
            *super().stacks(),
            Stack.of(self.network.config.vision_config, self.patches_a_token),
        ]

    @property
    def patches_a_token(self) -> int:
        return 1
