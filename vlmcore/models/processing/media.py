"""Tokens for images and videos, from whatever processor a model comes with."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image

from vlmcore.data.chat import Chat, plain_causal_template
from vlmcore.data.conversation import Conversation, ConversationFormat
from vlmcore.data.images import StoredImage, load
from vlmcore.data.rows import Image, Part, Turn, Video, media_of
from vlmcore.errors import InputError, RowError, describe
from vlmcore.models.processing.expansion import Expansion
from vlmcore.models.processing.text import MediaByRow, TextProcessing
from vlmcore.models.processing.video import VIDEOS
from vlmcore.models.route import Route, kind_of
from vlmcore.models.source import Source, read_json
from vlmcore.models.templates import beside_a_video, chosen_template, split_prelude

_REMEMBERED_EXPANSIONS = 1024
_MEDIA_IDS = ("image_token_id", "image_token_index", "video_token_id")


class MediaProcessing(TextProcessing):
    """A tokenizer with the processor of its images and videos."""

    takes_images: ClassVar[bool] = True

    def __init__(self, processor: Any, config: Any, source: Source, route: Route) -> None:
        self.processor = processor
        videos = VIDEOS.get(config.model_type)
        self.videos = videos(processor.video_processor, source.image_settings) if videos else None
        self._expansions: dict[str, Expansion] = {}
        if not processor.chat_template:
            own = processor.tokenizer.chat_template
            is_for_images = isinstance(own, str) and "image" in own
            plain = plain_causal_template(self.image_markup)
            processor.chat_template = own if is_for_images else plain
        own = processor.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        processor.chat_template = chosen_template(named["default"], source.chat)
        self.template = processor.chat_template
        stock = self.videos and self.videos.stock_template
        if stock and "chat_template" not in source.chat and stock not in named:
            self.template = beside_a_video(stock, self.template)
        super().__init__(processor.tokenizer, config, source, route)
        if prompt := source.chat.get("system_prompt", "").strip():
            self._require_shown_beside_media(prompt)

    def save(self, folder: Path) -> None:
        """A processor that renders every conversation as this does."""
        processor, stock = copy(self.processor), self.videos and self.videos.stock_template
        processor.tokenizer.chat_template = None  # it may have others, as for rows with tools
        is_stock = not stock or self.template == beside_a_video(
            stock, split_prelude(processor.chat_template)[1]
        )
        if not is_stock:
            processor.chat_template = self.template
        processor.save_pretrained(folder)
        if not is_stock:
            # The processor first takes its built-in text for a template's name. That is too long
            # for a file's name, so the templates go into the config.
            path, named = folder / "processor_config.json", ("default", stock)
            templates = {"chat_template": dict.fromkeys(named, self.template)}
            path.write_text(json.dumps(read_json(path) | templates, indent=2))

    def _require_shown_beside_media(self, prompt: str) -> None:
        parts: dict[str, Part] = {"an image": Image("")}
        parts |= {"a video": Video("")} if self.takes_videos else {}
        for name, part in parts.items():
            with suppress(RowError):  # each row that the template refuses is reported
                if prompt not in self.format.chat.render([Turn("user", (part, "a"))]).text:
                    raise InputError(
                        f"model.system_prompt: the chat template leaves it out beside {name}"
                    )

    @property
    def image_markup(self) -> str:
        """What a template writes for an image. The processor then makes more of it."""
        start, image, end = (
            str(getattr(self.processor, f"{name}_token", None) or "")
            for name in ("vision_start", "image", "vision_end")
        )
        if type(self.processor).__name__ == "Gemma3Processor":
            return self.processor.boi_token
        return f"{start}{image or '<image>'}{end}"

    @property
    def settings(self) -> tuple[str, ...]:
        images = self.processor.image_processor
        size = getattr(images, "size", None)
        has_area = hasattr(images, "merge_size") and all(
            getattr(size, edge, None) for edge in ("shortest_edge", "longest_edge")
        )
        return (
            *("min_pixels", "max_pixels") * has_area,
            *("image_splitting",) * hasattr(images, "do_image_splitting"),
            *(self.videos.settings if self.videos else ()),
        )

    def apply(self, settings: Mapping[str, Any]) -> None:
        images = self.processor.image_processor
        if "image_splitting" in settings:
            images.do_image_splitting = settings["image_splitting"]
        if "min_pixels" in settings or "max_pixels" in settings:
            size = images.size
            most = size.longest_edge = settings.get("max_pixels", size.longest_edge)
            size.shortest_edge = settings.get("min_pixels", min(size.shortest_edge, most))
            if size.shortest_edge > most:
                raise InputError(f"model.min_pixels is above the processor's {most} at most")

    @property
    def takes_videos(self) -> bool:
        return self.videos is not None

    @cached_property
    def media_ids(self) -> frozenset[int]:
        """A config's default for a token that the model does not have may be some word's id."""
        named = (
            getattr(x, name, None) for x in (self.config, self.processor) for name in _MEDIA_IDS
        )
        added = self.tokenizer.added_tokens_decoder
        return frozenset(token for token in named if isinstance(token, int) and token in added)

    def reload_tokenizer(self) -> None:
        self.format = ConversationFormat(Chat(self.tokenizer, self.template, True, self.media_ids))

    def encode(
        self, turns: Sequence[Turn], images: Sequence[StoredImage], generation_prompt: bool = False
    ) -> Conversation:
        """As the processor would. What follows the last learned turn may be left out."""
        learned = [index for index, turn in enumerate(turns) if turn.is_learned]
        if not generation_prompt and learned and media_of(turns[learned[-1] + 1 :]):
            turns = turns[: learned[-1] + 1]
            images = images[: len(media_of(turns))]
        self.require_fit(images)
        if media_of([turn for turn in turns if turn.role == "assistant" or turn.is_learned]):
            whose = "a row with a video" if not self.route.general else "this model"
            raise RowError(f"{whose} takes images and videos only in turns that are not answers")
        turns = self.format.spelled_out(turns)
        expansion = self._expansion(self.format.chat.skeleton(turns, generation_prompt), images)
        own = turns, generation_prompt, self.media_ids, len(images) - 1
        return expansion.encode(self.format, *own)

    def require_fit(self, media: Sequence[StoredImage]) -> None:
        if why := self.route.unfit.get(kind := kind_of(media)):
            holds = "text alone" if kind == "text" else kind
            raise RowError(f"this model takes no row with {holds}: {why}")
        if self.route.one_image and len(media) > 1:
            raise RowError(f"this model takes one image a row, and it has {len(media)}")

    def stock_inputs(self, text: str, media: Sequence[StoredImage]) -> dict[str, Any]:
        return dict(self.processor(**self.arguments([text], [media])))

    def arguments(self, texts: list[str], media: MediaByRow, blank: bool = False) -> dict[str, Any]:
        """For the processor, as its own `apply_chat_template` would call it."""
        found: dict[str, Any] = {"text": texts, "return_tensors": "pt"}
        if not self.format.lacks_start_token(texts[0]):
            found["add_special_tokens"] = False
        images = [[own for own in row if not own.get("clip")] for row in media]
        if any(images):
            found["images"] = [list(map(_blank if blank else load, row)) for row in images]
        if any(videos := [[own for own in row if own.get("clip")] for row in media]):
            assert self.videos
            found |= self.videos.arguments(videos, blank)
        return found

    def _expansion(self, skeleton: str, media: Sequence[StoredImage]) -> Expansion:
        clips = [(clip["frames"], clip["fps"]) if (clip := x.get("clip")) else () for x in media]
        shape = repr((skeleton, [(x["width"], x["height"]) for x in media], clips))
        if shape not in self._expansions:
            if len(self._expansions) == _REMEMBERED_EXPANSIONS:
                self._expansions.clear()
            try:
                arguments = self.arguments([skeleton], [media], blank=True)
                found = Expansion.of(self.processor, self.format.chat, arguments)
            except (ValueError, IndexError, KeyError, TypeError, StopIteration) as error:
                raise RowError(f"the model's processor refuses it: {describe(error)}") from error
            if media and found.text == skeleton and not self._marks_media(skeleton):
                raise RowError("the model's chat template has no place for its images or videos")
            self._expansions[shape] = found
        return self._expansions[shape]

    def _marks_media(self, text: str) -> bool:
        return any(
            token in text for token in self.tokenizer.convert_ids_to_tokens([*self.media_ids])
        )


def _blank(image: StoredImage) -> PIL.Image.Image:
    return PIL.Image.new("RGB", (image["width"], image["height"]), "gray")
