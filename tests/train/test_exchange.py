"""What ranks send each other."""

import pickle

import numpy as np
import pytest
import torch

from vlmcore.steps.reinforce.rollouts import Sample
from vlmcore.train.ranks import from_each, own_rank


class Call:
    def __reduce__(self):
        return print, ("ran",)


def exchange():
    latents = torch.full((2, 3), 1.5, dtype=torch.bfloat16)
    sample = Sample("a" * 50 * own_rank(), [own_rank()], False, np.float32(2), latents=latents)
    found = from_each((sample, np.arange(own_rank() + 1)))
    with pytest.raises(pickle.UnpicklingError, match=r"a rank sent builtins\.print"):
        from_each(Call() if own_rank() else None)
    return [(len(x.text), x.ids, x.entropy, x.latents.sum().item(), [*y]) for x, y in found]


@pytest.mark.slow
def test_ranks_exchange_data_and_no_code(two_ranks):
    assert two_ranks.run(exchange) == [[(0, [0], 2, 9, [0]), (50, [1], 2, 9, [0, 1])]] * 2
