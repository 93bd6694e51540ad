"""The bound B: masking a row's completion, and scoring what was masked."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.data.packing import pack
from vlmcore.kernels.logprobs import segment_sums
from vlmcore.models.masked import MaskedModel
from vlmcore.precompute.computation import Computation
from vlmcore.steps.masked.draws import Draws
from vlmcore.store.tables import Value


def estimate(model: MaskedModel, draws: Draws) -> Tensor:
    """b = c * the mean log-probability of the true tokens at the masked positions: [draws]."""
    counts, lengths = (x.to(model.device, non_blocking=True) for x in (draws.counts, draws.lengths))
    return lengths * segment_sums(model.log_probs(draws.pack), counts) / counts


class Estimates(Computation):
    """Each draw's b under a frozen model, with what identifies the draw's mask."""

    name = "elbo"
    version = 1
    schema = pa.schema(
        [("b", pa.list_(pa.float32())), ("l", pa.list_(pa.int32())), ("sums", pa.list_(pa.int64()))]
    )

    def __init__(self, draws: int, mask_id: int) -> None:
        self.depth, self.mask_id = draws, mask_id

    @property
    def settings(self) -> dict[str, Any]:
        return {"elbo_kto.mask_token_id": self.mask_id}

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        wanted = [(example, draw) for example in examples for draw in range(self.depth)]
        packs = pack([example["tokens"] for example, _ in wanted], pack_tokens, model.padded)
        b, counts, sums = [], [], []
        for indexes in packs:
            draws = Draws.of([wanted[index] for index in indexes], self.mask_id)
            b.append(estimate(model, draws))  # left on the device, so the host can run ahead
            counts += draws.counts.tolist()
            sums += draws.sums
        order = np.argsort(np.concatenate(packs)).reshape(len(examples), self.depth)
        columns = {"b": torch.cat(b).cpu().numpy(), "l": np.array(counts), "sums": np.array(sums)}
        return [{name: column[row].tolist() for name, column in columns.items()} for row in order]
