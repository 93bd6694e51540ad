"""The decoder's slots, against a loop that reads the whole row again for each token."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recipes.test_dpo import with_reward
from tests.support.runs import prepared
from vlmcore.kernels.masks import splitmix_keys
from vlmcore.kernels.sampling import draw
from vlmcore.models.decoding.decoder import AnswerRequest, Decoder
from vlmcore.models.decoding.sampling import Sampling

PROMPTS = [[5, 9, 2, 70, 8], [11], [4, 4, 90, 13, 2, 7, 1, 33, 20]]
STOPS, SAMPLING, LIMIT = list(range(40, 70)), Sampling(0.8, top_p=0.9), 12


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, tiny):
    recipe = prepared(with_reward(tmp_path_factory.mktemp("decoder"), tiny("llama")))
    return recipe.family.load(recipe.source, "float32"), recipe.processing


def plain(loaded, prompt, seed, limit):
    (model, processing), ids, log_probs = loaded, [], []
    for uniform in torch.from_numpy((splitmix_keys(seed, limit) >> 11) / 2**53):
        pack = processing.pack([prompt + ids], [])
        logits = model.head(model.decode(model.embed(pack), model.causal(pack.lengths)).last[-1:])
        ids.append(draw(logits, uniform[None], 0.8, 0.9).item())
        log_probs.append((logits / 0.8).log_softmax(-1)[0, ids[-1]].item())
        if ids[-1] in STOPS:
            break
    return ids, log_probs


def answers(loaded, wanted, slots):
    """The prompts are read in two packs."""
    model, processing = loaded
    decoder = Decoder(model, STOPS, LIMIT, SAMPLING, keeps_scores=True)
    packs = [processing.pack(own, []) for own in (PROMPTS[:2], PROMPTS[2:])]
    read = [decoder.read(model.embed(pack), pack.lengths) for pack in packs]
    asks = (AnswerRequest(read[n // 2], n % 2, seed, limit) for n, seed, limit in wanted)
    return decoder.answer(asks, slots, max(map(len, PROMPTS)))


def assert_plain(loaded, wanted, found):
    for (prompt, seed, limit), answer in zip(wanted, found, strict=True):
        ids, log_probs = plain(loaded, PROMPTS[prompt], seed, limit)
        assert answer.ids == ids
        assert answer.scores[:, 0].tolist() == pytest.approx(log_probs, abs=1e-4)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99), st.integers(1, LIMIT)), max_size=8),
    st.integers(1, 9),
)
def test_an_answer_is_the_same_in_any_slot_and_company(loaded, wanted, slots):
    assert_plain(loaded, wanted, answers(loaded, wanted, slots))


def test_no_token_is_read_twice_and_no_slot_waits(loaded):
    model, sizes = loaded[0], []
    wanted = [(n % 3, n, 1 + 5 * n % LIMIT) for n in range(12)]
    with model.language_model.register_forward_hook(
        lambda _module, _args, output: sizes.append(output.last_hidden_state.shape[1])
    ):
        found = answers(loaded, wanted, slots=4)
    assert sum(sizes[:2]) == sum(map(len, PROMPTS))
    assert sum(sizes[2:]) == sum(len(answer.ids) - 1 for answer in found)
    assert sizes[2:] == sorted(sizes[2:], reverse=True) and sizes[2] == 4


def test_in_lockstep_the_model_is_called_equally_often_however_answers_end(loaded, monkeypatch):
    model, calls = loaded[0], []
    monkeypatch.setattr(model, "in_lockstep", True)
    wanted = [(0, 1, 1), (1, 2, 2), (0, 3, 3)]
    with model.head.register_forward_hook(lambda *_: calls.append(None)):
        found = answers(loaded, wanted, slots=3)
    assert len(calls) == LIMIT
    assert_plain(loaded, wanted, found)
