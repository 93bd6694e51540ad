"""What gloo, DeepSpeed and DDP need in order to take the pretend GPU."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.pretend_gpu.cuda import KIND


def install():
    dist.Backend.default_device_backend_map[KIND] = "gloo"
    dist.Backend.backend_capability["gloo"].append(KIND)

    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.accelerator import get_accelerator

    def device_name(index=None):
        return f"{KIND}:{torch.cuda.current_device() if index is None else index}"

    vars(get_accelerator()).update(
        device_name=device_name,
        current_device_name=device_name,
        current_device=torch.cuda.current_device,
        on_accelerator=lambda tensor: tensor.device.type == KIND,
    )
    type(get_accelerator()).FloatTensor = lambda _, values: torch.FloatTensor(values).cuda()
    type(get_accelerator()).ByteTensor = lambda _, values: torch.ByteTensor(values).cuda()

    # Its search for unused weights pins memory in C++, which Python cannot provide.
    stock = DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda self, model, **_: stock(self, model)
