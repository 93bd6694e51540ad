import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.config.train import TrainSettings
from vlmcore.data.schedule import Schedule, shuffled


@given(st.integers(1, 50), st.integers(1, 12), st.none() | st.integers(1, 9))
def test_each_epoch_has_each_row_once(rows, batch, images):
    groups = images and np.arange(rows) % images
    schedule = Schedule(TrainSettings(global_batch=batch, epochs=2), rows, seed=1, groups=groups)
    order = [row for step in range(1, schedule.steps + 1) for row in schedule.rows_of(step)]
    assert sorted(order[:rows]) == sorted(order[rows:]) == list(range(rows))


@pytest.mark.parametrize(("questions", "batch", "images"), [(4, 4, 1), (4, 16, 4), (64, 32, 4)])
def test_an_images_rows_come_in_runs_that_leave_a_step_several_images(questions, batch, images):
    groups = np.arange(100 * questions) % 100
    schedule = Schedule(TrainSettings(global_batch=batch, epochs=2), len(groups), 1, groups=groups)
    steps = [groups[schedule.rows_of(step)] for step in range(1, schedule.steps + 1)]
    assert np.median([len(set(step)) for step in steps]) == images
    assert steps[0].tolist() != steps[schedule.steps_per_epoch].tolist()


def test_a_weighted_rows_repeats_are_not_grouped():
    weights = np.where(np.arange(1000) < 100, 3.0, 1.0)
    schedule = Schedule(TrainSettings(global_batch=64, epochs=1), 1000, 1, weights, np.arange(1000))
    steps = [schedule.rows_of(step) for step in range(1, schedule.steps + 1)]
    assert sum(len(step) - len(set(step)) for step in steps) < 30  # of 200 repeats


def test_the_order_is_pinned_and_differs_by_seed_and_epoch():
    assert shuffled(8, 42, 0).tolist() == [4, 5, 6, 7, 2, 3, 1, 0]
    assert len({tuple(shuffled(20, seed, epoch)) for seed in (1, 2) for epoch in (0, 1)}) == 4


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"epochs": 1}, 3),
        ({"epochs": 1.5}, 5),
        ({"max_steps": 7}, 7),
        ({"epochs": 2, "max_steps": 7}, 6),
    ],
)
def test_step_count(settings, steps):
    assert Schedule(TrainSettings(global_batch=4, **settings), 10, 0).steps == steps


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "constant", "warmup_ratio": 0.5}, [0.5, 1, 1, 1]),
        ({"schedule": "linear", "warmup_steps": 0}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 1}, [1, 1, 0.75, 0.25]),
        ({"warmup_steps": 4, "scale_learning_rate": "sqrt"}, [1, 2, 3, 4]),
        ({"warmup_steps": 4, "scale_learning_rate": "linear", "reference_batch": 4}, [1, 2, 3, 4]),
    ],
)
def test_learning_rates(settings, factors):
    schedule = Schedule(TrainSettings(max_steps=4, global_batch=16, **settings), 100, 0)
    assert [schedule.rate_factor(step) for step in (1, 2, 3, 4)] == pytest.approx(factors)
