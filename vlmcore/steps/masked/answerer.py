"""Generation by unmasking: blocks from left to right, and the surest tokens first."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

import torch

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.data.examples import Example
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.errors import RowError
from vlmcore.models.decoding.sampling import GREEDY, NotFiniteError, Sampling, are_finite
from vlmcore.models.masked import MaskedModel, MaskedPack
from vlmcore.steps.answerer import Answerer, asking, before_the_answer
from vlmcore.steps.masked.encoder import MaskedEncoder
from vlmcore.store.tables import Value


@dataclass(frozen=True)
class MaskedAnswerer(Answerer):
    """A masked model fits its answer to the masks that it is given, so its room grows slowly."""

    rooms = (128, 256, 512, 1024)

    encoder: MaskedEncoder

    @classmethod
    def of(cls, encoder: MaskedEncoder, data: Data, decoding: Decoding) -> Self:
        limit = min(filter(None, (data.max_length, encoder.model_limit)))
        return cls(decoding, replace(encoder.reading(data), max_length=limit))

    @property
    def settings(self) -> dict[str, Any]:
        own = {"block": self.decoding.block, "steps": self._steps}
        if not self.decoding.max_new_tokens:
            own["data.max_length"] = self.encoder.max_length
        return super().settings | own | {"elbo_kto.mask_token_id": self.encoder.mask_id}

    @property
    def description(self) -> dict[str, Any]:
        return self.encoder.description | {"max_new_tokens": self.decoding.max_new_tokens}

    def prompt(self, row: Row, place: Place) -> Example:
        chat, limit = self.encoder.chat, self.encoder.max_length
        row.notes.update(chat.remarks(row.turns))
        ids = chat.tokenize(chat.render(before_the_answer(row.turns), True)).ids
        if len(ids) + (self.decoding.max_new_tokens or 1) >= limit:
            raise RowError(f"the prompt and answer must fit in {limit} tokens")
        return asking(row.turns, list(ids), [])

    def preview(self, ids: Sequence[int]) -> str:
        return self.encoder.chat.tokenizer.decode(ids)

    def collate(self, rows: list[Example]) -> None:
        """Each row is unmasked by itself."""

    def compute_pack(self, model: MaskedModel, rows: list[Example], collated: None) -> list[Value]:
        return [self.answer(model, row["prompt_ids"]) for row in rows]

    @property
    def _steps(self) -> int:
        """`steps` is for the first room, and a larger one takes as many for each token."""
        return (self.decoding.steps or self.decoding.length) * self.length // self.decoding.length

    def room(self, prompt_length: int) -> int:
        return min(self.length, self.encoder.max_length - prompt_length - 1)

    def answer(self, model: MaskedModel, prompt: list[int]) -> Value:
        own, chat = self.encoder, self.encoder.chat
        length = self.room(len(prompt))
        ids = unmask(
            model,
            prompt,
            own.mask_id,
            own.end_id,
            length,
            self.decoding.block,
            self._steps,
            self.sampling,
            chat.control_ids,
        )
        ids = list(takewhile(lambda token: token not in chat.control_ids, ids))
        return {"answer": chat.tokenizer.decode(ids), "cut": len(ids) == length}


@torch.no_grad()
def unmask(
    model: MaskedModel,
    prompt: Sequence[int],
    mask_id: int,
    end_id: int,
    length: int,
    block: int,
    steps: int,
    sampling: Sampling = GREEDY,
    stop_ids: Collection[int] = (),
) -> list[int]:
    """An answer of `length` tokens, in about `steps` passes that the blocks share.

    The blocks after one that has a stop token stay masked.
    """
    ids = torch.tensor([*prompt, *[mask_id] * length, end_id])
    draws = torch.Generator().manual_seed(sampling.seed)
    first, last = len(prompt), len(prompt) + length
    for start in range(first, last, block):
        masked = torch.arange(start, min(start + block, last))
        passes = min(len(masked), math.ceil(steps * len(masked) / length))
        for passes_left in range(passes, 0, -1):
            logits = model.logits(MaskedPack(ids, [len(ids)], masked, ids[masked])).float().cpu()
            if not are_finite(logits).all():
                raise NotFiniteError(0)
            logits[:, mask_id] = -torch.inf
            tokens = logits.argmax(-1, keepdim=True)
            if sampling.temperature:
                tokens = (logits / sampling.temperature).softmax(-1).multinomial(1, generator=draws)
            confidence, tokens = logits.softmax(-1).gather(1, tokens)[:, 0], tokens[:, 0]
            order = confidence.argsort(descending=True, stable=True)
            share = math.ceil(len(masked) / passes_left)
            ids[masked[order[:share]]] = tokens[order[:share]]
            masked = masked[order[share:]]
        if any(token in stop_ids for token in ids[start : min(start + block, last)].tolist()):
            break
    return ids[first:last].tolist()
