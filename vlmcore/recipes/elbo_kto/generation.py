"""Generation by unmasking: blocks from left to right, and the surest tokens first."""

import math
from collections.abc import Sequence

import torch

from vlmcore.models.masked import MaskedModel, MaskedPack


@torch.no_grad()
def unmask(
    model: MaskedModel,
    prompt: Sequence[int],
    mask_id: int,
    end_id: int,
    length: int,
    block: int,
    steps: int,
) -> list[int]:
    """An answer of `length` tokens, in about `steps` passes that the blocks share."""
    ids = torch.tensor([*prompt, *[mask_id] * length, end_id])
    first, last = len(prompt), len(prompt) + length
    for start in range(first, last, block):
        masked = torch.arange(start, min(start + block, last))
        passes = min(len(masked), math.ceil(steps * len(masked) / length))
        for passes_left in range(passes, 0, -1):
            logits = model.logits(MaskedPack(ids, [len(ids)], masked, ids[masked])).float().cpu()
            logits[:, mask_id] = -torch.inf
            confidence, tokens = logits.softmax(-1).max(-1)
            order = confidence.argsort(descending=True, stable=True)
            share = math.ceil(len(masked) / passes_left)
            ids[masked[order[:share]]] = tokens[order[:share]]
            masked = masked[order[share:]]
    return ids[first:last].tolist()
