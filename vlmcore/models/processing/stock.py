"""Padded batches for the stock forward pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from vlmcore.data.examples import Example
from vlmcore.data.images import StoredImage
from vlmcore.data.rows import Image, Markup, Part, Turn, Video
from vlmcore.models.processing.dummy_rows import dummy_row
from vlmcore.models.processing.expansion import padded, with_tokens
from vlmcore.models.processing.media import MediaProcessing
from vlmcore.models.processing.packs import ROWS_AT_ONCE, Batch, Pack, PaddedRows, ReplyPack
from vlmcore.models.processing.text import MediaByRow, Sequences, TextProcessing, replies_of
from vlmcore.models.route import Kind, kind_of

# How many times its tokens a batch may hold with its padding. Packed layers never see that.
_SLACK = {"packed": 4, "padded": 1.25}
_FREE_PADDING = 256


class StockProcessing(TextProcessing):
    """Rows of one kind and of like length go into one padded batch."""

    def collate(self, sequences: Sequences, media: MediaByRow, prompts: bool = False) -> PaddedRows:
        lengths, kinds = [len(ids) for ids in sequences], list(map(kind_of, media))
        batches = []
        for kind in sorted(set(kinds)):
            alike = [row for row, own in enumerate(kinds) if own == kind]
            for rows in self._cut(sorted(alike, key=lambda row: -lengths[row]), lengths, prompts):
                own = [sequences[row] for row in rows], [media[row] for row in rows]
                batches.append(
                    Batch(kind, rows, self._inputs(*own, "left" if prompts else "right"))
                )
        input_ids = np.concatenate([np.zeros(0, np.int64), *sequences], dtype=np.int64)
        return PaddedRows(torch.from_numpy(input_ids), lengths, batches)

    def prompts(self, rows: Sequence[Example], count: int = 1, within: Pack | None = None) -> Pack:
        """`generate` reads a prompt once for each of its answers."""
        return super().prompts([row for row in rows for _ in range(count)])

    def replies(self, rows: Sequence[Example], targets: bool) -> ReplyPack:
        """The stock forward pass cannot share a prompt, so each reply has a copy before it."""
        replies = replies_of(rows, targets)
        said = [(row, x) for row, own in zip(rows, replies, strict=False) for x in own if x]
        sequences = [[*row["prompt_ids"], *reply] for row, reply in said]
        pack = self.collate(sequences, [row["images"] for row, _ in said])
        return ReplyPack.at_the_ends(pack, replies)

    def reply_room(self, prompt_length: int, pack_tokens: int) -> int:
        return 0

    def filler(self, kind: Kind) -> Batch:
        """A small batch that calls the modules which rows of this kind call."""
        turns, media = dummy_row(kind)
        ids = self.encode(turns, media).ids.tolist()
        return Batch(kind, [], self._inputs([ids], [media], "right"))

    def _cut(self, rows: list[int], lengths: list[int], prompts: bool) -> Iterator[list[int]]:
        """`rows` come longest first."""
        alone = self.route.generates_alone if prompts else self.route.rows == "alone"
        batch, tokens = rows[:1], lengths[rows[0]]
        for row in rows[1:]:
            tokens += lengths[row]
            if prompts:
                is_full = len(batch) == ROWS_AT_ONCE
            else:
                room = _SLACK.get(self.route.rows, 1) * tokens + _FREE_PADDING
                is_full = lengths[batch[0]] * (len(batch) + 1) > room
            if alone or is_full:
                yield batch
                batch, tokens = [], lengths[row]
            batch.append(row)
        yield batch

    def _inputs(self, sequences: Sequences, media: MediaByRow, side: str) -> dict[str, Any]:
        found = padded(sequences, self.padding_id, side)
        return {name: torch.from_numpy(array) for name, array in found.items()}


class StockVisionProcessing(StockProcessing, MediaProcessing):
    """Such batches, with all that the stock processor adds for their images."""

    def _inputs(self, sequences: Sequences, media: MediaByRow, side: str) -> dict[str, Any]:
        """The processor adds all else that the model reads, to the tokens that were prepared."""
        texts = [self._stand_in(number, own) for number, own in enumerate(media)]
        processor = with_tokens(self.processor, sequences, self.padding_id, side)
        found = dict(processor(**self.arguments(texts, media)))
        expected = super()._inputs(sequences, media, side)["input_ids"]
        assert torch.equal(found["input_ids"], expected), "the processor changed the tokens"
        return found

    def _stand_in(self, number: int, media: Sequence[StoredImage]) -> str:
        parts: list[Part] = [Video("") if own.get("clip") else Image("") for own in media]
        skeleton = self.format.chat.skeleton([Turn("user", (*parts, Markup("text")))])
        return skeleton.replace("\ue0000\ue001", f"\ue000{number}\ue001")
