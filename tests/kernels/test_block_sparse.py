"""The rules that FlexAttention is given, and the masked attention that is its plain twin."""

import pytest
import torch

from tests.kernels.test_monet import ROLES, ROW
from vlmcore.kernels.attention import Call
from vlmcore.kernels.block_sparse import BlockSparse
from vlmcore.kernels.branches import Branched
from vlmcore.kernels.latent_visibility import Visibility
from vlmcore.kernels.visibility import Restricted

CPU = torch.device("cpu")
KINDS = ["branched", "stage2", "every option"]


def ruled(kind, device):
    """Each pack is longer than one of FlexAttention's blocks."""
    if kind == "branched":
        return Branched([150, 2, 30, 40, 11, 1, 27, 9], [-1, -1, -1, 0, 0, 2, 2, 3], device)
    rows = [ROW * 5, "qIIqa", ROW]
    roles = torch.tensor([ROLES[letter] for row in rows for letter in row], device=device)
    groups = (roles == ROLES["a"]).cumsum(0)
    if kind == "stage2":
        rule = Visibility(helper_images_visible=False).rule(roles, groups)
    else:
        visibility = Visibility(False, True, True, "own_image", "question_text_and_latents")
        rule = visibility.rule(roles, groups, masked=roles == ROLES["I"])
    return Restricted(list(map(len, rows)), rule, device)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_and_its_gradient_equal_the_rules_dense_mask(kind):
    torch.manual_seed(0)
    attention = ruled(kind, CPU)
    rule, tokens = attention.as_rule()
    states = query, key, value = [torch.randn(tokens, 2, 8, requires_grad=True) for _ in range(3)]
    mask = rule(torch.arange(tokens)[:, None], torch.arange(tokens)[None])
    scores = (0.3 * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~mask, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    found, upstream = attention(*states, Call(0, 0.3)), torch.randn_like(expected)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, states, upstream)],
        [expected, *torch.autograd.grad(expected, states, upstream)],
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("reach", [None, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_flex_attention_equals_its_plain_twin(kind, reach):
    torch.manual_seed(0)
    plain, call = ruled(kind, CPU), Call(0, 0.3, reach)
    states = [torch.randn(plain.as_rule()[1], heads, 16) for heads in (4, 2, 2)]
    torch.testing.assert_close(BlockSparse(plain, CPU)(*states, call), plain(*states, call))
