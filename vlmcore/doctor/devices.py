"""What each rank asks of its own device, and of its links to the others."""

import time

import torch
import torch.distributed as dist
from torch import Tensor

from vlmcore.doctor.findings import Finding, failed, passed
from vlmcore.kernels.attention import Call, Packed, has_flash

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # of a whole tensor's norm
OTHER_DEVICE = (
    "Try another build of torch or another driver. If one GPU alone is wrong, leave it out of "
    "compute.devices, and report it to the provider."
)
LINKS = (
    "Run again with NCCL_DEBUG=INFO, and read the log. Between nodes, name the network in "
    "NCCL_SOCKET_IFNAME (on CPUs, GLOO_SOCKET_IFNAME), and open its ports. Within one, try "
    "NCCL_P2P_DISABLE=1."
)
_LENGTHS, _HEADS, _SHARED_HEADS, _HEAD_SIZE = [70, 300, 1, 141], 8, 2, 64
_MESSAGE_NUMBERS, _REPEATS = {"cuda": 2**26, "cpu": 2**22}, 5
SLOW_LINK = 2e9  # bytes a second between GPUs. PCIe 3 gives about five times that.


def gap(found: Tensor, expected: Tensor) -> float:
    """Relative, and infinite for a NaN."""
    ratio = (found.cpu().double() - expected).norm() / expected.norm()
    return float(ratio.nan_to_num(torch.inf))


def check_attention(device: torch.device, dtype: torch.dtype) -> Finding:
    """The kernel that training takes, forward and backward, against its formula on the CPU."""
    generator = torch.Generator().manual_seed(0)
    heads = (_HEADS, _SHARED_HEADS, _SHARED_HEADS, _HEADS)
    *inputs, slope = (torch.randn(sum(_LENGTHS), n, _HEAD_SIZE, generator=generator) for n in heads)
    own = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
    plain = [x.detach().cpu().double().requires_grad_() for x in own]
    fused = Packed.of(_LENGTHS, causal=True, device=device)(
        own[0], own[1], own[2], Call(None, None)
    )
    results = []
    for tensors, output in ((own, fused), (plain, _by_formula(*plain))):
        gradients = torch.autograd.grad(output, tensors, slope.to(output))
        results.append(torch.cat([x.detach().flatten() for x in (output, *gradients)]))
    name = "flash attention" if has_flash(device, dtype) else "sdpa, row by row,"
    kernel, error = f"{name} in {str(dtype).removeprefix('torch.')}", gap(*results)
    if error > TOLERANCE[dtype]:
        return failed(f"{kernel} is off by {error:.1e}", OTHER_DEVICE)
    return passed(f"{kernel} is within {error:.0e} of the formula")


def _by_formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (x.repeat_interleave(_HEADS // _SHARED_HEADS, 1) for x in (key, value))
    row = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS))
    hidden = ~(row[:, None] == row).tril()
    scores = torch.einsum("qhd,khd->hqk", query, key) / _HEAD_SIZE**0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


def check_collectives(device: torch.device) -> Finding:
    """The bandwidth is nccl-tests' bus bandwidth, which does not depend on the count of ranks."""
    ranks, name = dist.get_world_size(), "NCCL" if device.type == "cuda" else "gloo"
    message = torch.full([_MESSAGE_NUMBERS[device.type]], dist.get_rank() + 1.0, device=device)
    dist.all_reduce(message)
    is_right = bool((message == ranks * (ranks + 1) / 2).all())
    started = time.perf_counter()
    for _ in range(_REPEATS):
        dist.all_reduce(message, dist.ReduceOp.MAX)
    message[0].item()  # waits for the device
    rate = _REPEATS * message.nbytes * 2 * (ranks - 1) / ranks / (time.perf_counter() - started)
    if not is_right:
        return failed(f"{name} gave a wrong sum over {ranks} ranks", LINKS)
    if ranks == 1:
        return passed(f"{name} starts, with one rank")
    detail = f"{name} sums over {ranks} ranks at {rate / 1e9:.1f} GB/s"
    if is_slow(rate, device):
        remedy = (
            "Sharded training will wait for it. See `nvidia-smi topo -m`, and whether "
            "NCCL_DEBUG=INFO shows InfiniBand between nodes. LoRA under ddp sends little."
        )
        return Finding("warning", detail, remedy)
    return passed(detail)


def is_slow(rate: float, device: torch.device) -> bool:
    return device.type == "cuda" and rate < SLOW_LINK
