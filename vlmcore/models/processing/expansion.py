"""A stock processor's tokens for a conversation, without showing it the row's text.

A processor writes each image's tokens into the text, and then calls its tokenizer. Here it does so
on a conversation's skeleton, with a stand-in for the tokenizer.
"""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import BatchEncoding

from vlmcore.data.chat import Chat, Rendered
from vlmcore.data.conversation import Conversation, ConversationFormat
from vlmcore.data.rows import Turn
from vlmcore.data.template_input import MARKER
from vlmcore.errors import RowError


@dataclass(frozen=True)
class Expansion:
    """A skeleton as the processor handed it to the tokenizer."""

    text: str
    add_special_tokens: bool

    @classmethod
    def of(cls, processor: Any, chat: Chat, arguments: dict[str, Any]) -> "Expansion":
        seen: list[str] = []

        def note(texts: list[str], _options: dict[str, Any]) -> None:
            seen.extend(texts)

        [ids] = _listening(processor, note)(**arguments)["input_ids"]
        for text in reversed(seen):
            for special in (False, True):
                if chat.tokenize(Rendered(text, ()), special).ids == ids.tolist():
                    return cls(text, special)
        raise RowError("the model's processor does not make its tokens from one text")

    def encode(
        self,
        format: ConversationFormat,
        turns: list[Turn],
        generation_prompt: bool,
        media_ids: Collection[int],
        last_image: int,
    ) -> Conversation:
        """Which image a token is of is not known, so all count as `last_image`'s."""
        chat = format.chat
        plain = chat.render(turns, generation_prompt)
        rendered = chat.render(turns, generation_prompt, lambda _: self.text)
        if len(rendered.spans) != len(plain.spans):
            raise RowError("the model's processor repeats a part of its text")
        tokens = chat.tokenize(rendered, self.add_special_tokens)
        found = format.labelled(turns, rendered, tokens, plain)
        starts, ends = np.array(tokens.offsets).T
        is_media = np.isin(found.ids, [*media_ids])
        for (start, end), (first, last) in zip(_gaps(rendered), _gaps(plain), strict=True):
            if rendered.text[start:end] != plain.text[first:last]:
                is_media |= (starts >= start) & (ends <= end) & ~found.target
        return replace(found, image=np.where(is_media, last_image, -1))


def with_tokens(processor: Any, sequences: Sequence[Sequence[int]], padding: int, side: str) -> Any:
    """A processor that takes a text with marker N in it to have the tokens of sequence N."""

    def answer(texts: list[str], options: dict[str, Any]) -> BatchEncoding | None:
        if not all(markers := [MARKER.search(text) for text in texts]):
            return None
        rows = [sequences[int(marker[1])] for marker in markers if marker]
        found = padded(rows, padding, side)
        if "token_type_ids" in processor.tokenizer(["a"], **options):
            found["token_type_ids"] = np.zeros_like(found["input_ids"])
        lists = {name: array.tolist() for name, array in found.items()}
        return BatchEncoding(lists, tensor_type=options.get("return_tensors"))

    return _listening(processor, answer)


def padded(sequences: Sequence[Sequence[int]], padding: int, side: str) -> dict[str, np.ndarray]:
    lengths = np.array([len(ids) for ids in sequences])
    real = np.arange(lengths.max()) < lengths[:, None]
    real = real if side == "right" else real[:, ::-1]
    ids = np.full(real.shape, padding, dtype=np.int64)
    ids[real] = np.concatenate(sequences)
    return {"input_ids": ids, "attention_mask": real.astype(np.int64)}


def _gaps(rendered: Rendered) -> list[tuple[int, int]]:
    """Where the template's own text lies."""
    edges = [0, *(at for span in rendered.spans for at in (span.start, span.end))]
    return list(zip(edges[::2], [*edges[1::2], len(rendered.text)], strict=True))


_Listener = Callable[[list[str], dict[str, Any]], BatchEncoding | None]


def _listening(processor: Any, listener: _Listener) -> Any:
    listening = copy(processor)
    listening.tokenizer = _Tokenizer(processor.tokenizer, listener)
    return listening


class _Tokenizer:
    """The real one, unless the listener answers a call itself."""

    def __init__(self, real: Any, listener: _Listener) -> None:
        self._real, self._listener = real, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __len__(self) -> int:
        return len(self._real)

    def __call__(self, text: Any, **options: Any) -> Any:
        is_batch = isinstance(text, list) and all(isinstance(own, str) for own in text)
        if is_batch and (answer := self._listener(text, options)) is not None:
            return answer
        return self._real(text, **options)
