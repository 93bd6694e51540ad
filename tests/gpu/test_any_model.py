"""The general adapter and 4-bit weights on the device, in bfloat16, against float32 on the host."""

import pytest
import torch

from vlmcore.hardware import local_device
from vlmcore.models.families.registry import family_of
from vlmcore.models.processing.dummy_rows import dummy_row
from vlmcore.models.source import Source
from vlmcore.steps.imitation.objective import SftPack, score


def examples_of(processing):
    for kind in ("text", "image")[: 1 + processing.takes_images]:
        for number in (0, 1):
            turns, media = dummy_row(kind, number)
            tokens = processing.encode(turns, media)
            yield {"input_ids": tokens.ids.tolist(), "target": tokens.target, "images": media}


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"quantize": "nf4"}, marks=pytest.mark.real_gpu)]
)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "internvl", "qwen3_5", "gemma3", "mllama"])
def test_loss_and_gradient_are_those_of_the_host(tiny, kind, settings):
    if settings:
        pytest.importorskip("bitsandbytes")
    family = family_of(source := Source(folder=tiny(kind), settings=settings))
    processing, found = family.read_processing(source), []
    examples = list(examples_of(processing))
    for dtype, device in (("float32", "cpu"), ("bfloat16", local_device())):
        model = family.load(source, dtype).to(device)
        table = model.network.get_input_embeddings().weight.requires_grad_()
        (entropy := score(model, SftPack.of(processing, examples))[0]).sum().backward()
        found.append((entropy.detach().cpu(), table.grad.float().cpu().flatten()))
    torch.testing.assert_close(found[1][0], found[0][0], atol=0, rtol=0.05)
    assert torch.cosine_similarity(found[1][1], found[0][1], 0) > 0.9
    prompts = [row["input_ids"][: row["target"].argmax()] for row in examples]
    pack = processing.collate(prompts, [row["images"] for row in examples], prompts=True)
    assert len(model.answers(pack, 3, processing.stop_ids)) == len(examples)
