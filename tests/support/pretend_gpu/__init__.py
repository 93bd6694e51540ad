"""A pretend GPU: a device of its own kind, whose tensors keep their values on the host.

It refuses what CUDA refuses, and notes each launch and each wait. torch cannot forget a device,
so only a process of its own may call `install`.
"""

import torch

from tests.support.pretend_gpu import attention, cuda, strategies, tensors
from tests.support.pretend_gpu.log import log

__all__ = ["install", "log"]


def install(cards=1):
    cuda.install(cards)
    tensors.install()
    attention.install()
    strategies.install()
    torch.autograd.set_multithreading_enabled(False)  # it has a thread for the first card alone
