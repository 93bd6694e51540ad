"""The decoder with CUDA graphs against the same without, at Qwen3-VL-2B's shape.

Each of two prompts gets 8 answers of 128 tokens, none of which may stop. So few rows leave a GPU
waiting for launches, which is where a graph can pay.
"""

from functools import partial

import torch
from transformers import AutoModelForImageTextToText

from benchmarks import shapes
from benchmarks.harness import Case, Side, random_network
from vlmcore.errors import InputError
from vlmcore.models.decoding.decoder import Decoder
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.families.qwen import QwenVl
from vlmcore.models.processing.packs import PackedRows

PROMPTS, PROMPT_TOKENS, ANSWERS, NEW_TOKENS = 2, 600, 16, 128


def graphs(device: torch.device, new_tokens: int = NEW_TOKENS) -> Case:
    if device.type == "cpu":
        raise InputError("CUDA graphs need a GPU")
    config = shapes.qwen3_vl(shapes.QWEN3_VL_2B.on(device, layers=2))
    model = QwenVl(random_network(AutoModelForImageTextToText, config, device)).to(device).eval()
    ids = torch.randint(3, shapes.WORDS, [PROMPTS * PROMPT_TOKENS])
    positions = torch.arange(PROMPT_TOKENS).repeat(3, PROMPTS)
    pack = PackedRows(ids, positions, [PROMPT_TOKENS] * PROMPTS, ids[:0], None)

    @torch.no_grad()
    def write(cuda_graphs: bool) -> None:
        model.cuda_graphs, decoder = cuda_graphs, Decoder(model, [-1], new_tokens, Sampling(1.0))
        decoder.generate(decoder.read(model.embed(pack), pack.lengths), range(ANSWERS))
        assert model.cuda_graphs == cuda_graphs, "the step could not be captured"

    plain, tuned = (Side(ANSWERS, partial(write, is_on)) for is_on in (False, True))
    return Case(model.network, plain, PROMPT_TOKENS, lambda **_: tuned, gains={})
