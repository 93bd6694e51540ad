"""Log-probabilities of several replies to one prompt, which passes through the model once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.kernels.branches import Branched
from vlmcore.kernels.logprobs import segment_sums
from vlmcore.kernels.reduction import Reduction
from vlmcore.kernels.visibility import Rule
from vlmcore.models.packs import Pack, VisionPack
from vlmcore.models.stages import Inputs
from vlmcore.models.text_processing import TextProcessing

Replies = Sequence[Sequence[Sequence[int]]]


@dataclass(frozen=True)
class ReplyPack:
    """Every prompt, then every reply. A row's replies are its target, then its answers.

    The stock forward pass cannot share a prompt, so there each reply has a copy before it.
    """

    pack: Pack  # where prompts are shared, its `lengths` are theirs
    counts: Tensor  # [rows, replies], the tokens of each. One that a row lacks has 0.
    before: Tensor  # [reply tokens], the index of the token whose state predicts each

    @classmethod
    def of(cls, processing: TextProcessing, examples: Sequence[Example], targets: bool) -> Self:
        """No examples give a filler, which is one row without replies."""
        replies: list[list[list[int]]] = [
            [e["target_ids"] if targets else [], *e["answer_ids"]] for e in examples
        ]
        if not processing.route.general:
            return cls.behind(prompt_pack(processing, examples), replies or [[]])
        said = [
            (e, reply) for e, own in zip(examples, replies, strict=True) for reply in own if reply
        ]
        sequences, media = [e["prompt_ids"] + x for e, x in said], [e["images"] for e, _ in said]
        ends = accumulate(map(len, sequences))
        spans = (range(end - len(x) - 1, end - 1) for end, (_, x) in zip(ends, said, strict=True))
        before = torch.tensor([place for span in spans for place in span], dtype=torch.long)
        return cls(processing.collate(sequences, media), _counts(replies or [[]]), before)

    @classmethod
    def behind(cls, prompts: VisionPack, replies: Replies) -> Self:
        ids, positions = [prompts.input_ids], [prompts.positions]
        before, start = [torch.zeros(0, dtype=torch.long)], len(prompts.input_ids)
        for end, own in zip(accumulate(prompts.lengths), replies, strict=True):
            for reply in own:
                steps = torch.arange(len(reply))
                ids.append(torch.tensor(reply, dtype=torch.long))
                # A prompt ends on text, so each rotary axis counts on from its last token.
                positions.append(prompts.positions[:, end - 1, None] + 1 + steps)
                before.append(torch.where(steps == 0, end - 1, start + steps - 1))
                start += len(reply)
        pack = replace(prompts, input_ids=torch.cat(ids), positions=torch.cat(positions, 1))
        return cls(pack, _counts(replies), torch.cat(before))

    @property
    def tokens(self) -> Tensor:
        """Of all the replies, end to end."""
        if isinstance(self.pack, VisionPack):
            return self.pack.input_ids[sum(self.pack.lengths) :]
        return self.pack.input_ids[self.before + 1]


def prompt_pack(processing: TextProcessing, examples: Sequence[Example]) -> Any:
    prompts, media = ([row[name] for row in examples] for name in ("prompt_ids", "images"))
    return processing.collate(prompts, media, prompts=True)


def log_probs(model: Any, replies: ReplyPack, inputs: Inputs | None = None) -> Tensor:
    """[rows, replies], each summed over its tokens."""
    counts = replies.counts.to(model.device, non_blocking=True)
    if model.route.general:
        by_token = model.score(replies.pack, replies.before + 1, replies.tokens).log_probs
    else:
        tokens = replies.tokens.to(model.device, non_blocking=True)
        by_token, _ = model.head(states_before(model, replies, inputs), tokens)
    return segment_sums(by_token, counts.flatten()).view_as(counts)


def at_tokens(model: Any, replies: ReplyPack, reduction: Reduction) -> Tensor:
    """[reply tokens, figures], from the logits that predict each."""
    if model.route.general:
        return model.reduce(replies.pack, replies.before + 1, reduction)
    return model.head(states_before(model, replies), reduction.to(model.device))[0]


def states_before(
    model: Any, replies: ReplyPack, inputs: Inputs | None = None, rule: Rule | None = None
) -> Tensor:
    """[reply tokens, width]: a staged model's last hidden state before each."""
    pack = replies.pack
    attention = model.ruled(Branched(pack.lengths, replies.counts.tolist(), model.device, rule))
    states = model.decode(inputs or model.embed(pack), attention).last
    return states[replies.before.to(model.device, non_blocking=True)]


def _counts(replies: Replies) -> Tensor:
    counts = torch.zeros(len(replies), max(2, *map(len, replies)), dtype=torch.long)
    for row, own in enumerate(replies):
        counts[row, : len(own)] = torch.tensor([*map(len, own)], dtype=torch.long)
    return counts
