"""Every recipe under faults. `make soak` runs the long form."""

from contextlib import closing
from itertools import count

import pytest
import torch

from tests.soak.subjects import settings_of
from tests.soak.trial import Trial
from tests.support.cli import write_config
from tests.support.runs import assert_same_training

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200), pytest.mark.usefixtures("used_home")]

CASES = [
    ("sweep", "single"),
    ("nightly", "single"),
    ("pipeline", "single"),
    ("monet", "single"),
    ("chair_dpo", "single"),
    ("distill", "fsdp"),
    ("dpo", "single"),
    ("grpo", "ddp"),
    ("elbo_kto", "ddp"),
    ("sft", "zero2"),
    ("elbo_kto", "single"),
]
SHORT_FORM, SHORT_FAULTS = ("nightly", "single"), 4
FAULTS_A_TRIAL = 24
RATES = ["1e-5", "1e-4", "1e-3", "1e-2"]  # four runs, so two rungs


@pytest.mark.parametrize(("recipe", "strategy"), CASES)
def test_no_fault_loses_anything(recipe, strategy, request, tmp_path, prefect_server, vlm, llada):
    total, seed = map(request.config.getoption, ("--faults", "--soak-seed"))
    if not total and (recipe, strategy) != SHORT_FORM:
        pytest.skip("only `make soak` runs it")
    wanted = -(-total // len(CASES)) or SHORT_FAULTS
    (inputs := tmp_path / "inputs").mkdir()
    models = lambda name: llada if name == "llada" else vlm(name)  # noqa: E731
    config = write_config(inputs, settings_of(recipe, inputs, models, strategy))
    rates = RATES if recipe == "sweep" else []
    with closing(Trial(tmp_path / "unbroken", config, rates, prefect_server, seed)) as trial:
        expected = trial.run(0)
    assert not trial.struck

    struck = []
    for number in count():
        shared = None if number % 2 else prefect_server
        trial = Trial(
            tmp_path / str(number), config, rates, shared, f"{seed} {recipe} {strategy} {number}"
        )
        with closing(trial):
            found = trial.run(min(FAULTS_A_TRIAL, wanted + 2))
        for weights in (found, *trial.twins):
            if trial.is_exact:
                torch.testing.assert_close(weights, expected, atol=0, rtol=0)
            else:
                assert_same_training(weights, expected, tolerance=1e-4)
        struck += trial.struck
        request.node.user_properties += [("fault", fault) for fault in trial.struck]
        if len(struck) >= wanted:
            return
