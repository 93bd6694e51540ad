"""Generation in which `<abs_vis_token>` starts a latent block."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vlmcore.data.boxes import needs_converting
from vlmcore.data.examples import Example
from vlmcore.data.images import StoredImage
from vlmcore.data.latent_tags import LATENT, LATENT_END, LATENT_START, MARK, without_tags
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row, images_of
from vlmcore.errors import RowError
from vlmcore.kernels.latent_visibility import Role, first_latents
from vlmcore.models.decoding.decoder import AnswerRequest, Decoder, Prefill, Slots, last_indexes
from vlmcore.models.decoding.sampling import GREEDY, Answer, Sampling
from vlmcore.models.processing.packs import Inputs, PackedRows
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.models.staged import StagedVisionModel
from vlmcore.recipes.monet.rollout import Rollout
from vlmcore.recipes.monet.structure import Structure, blocks_of
from vlmcore.recipes.monet.views import View
from vlmcore.steps.answerer import Answerer, VisionAnswerer


@dataclass(frozen=True)
class MonetPrefill(Prefill):
    """An earlier answer in a prompt may have blocks of its own."""

    roles: Tensor  # [prompts, longest], on the host
    latents: Sequence[Tensor]  # [latents, width] for each


class LatentDecoder(Decoder):
    """Within a block, each row is fed its last hidden state in place of a token.

    `swapped` holds, for each prompt, the [latents, width] to feed instead of its own. They start
    again from the first if the row uses more. A row that has opened no block when it has written
    `opens_after` tokens is made to. With `may_open` false, no row can.
    """

    model: StagedVisionModel

    def __init__(
        self,
        model: StagedVisionModel,
        view: View,
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        keeps_scores: bool = False,
        swapped: Sequence[Tensor] = (),
        opens_after: Sequence[int] = (),
        may_open: bool = True,
    ) -> None:
        super().__init__(model, view.processing.stop_ids, max_new_tokens, sampling, keeps_scores)
        self._view, self._may_open, self._opens_after = view, may_open, opens_after
        ids = view.processing.tokenizer.convert_tokens_to_ids([LATENT, LATENT_START, LATENT_END])
        self._pad, self._start, self._end = ids
        self._swapped = pad_sequence(list(swapped), True) if swapped else None
        self._counts = torch.tensor([*map(len, swapped)], device=model.device)

    @torch.no_grad()
    def roll_out(self, inputs: Inputs, structure: Structure) -> MonetPrefill:
        """As `read`, under the prompts' visibility."""
        lengths, rollout = structure.lengths, Rollout(self.model, inputs, structure)
        states = rollout.advance(dict(enumerate(lengths)))
        positions = inputs.positions.T[last_indexes(lengths, self.model.device)]
        roles = pad_sequence(list(structure.roles.split(lengths)), batch_first=True)
        latents = rollout.latents.split(structure.counts(structure.where(Role.LATENT)))
        return MonetPrefill(lengths, rollout.cache, states, positions, roles, latents)

    def read_rows(self, rows: Sequence[Example], pack: PackedRows) -> MonetPrefill:
        roles = torch.tensor([role for row in rows for role in row["prompt_roles"]])
        structure = Structure(pack.lengths, roles, blocks_of(roles), self._view.visibility)
        return self.roll_out(self.model.embed(pack), structure)

    def begin(self, requests: Sequence[AnswerRequest], rows: Tensor, capacity: int) -> Slots:
        slots, prompts = super().begin(requests, rows, capacity), requests[0].prompts
        assert isinstance(prompts, MonetPrefill)
        roles = prompts.roles[[request.prompt for request in requests]]
        roles = pad(roles, (0, capacity - roles.shape[1])).to(rows.device, non_blocking=True)
        slots.is_picture, slots.was_latent = roles == Role.QUESTION_IMAGE, roles == Role.LATENT
        slots.closed = slots.was_latent.clone()  # the latents of finished blocks
        slots.was_first = first_latents(roles)
        slots.place = torch.zeros_like(rows)  # in a block, or 0
        slots.prompt, slots.used = rows, torch.zeros_like(rows)
        due = [
            self._opens_after[request.prompt] if self._opens_after else -1 for request in requests
        ]
        slots.opens_after = torch.tensor(due).to(rows.device, non_blocking=True)
        if self.keeps_scores:
            slots.latents = slots.states.new_zeros(len(requests), capacity, slots.states.shape[1])
            for own, request in zip(slots.latents, requests, strict=True):
                earlier = prompts.latents[request.prompt]
                own[: len(earlier)] = earlier
            slots.kept = slots.was_latent.sum(1)
        return slots

    def answers_in(self, slots: Slots) -> list[Answer]:
        answers = super().answers_in(slots)
        if not self.keeps_scores:
            return answers
        counts = slots.kept.tolist()
        own = zip(answers, slots.latents[:, : max(counts)].cpu(), counts, strict=True)
        return [x._replace(latents=latents[:count].clone()) for x, latents, count in own]

    def logits(self, slots: Slots) -> Tensor:
        logits = super().logits(slots)
        if not self._may_open:
            logits[:, self._start].fill_(-torch.inf)
        return logits

    def forced(self, slots: Slots, tokens: Tensor) -> Tensor:
        if self.keeps_scores:  # here, since an answer that is cut at a latent never feeds it
            slots.latents[torch.arange(len(tokens), device=tokens.device), slots.kept] = (
                slots.states
            )
            slots.kept.add_(
                ~slots.done & (slots.place > 0) & (slots.place <= self._view.latent_size)
            )
        is_due = (slots.opens_after == slots.written) & (slots.used == 0)
        tokens = tokens.masked_fill(is_due, self._start).masked_fill(slots.place > 0, self._pad)
        return tokens.masked_fill(slots.place > self._view.latent_size, self._end)

    def fed(self, slots: Slots, embeds: Tensor) -> tuple[Tensor, Tensor | None]:
        is_end = slots.place > self._view.latent_size
        is_latent, latents = (slots.place > 0) & ~is_end, slots.states
        if self._swapped is not None:
            latents = self._swapped[slots.prompt, slots.used % self._counts[slots.prompt]]
        hidden = slots.closed.clone() if self._view.visibility.hide_latents else None
        if hiding := self._view.visibility.hide_question_images:
            reads = (slots.place == 1 if hiding == "strict" else is_latent)[:, None]
            pictures = slots.is_picture & ~reads
            if hiding == "strict":
                pictures = pictures | slots.was_first
                slots.was_first.scatter_(1, slots.cached[:, None], reads)
            hidden = pictures if hidden is None else hidden | pictures
        slots.was_latent.scatter_(1, slots.cached[:, None], is_latent[:, None])
        slots.closed.copy_(slots.was_latent.where(is_end[:, None], slots.closed))
        slots.place.copy_((slots.place + 1).where(is_latent, slots.token == self._start))
        slots.used.add_(is_latent)
        return latents.where(is_latent[:, None], embeds), hidden


