import pytest

from vlmcore.config.compute import Compute
from vlmcore.errors import InputError
from vlmcore.hardware import GIB, Hardware
from vlmcore.models.base import Stack
from vlmcore.train.memory import Footprint, choose_for_training


def choose(gpus, billions, trained=1.0, **compute):
    weights = int(billions * 1e9)
    footprint = Footprint(weights, int(weights * trained), 10**9, 2, [Stack(32, 4096, 110_000)])
    hardware = Hardware(gpus, 80 * GIB, ("GPU",) * gpus)
    return choose_for_training(footprint, Compute(**compute), hardware, 4096, images=False)


@pytest.mark.parametrize(
    ("gpus", "billions", "trained", "strategy", "checkpointing"),
    [
        (1, 8, 0.01, "single", False),
        (8, 8, 0.01, "ddp", False),
        (8, 8, 1, "zero2", False),
        (8, 22, 1, "zero3", True),
    ],
)
def test_auto_picks_the_simplest_that_fits(gpus, billions, trained, strategy, checkpointing):
    choice = choose(gpus, billions, trained)
    assert (choice.compute.strategy, choice.compute.activation_checkpointing) == (
        strategy,
        checkpointing,
    )
    assert choice.fits and choice.bytes_needed < 80 * GIB and choice.why.startswith(strategy)


def test_what_cannot_fit_says_so_and_offload_helps():
    assert "may not fit" in choose(1, 8, offload=False).why
    assert choose(1, 8).fits and choose(1, 8).compute.offload and not choose(1, 1).compute.offload


def test_checkpointing_more_layers_leaves_room_for_larger_packs():
    choices = [choose(1, 25, 0.01, activation_checkpointing=x).compute for x in (False, 0.5, True)]
    assert choices[0].pack_tokens < choices[1].pack_tokens < choices[2].pack_tokens
    assert choices[1].activation_checkpointing == 0.5


def test_the_users_own_choices_stand():
    own = {"strategy": "fsdp", "pack_tokens": 777, "activation_checkpointing": True}
    assert choose(2, 1, **own).compute.model_dump(include=set(own)) == own
    with pytest.raises(InputError, match="single is for one device"):
        choose(2, 1, strategy="single")


def on_small_cards(billions, trained, count=1, **changes):
    weights = int(billions * 1e9)
    own = weights, int(weights * trained), 10**9, 2, [Stack(32, 4096, 110_000)], int(0.9 * weights)
    hardware = Hardware(count, 24 * GIB, ("GPU",) * count)
    return choose_for_training(Footprint(*own, **changes), Compute(), hardware, 4096, images=False)


@pytest.mark.parametrize(
    ("billions", "trained", "advice"),
    [
        (7, 1, "Try train.lora, or"),
        (14, 1, "Try train.lora with model.quantize: nf4, or"),
        (14, 0.01, "Try model.quantize: nf4, or"),
        (70, 0.01, "Try a lower data.max_length"),
    ],
)
def test_the_advice_is_the_least_change_that_would_fit(billions, trained, advice):
    assert advice in on_small_cards(billions, trained).why


def test_auto_never_shards_what_cannot_be():
    assert on_small_cards(14, 0.01, is_quantised=True).fits
    assert on_small_cards(70, 0.001, count=16).compute.strategy == "zero3"
    for changes in ({"is_quantised": True}, {"unshardable": "it calls only some experts"}):
        assert on_small_cards(70, 0.001, count=16, **changes).compute.strategy == "zero2"
