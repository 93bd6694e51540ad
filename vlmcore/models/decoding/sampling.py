"""How an answer's tokens are chosen, on any route."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlmcore.data.examples import Example, origin
from vlmcore.errors import RowError
from vlmcore.kernels.masks import splitmix_keys

if TYPE_CHECKING:
    from vlmcore.models.decoding.constraints import Constraint


class Sampling(NamedTuple):
    """How a token is drawn from its logits."""

    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    top_p: float = 1.0
    constraint: "Constraint | None" = None

    def seeds(self, rows: int) -> range:
        return range(self.seed, self.seed + rows)


GREEDY = Sampling()


class Answer(NamedTuple):
    """The tokens that a model wrote to one prompt."""

    ids: list[int]  # with its stop token, unless it was cut
    scores: Tensor | None = None  # [tokens, 2]: the log-probability and the entropy
    latents: Tensor | None = None  # [latents, width] that were fed in place of tokens
    is_finite: bool = True


class NotFiniteError(RowError):
    """`number` says which of the answers that were asked for."""

    def __init__(self, number: int) -> None:
        super().__init__("the model's answer is not finite: its logits hold NaN or infinity")
        self.number = number


def are_finite(logits: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows]. Minus infinity only rules a token out."""
    return logits.amax(-1).isfinite()


def uniforms(seeds: Iterable[int], count: int) -> Tensor:
    """[seeds, count] in float64: for each answer, the numbers that choose its tokens."""
    return torch.from_numpy((np.stack([splitmix_keys(x, count) for x in seeds]) >> 11) / 2**53)


class Prompt(NamedTuple):
    """A row to write a group of answers to."""

    row: Example  # with its `prompt_ids` and `images`
    seeds: Sequence[int]  # one for each answer
    limit: int  # in tokens


@contextmanager
def naming(rows: Sequence[Example]) -> Iterator[None]:
    """`rows` has each answer's, so that one which is not finite names its row."""
    try:
        yield
    except NotFiniteError as error:
        raise RowError(f"{origin(rows[error.number])}: {error}") from None