@dataclass(frozen=True)
class MonetAnswerer(VisionAnswerer):
    """Its answers may open latent blocks."""

    view: View  # stage 3's

    @property
    def takes_videos(self) -> bool:
        return False

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.view.settings

    @property
    def description(self) -> dict[str, Any]:
        return super().description | self.view.sizes

    def prompt(self, row: Row, place: Place) -> Example:
        if images_of([turn for turn in row.turns if turn.role == "assistant"]):
            raise RowError("an earlier answer in its prompt has a helper image")
        if self.view.budget and needs_converting(row, self.encoder.boxes):
            raise RowError("it has boxes to convert, and Monet sizes its images by a budget")
        return super().prompt(row, place)

    under = Answerer.under

    def resized(self, images: list[StoredImage]) -> list[StoredImage]:
        budget = self.view.budget
        return budget.apply(images, [False] * len(images)) if budget else images

    def answers(self, model: StagedVisionModel, pack: PackedRows, length: int) -> list[list[int]]:
        decoder = LatentDecoder(model, self.view, length, self.sampling)
        structure = self.view.plain_structure(pack)
        return decoder.generate(decoder.roll_out(model.embed(pack), structure))

    def text(self, answer: Sequence[int]) -> str:
        return as_text(self.view.processing, answer)

    def plain(self, answer: str) -> str:
        return without_tags(answer).strip()


def as_text(processing: StagedProcessing, answer: Sequence[int]) -> str:
    """Each latent block shows as a helper image's mark."""
    tokenizer = processing.tokenizer
    start = tokenizer.convert_tokens_to_ids(LATENT_START)
    return "".join(
        MARK if is_start else tokenizer.decode(list(run), skip_special_tokens=True)
        for is_start, run in groupby(answer, lambda token: token == start)
    ).strip()


def uses_latents(processing: StagedProcessing, answer: Sequence[int]) -> bool:
    return processing.tokenizer.convert_tokens_to_ids(LATENT_START) in answer
