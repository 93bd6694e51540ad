"""The pretend GPU's attention kernels: the host's, behind the conditions that CUDA's have."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.pretend_gpu.log import log
from tests.support.pretend_gpu.tensors import OnGpu


def install():
    import torch.nn.attention.varlen  # which defines the operator

    for name, kernel in (
        ("aten::scaled_dot_product_attention", _sdpa),
        ("torch_attn::_varlen_attn", _varlen),
    ):
        torch.library.impl(name, "AutogradPrivateUse1", kernel)


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.device = tensor.device
        return tensor.host.detach()

    @staticmethod
    def backward(ctx, grad):
        return OnGpu(grad, ctx.device)


class _ToGpu(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, tensor, device):
        return OnGpu(tensor.detach(), device)

    @staticmethod
    def backward(_ctx, grad):
        return grad.host, None


def _launch(kernel, *tensors):
    if len({str(x.device) for x in tensors}) > 1:
        log.fault("attention mixes devices")
    log.counts.launches += 1
    hosts = [*map(_ToHost.apply, tensors)]
    found = log.graph.record(kernel, hosts, {}) if log.graph else kernel(*hosts)
    return _ToGpu.apply(found, tensors[0].device)


def _sdpa(query, key, value, mask=None, *args, **kwargs):
    def kernel(query, key, value, mask=None):
        return scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)

    return _launch(kernel, query, key, value, *([] if mask is None else [mask]))


def _varlen(
    query, key, value, offsets, _, longest, __, _causal=False, scale=None, window=None, *_a
):
    states, lengths = (query, key, value), offsets.host.diff().tolist()
    before, after = window or (-1, -1)
    conditions = {
        "half precision": {x.dtype for x in states} in ({torch.bfloat16}, {torch.float16}),
        "heads of 8 to 256 adjacent numbers": all(
            x.stride(-1) == 1 and x.shape[-1] in range(8, 257, 8) for x in states
        ),
        "offsets in int32": offsets.dtype == torch.int32,
        "offsets that cover the pack": sum(lengths) == len(query) and max(lengths) <= longest,
    }
    for need in (need for need, holds in conditions.items() if not holds):
        log.fault(f"flash attention needs {need}")

    def one(*states):
        visible = torch.ones(len(states[0]), len(states[0]), dtype=torch.bool)
        visible = visible if before < 0 else visible.triu(-before)
        visible = visible if after < 0 else visible.tril(after)
        heads = (x.transpose(0, 1)[None].float() for x in states)  # flash attention sums in float32
        found = scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        return found[0].transpose(0, 1).to(query.dtype)

    def kernel(query, key, value, _offsets):
        return torch.cat([*map(one, *(x.split(lengths) for x in (query, key, value)))])

    return _launch(kernel, *states, offsets), torch.empty(0), torch.empty(0)
