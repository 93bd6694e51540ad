"""VLPO: GRPO in which a latent has a log-probability too, by its distance from the policy's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.data.examples import Example
from vlmcore.data.latent_tags import LATENT_START
from vlmcore.kernels.grpo import latent_log_probs
from vlmcore.kernels.latent_visibility import Role
from vlmcore.kernels.reduction import Reduction
from vlmcore.kernels.sampling import tempered_log_probs
from vlmcore.models.base import Model
from vlmcore.models.decoding.sampling import Answer, Prompt, Sampling
from vlmcore.models.processing.packs import ReplyPack
from vlmcore.recipes.monet.config import Vlpo
from vlmcore.recipes.monet.generation import LatentDecoder, as_text, uses_latents
from vlmcore.recipes.monet.marks import TOKENS
from vlmcore.recipes.monet.structure import blocks_of
from vlmcore.recipes.monet.views import View
from vlmcore.steps.reinforce.rollouts import Rollouts, Sample


@dataclass(frozen=True)
class LatentPack:
    """Sampled answers, with the latents that were fed in them."""

    replies: ReplyPack
    roles: Tensor  # [tokens]
    latents: Tensor | None  # [latents, width], in the pack's order


@dataclass(frozen=True)
class LatentRollouts(Rollouts):
    """The sampled latents are replayed as constants. A block's forced end is no choice."""

    method: Vlpo
    view: View

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.view.settings

    def most_bytes(self) -> int:
        """With one block, in float32."""
        width = self.processing.config.get_text_config().hidden_size
        return super().most_bytes() + 4 * width * self.view.latent_size

    def adapt(self, model: Model) -> None:
        model.tuned_tokens = self.processing.tokenizer.convert_tokens_to_ids(list(TOKENS))

    def asked(self, row: Example) -> Example:
        layout = self.view.layout(row)
        ids, roles = (x[: layout.prompt_length].tolist() for x in (layout.ids, layout.roles))
        return row | {"prompt_ids": ids, "prompt_roles": roles, "images": layout.images}

    def figures(self, samples: Sequence[Sample]) -> dict[str, float]:
        opened = [uses_latents(self.view.processing, sample.ids) for sample in samples]
        return super().figures(samples) | {"latent_share": sum(opened) / len(opened)}

    def answer_groups(
        self, model: Any, prompts: Sequence[Prompt], sampling: Sampling, compute: Compute
    ) -> list[list[Answer]]:
        limit = self.method.max_new_tokens
        decoder = LatentDecoder(model, self.view, limit, sampling, keeps_scores=True)
        return decoder.answer_groups(self.processing, prompts, compute)

    def sample(self, answer: Answer) -> Sample:
        assert answer.scores is not None and answer.latents is not None
        roles = torch.from_numpy(self._roles(answer.ids))
        is_latent, is_chosen = roles == Role.LATENT, roles != Role.LATENT_END
        # The policy that sampled a latent is at no distance from it.
        log_probs = answer.scores[:, 0].masked_fill(is_latent, 0)[is_chosen]
        return replace(
            super().sample(answer),
            text=as_text(self.view.processing, answer.ids),
            entropy=answer.scores[is_chosen & ~is_latent, 1].mean().item(),
            sampled=log_probs.tolist(),
            latents=answer.latents,
        )

    def chosen_count(self, ids: Sequence[int]) -> int:
        return int((self._roles(ids) != Role.LATENT_END).sum())

    def collate(self, chunks: Sequence[Example]) -> LatentPack:
        replies = super().collate(chunks)
        if not chunks:
            return LatentPack(replies, self.view.plain_structure(replies.pack).roles, None)
        roles, of_prompts, of_answers = [chunk["prompt_roles"] for chunk in chunks], [], []
        for chunk in chunks:
            earlier = chunk["prompt_roles"].count(Role.LATENT)
            of_prompts.append(chunk["samples"][0].latents[:earlier])
            of_answers += [sample.latents[earlier:] for sample in chunk["samples"]]
            roles += [self._roles(sample.ids) for sample in chunk["samples"]]
        joined = torch.from_numpy(np.concatenate(roles))
        return LatentPack(replies, joined, torch.cat([*of_prompts, *of_answers]))

    def log_probs(self, model: Any, collated: LatentPack) -> Tensor:
        def on_device(tensor: Tensor) -> Tensor:
            return tensor.to(model.device, non_blocking=True)

        replies, roles = collated.replies, collated.roles
        pack: Any = replies.pack
        inputs = model.embed(pack)
        latents = inputs.embeds[:0] if collated.latents is None else on_device(collated.latents)
        pads = on_device((roles == Role.LATENT).nonzero()[:, 0])
        inputs = replace(inputs, embeds=inputs.embeds.index_copy(0, pads, latents))
        rule = self.view.visibility.rule(on_device(roles), on_device(blocks_of(roles)))
        pack = replace(pack, inputs=inputs, identities=None)  # equal pads hold unequal latents
        states = model.states_before(replace(replies, pack=pack), rule)
        roles = roles[sum(replies.pack.lengths) :]
        at_text, at_latents = (
            own.nonzero()[:, 0]
            for own in ((roles != Role.LATENT) & (roles != Role.LATENT_END), roles == Role.LATENT)
        )
        tempered = partial(tempered_log_probs, temperature=self.method.temperature)
        reduction = Reduction(tempered, (on_device(replies.tokens[at_text]),))
        [of_text] = model.head(states[on_device(at_text)], reduction)
        sampled, means = latents[len(latents) - len(at_latents) :], states[on_device(at_latents)]
        found = torch.cat([of_text[:, 0], latent_log_probs(sampled, means, self.method.sigma)])
        return found[on_device(torch.cat([at_text, at_latents]).argsort())]

    @cached_property
    def _start_id(self) -> int:
        return self.processing.tokenizer.convert_tokens_to_ids(LATENT_START)

    def _roles(self, ids: Sequence[int]) -> np.ndarray:
        """By where blocks start, since the model may also write a pad or an end as text."""
        block = [Role.LATENT_START, *[Role.LATENT] * self.view.latent_size, Role.LATENT_END]
        roles = np.full(len(ids) + len(block), Role.ANSWER)
        for start in np.flatnonzero(np.array(ids) == self._start_id):
            roles[start : start + len(block)] = block
        return roles[: len(ids)]
