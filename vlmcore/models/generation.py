"""Batched generation for vision-language models: one packed prefill, then a token a row."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from vlmcore.kernels.cache import Cache
from vlmcore.kernels.masks import splitmix_keys
from vlmcore.models.vision import Inputs, VisionModel


class Decoder:
    """Rows that grow a token at a time. `states` [rows, width] is each one's last hidden state."""

    def __init__(
        self, model: VisionModel, prompts: Inputs, lengths: Sequence[int], new_tokens: int
    ) -> None:
        self._model = model
        self._cache = Cache(lengths, new_tokens, model.device)
        last = self._cache.lengths.cumsum(0) - 1
        self.states = model.decode(prompts, self._cache.prefill(model.causal(lengths))).last[last]
        self._positions = prompts.positions[:, last]  # a prompt ends on text, so its axes agree

    def feed(self, embeds: Tensor) -> None:
        self._positions = self._positions + 1
        self.states = self._model.decode(Inputs(embeds, self._positions), self._cache.step()).last


@torch.no_grad()
def generate(
    model: VisionModel,
    prompts: Inputs,
    lengths: Sequence[int],
    stop_ids: Sequence[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    seeds: Sequence[int] = (),
) -> list[list[int]]:
    """Each row's answer, without its stop token. Greedy, or sampled from each row's own seed."""
    decoder = Decoder(model, prompts, lengths, max_new_tokens)
    stops = torch.tensor(stop_ids, device=model.device)
    finished = torch.zeros(len(lengths), dtype=torch.bool, device=model.device)
    if temperature:
        keys = np.stack([splitmix_keys(seed, max_new_tokens) for seed in seeds])
        uniform = torch.from_numpy((keys >> 11) / 2**53).to(model.device)
    tokens = []
    for step in range(max_new_tokens):
        logits = model.head(decoder.states)
        tokens.append(
            _sample(logits, temperature, uniform[:, step]) if temperature else logits.argmax(-1)
        )
        finished |= torch.isin(tokens[-1], stops)
        if step + 1 == max_new_tokens or finished.all():
            break
        decoder.feed(model.network.get_input_embeddings()(tokens[-1]))
    rows = torch.stack(tokens, 1).tolist()
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in rows]


def _sample(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """By inverting the distribution, so that a row's sample does not depend on its batch."""
    cumulative = (logits.double() / temperature).softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])[:, 0]
