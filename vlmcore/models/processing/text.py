"""The half of a causal model that needs no weights: from turns to tokens, and back."""

import sys
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar, Self

import numpy as np
import torch

from vlmcore.config.data import Data
from vlmcore.data.boxes import BoxConvention
from vlmcore.data.chat import Chat, plain_causal_template
from vlmcore.data.conversation import Conversation, ConversationFormat
from vlmcore.data.examples import Example
from vlmcore.data.images import ImageReader, StoredImage
from vlmcore.data.rows import Turn
from vlmcore.errors import InputError
from vlmcore.models.features import Features, image_key
from vlmcore.models.processing.packs import Pack, PackedRows, Replies, ReplyPack
from vlmcore.models.route import Route
from vlmcore.models.source import AddedToken, Source
from vlmcore.models.templates import chosen_template

Sequences = Sequence[Sequence[int]]
MediaByRow = Sequence[Sequence[StoredImage]]


class TextProcessing:
    """It wraps the model's real tokenizer, and pickles."""

    takes_images: ClassVar[bool] = False
    stores_features: ClassVar[bool] = False  # whether its images' features can be stored

    def __init__(self, tokenizer: Any, config: Any, source: Source, route: Route) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"vlmflow finds the answers among the tokens by their offsets, which "
                f"{type(tokenizer).__name__} does not give. It needs a tokenizer.json."
            )
        self.tokenizer, self.config, self.route = tokenizer, config, route
        settings, self._chat_settings = source.image_settings, source.chat
        if unknown := sorted(set(settings) - set(self.settings)):
            raise InputError(f"model.{unknown[0]} does not apply to a {config.model_type} model")
        self.length_limit = length_limit(config)
        self.features: Features | None = None
        self.apply(settings)
        self.reload_tokenizer()
        self.format.chat.require_shown(source.chat.get("system_prompt"))

    @property
    def settings(self) -> tuple[str, ...]:
        """The keys of `model` that this model obeys."""
        return ()

    @property
    def takes_videos(self) -> bool:
        return False

    @property
    def media_ids(self) -> frozenset[int]:
        """The tokens that stand for a part of an image or a video."""
        return frozenset()

    @property
    def token_side(self) -> int:
        """The width in pixels that one image token covers."""
        return 16

    @property
    def box_convention(self) -> BoxConvention | None:
        """How the family writes boxes, if it was trained to."""
        return None

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Put the image settings into the processor itself, so that an export keeps them."""

    def reading(self, features: Features | None) -> Self:
        """A copy whose packs hold an image's stored features, where it has any, and no pixels."""
        reading = copy(self)
        reading.features = features
        return reading

    def keeping(self, tokens: Sequence[str]) -> Self:
        """A copy in which these special tokens stay tokens in a row's text."""
        keeping = copy(self)
        keeping.format = replace(self.format, chat=self.format.chat.keeping(tokens))
        return keeping

    def reload_tokenizer(self) -> None:
        """Call this after adding tokens to `tokenizer`."""
        own = self.tokenizer.chat_template and self.tokenizer.get_chat_template()
        template = chosen_template(own or plain_causal_template(), self._chat_settings)
        chat = Chat(self.tokenizer, template)
        self.format = ConversationFormat(chat, adds_start_token=False)

    def add_tokens(self, texts: Sequence[str], special: bool = True) -> list[AddedToken]:
        """Make each text one token. Returns those that the tokenizer lacked."""
        tokenizer = self.tokenizer
        known = tokenizer.get_added_vocab() if special else tokenizer.get_vocab()
        lacking = {
            text: tokenizer.encode(text, add_special_tokens=False)
            for text in texts
            if text not in known
        }
        tokenizer.add_tokens(list(texts if special else lacking), special_tokens=special)
        self.reload_tokenizer()
        return [
            AddedToken(
                text=text,
                id=tokenizer.convert_tokens_to_ids(text),
                spelling=spelling,
                special=special,
            )
            for text, spelling in lacking.items()
        ]

    def image_reader(self, data: Data) -> ImageReader:
        prefixes = tuple(data.image_prefix)
        return ImageReader(data.image_root, data.allow_urls, 2 * self.token_side, prefixes)

    def encode(
        self, turns: Sequence[Turn], images: Sequence[StoredImage], generation_prompt: bool = False
    ) -> Conversation:
        return self.format.encode(turns, [], generation_prompt)

    def stock_inputs(self, text: str, media: Sequence[StoredImage]) -> dict[str, Any]:
        """What transformers alone makes of one rendered conversation."""
        options = {"add_special_tokens": False, "return_token_type_ids": False}
        return dict(self.tokenizer([text], return_tensors="pt", **options))

    def collate(self, sequences: Sequences, media: MediaByRow, prompts: bool = False) -> Pack:
        """No sequences give a filler. `prompts` are to be continued, and other rows scored."""
        pack = self.pack(sequences, [own for row in media for own in row])
        if not sequences:
            return pack
        # A row's images stand together for a number that no token has.
        seen: dict[tuple[str, ...], int] = {}
        numbers = [seen.setdefault(tuple(map(image_key, row)), -1 - len(seen)) for row in media]
        identities, places = pack.input_ids.numpy().copy(), pack.image_places.numpy()
        identities[places] = np.repeat(numbers, pack.lengths)[places]
        return replace(pack, identities=identities)

    def prompts(self, rows: Sequence[Example], count: int = 1, within: Pack | None = None) -> Pack:
        """The rows' `prompt_ids` and `images`, for `count` answers to each.

        The rows of `within`, which a model has `embedded`, begin with them and lend their images.
        """
        ids, media = ([row[name] for row in rows] for name in ("prompt_ids", "images"))
        if isinstance(within, PackedRows):
            return within.beginnings([*map(len, ids)] or within.lengths)
        return self.collate(ids, media, prompts=True)

    def replies(self, rows: Sequence[Example], targets: bool) -> ReplyPack:
        """Each row's `target_ids`, if they are wanted, and `answer_ids`. No rows give a filler."""
        prompts = self.prompts(rows)
        assert isinstance(prompts, PackedRows)
        return ReplyPack.behind(prompts, replies_of(rows, targets))

    def reply_room(self, prompt_length: int, pack_tokens: int) -> int:
        """How many tokens of replies may share one copy of their prompt in a pack."""
        return pack_tokens - prompt_length

    def pack(self, sequences: Sequences, images: Sequence[StoredImage]) -> PackedRows:
        """`images` are all the sequences', in order. No sequences give a short filler."""
        arrays = [
            np.asarray(ids, dtype=np.int64) for ids in sequences or [[self.format.end_id] * 2]
        ]
        input_ids = np.concatenate(arrays)
        return PackedRows(
            input_ids=torch.from_numpy(input_ids),
            positions=torch.from_numpy(self.positions(arrays, images)),
            lengths=[len(ids) for ids in arrays],
            image_places=torch.from_numpy(np.flatnonzero(np.isin(input_ids, [*self.media_ids]))),
            pixels=None,
        )

    def positions(
        self, sequences: Sequence[np.ndarray], images: Sequence[StoredImage]
    ) -> np.ndarray:
        return np.concatenate([np.arange(len(ids)) for ids in sequences])[None]

    @property
    def stop_ids(self) -> list[int]:
        return sorted({self.format.end_id, self.tokenizer.eos_token_id} - {None})

    @property
    def padding_id(self) -> int:
        own, vocabulary = self.tokenizer.pad_token_id, self.config.get_text_config().vocab_size
        is_usable = own is not None and own < vocabulary and own not in self.media_ids
        return own if is_usable else self.format.end_id

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def as_reply(self, drawn: list[int], limit: int) -> list[int]:
        """An answer that has no stop token, as tokens to train on."""
        ids = [token for token in drawn if token not in self.media_ids]  # no image is there
        return ids if len(drawn) == limit and ids else [*ids, self.format.end_id]

    def preview(self, ids: Sequence[int], target: Sequence[bool]) -> list[tuple[str, bool]]:
        """Runs of text that are targets or are not, with each run of image tokens counted."""
        runs, media_ids = [], self.media_ids
        for (is_image, is_target), group in groupby(
            zip(ids, target, strict=True), lambda pair: (pair[0] in media_ids, bool(pair[1]))
        ):
            run = [token for token, _ in group]
            text = f"[{len(run)} image tokens]" if is_image else self.tokenizer.decode(run)
            runs.append((text, is_target))
        return runs


def replies_of(rows: Sequence[Example], targets: bool) -> Replies:
    """A filler is one row without any."""
    return [[row["target_ids"] if targets else [], *row["answer_ids"]] for row in rows] or [[]]


def length_limit(config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return limit if limit > 0 else sys.maxsize


def last_position(config: Any) -> int:
    """A table of positions ends at the model's limit. Rotary ones go on."""
    is_rotary = getattr(config.get_text_config(), "rope_parameters", None)
    return sys.maxsize if is_rotary else length_limit(config) - 1
