"""LLaVA-1.5, with one square view of an image, and LLaVA-NeXT, which adds tiles."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from transformers import LlavaImageProcessor

from vlmcore.errors import InputError, RowError
from vlmcore.models.processing.packs import Pixels
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.models.source import Source
from vlmcore.models.staged import StagedVisionModel

_LONGEST_SIDE = 20_000


class _ClipProcessing(StagedProcessing):
    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size

    def image_ids(self, width: int, height: int) -> list[int]:
        if max(width, height) > _LONGEST_SIDE:  # squaring a strip would make it huge
            raise RowError(
                f"an image of {width} x {height} is past LLaVA's limit of {_LONGEST_SIDE:,} a side"
            )
        # Serving engines count tokens without pixels through this same method.
        counts = self.processor._get_num_multimodal_tokens(image_sizes=[(height, width)])
        return [self.image_id] * counts.num_image_tokens[0]


class LlavaProcessing(_ClipProcessing):
    """One square view of each image."""

    @property
    def settings(self) -> tuple[str, ...]:
        return ("image_fit",)

    def apply(self, settings: Mapping[str, Any]) -> None:
        """CLIP's processor can only crop. LLaVA's own can pad, and says whether it does."""
        stock = self.processor.image_processor
        crops = isinstance(stock, LlavaImageProcessor) and not stock.do_pad
        pads = settings.get("image_fit", "crop" if crops else "pad") == "pad"
        own = stock.to_dict() | {"do_pad": pads}
        del own["image_processor_type"]
        self.processor.image_processor = LlavaImageProcessor(**own)


class LlavaNextProcessing(_ClipProcessing):
    """A square view and tiles of each image."""

    @staticmethod
    def joined(images: Sequence[Pixels]) -> Pixels:
        """Images differ in their count of tiles, and the model also takes all tiles in one list."""
        return StagedProcessing.joined([x | {"pixel_values": x["pixel_values"][0]} for x in images])


class Llava(StagedVisionModel):
    """CLIP's tower and a projector, as the stage before the language model."""

    processing_class: ClassVar[type[StagedProcessing]] = LlavaProcessing
    tower = "model.vision_tower"
    projector = ("model.multi_modal_projector", "model.image_newline")


class LlavaNext(Llava):
    """LLaVA, with an image's tiles too."""

    processing_class = LlavaNextProcessing
    read_on_host = ("image_sizes",)

    def blank_pixels(self) -> Pixels:
        config = self.network.config
        side = config.vision_config.image_size
        height, width = min(config.image_grid_pinpoints, key=lambda size: size[0] * size[1])
        views = 1 + (height // side) * (width // side)
        sizes = torch.tensor([[height, width]])
        return {"pixel_values": torch.ones(1, views, 3, side, side), "image_sizes": sizes}


def refuse_original_layout(source: Source) -> None:
    """The authors' own checkpoints keep the tower elsewhere, and use other names."""
    config = source.raw_config
    if not {"LlavaLlamaForCausalLM", "LlavaMistralForCausalLM"} & set(
        config.get("architectures") or ()
    ):
        return
    size = {5120: "13b", 7168: "34b"}.get(config.get("hidden_size", 0), "7b")
    twin = f"llava-1.5-{size}-hf"
    if config.get("image_aspect_ratio") == "anyres":
        base = "mistral-" if "mistral" in source.model_type else "" if size == "34b" else "vicuna-"
        twin = f"llava-v1.6-{base}{size}-hf"
    raise InputError(
        f"{source.folder} is in LLaVA's original layout. Use its transformers twin, "
        f"llava-hf/{twin}."
    )
