"""Runs in this process, through the product's own executor and with no server."""

import json
import random
from unittest.mock import patch

import torch

from tests.support.models import WORDS
from vlmcore.config.evaluation import Decoding
from vlmcore.config.loading import build_config
from vlmcore.data.prepare import require_usable
from vlmcore.hardware import Hardware, local_device
from vlmcore.precompute.shards import ShardComputer
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE
from vlmcore.train.loop import Trainer
from vlmflow.tasks import executor
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.run import Run


def kto_rows(count, seed=0):
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(2, most)))

    return [
        {"prompt": f"{n} {words(8)}", "completion": words(14), "label": n % 3 > 0}
        for n in range(count)
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def kto_settings(folder, model, rows=None):
    train = write_rows(folder / "train.jsonl", kto_rows(12) if rows is None else rows)
    return {
        "recipe": "elbo_kto",
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": str(train)},
        "store": {"path": str(folder / "store")},
        "train": {"global_batch": 5, "learning_rate": 1e-3, "warmup_steps": 0},
        "elbo_kto": {"draws": 2},
    }


def start(settings, *overrides, until=None):
    """A run that is ready for the executor."""
    run = Run.start(RunInputs.of(build_config(settings, overrides), until))
    run.in_process = True
    return run


def prepared(settings, *overrides, usable=True):
    """The recipe with its rows, as `plan` has it, for a test of one step's parts."""
    inputs = RunInputs.of(build_config(settings, overrides))
    recipe, data = inputs.recipe, inputs.recipe.config.data
    recipe.prepare(inputs.files)
    if usable:
        require_usable(recipe.prepared, data)
    return recipe


def fill(recipe, step, pack_tokens=256):
    """One step's tables alone, at a chosen pack size. Returns how many rows were computed."""
    computed = 0
    for job in recipe.step(step).tables().values():
        if missing := job.missing():
            computer = ShardComputer(job, job.load(local_device()), pack_tokens)
            for keys in job.cut(missing, recipe.config.precompute):
                computer.compute(keys)
            computed += len(missing)
    return computed


def trainer(recipe, step="train", ranks=1):
    compute = recipe.step(step).choose_compute(Hardware(ranks, 2**36)).compute
    return Trainer(recipe.step(step).job(), compute, local_device())


class Outcome:
    def __init__(self, run):
        executor.carry_out(run)
        self.recipe, self.record = run.recipe, run.record
        kinds = {step.label: step.kind for step in run.recipe.all_steps}
        done = [step for step in run.record.steps if step.state in DONE]
        self.computed = {
            step.name: step.rows_computed or 0
            for step in done
            if kinds[step.name] in ("precompute", "evaluate")
        }
        self.trained = [s.name for s in done if (kinds[s.name], s.state) == ("train", "completed")]

    def weights(self, step="train"):
        return final_weights(self.recipe, step)

    def curve(self, name, step="train"):
        return curve(self.recipe, name, step)


def carry_out(settings, *overrides, until=None):
    return Outcome(start(settings, *overrides, until=until))


def keeping_moments():
    """Adam's first moment after one step is a tenth of the gradient, and a run would drop it."""
    return patch("vlmflow.tasks.runs.run.drop_optimizer_state", lambda *_: None)


def retry(store, run, *overrides, task=None):
    replayed = Run.replay(Store(store), run, task, overrides)
    replayed.in_process = True
    return Outcome(replayed)


def request_pack(recipe, request):
    """What `generate` gives the model."""
    answerer = recipe.answerer(
        recipe.config.data.model_copy(update={"max_length": 10**9}), Decoding()
    )
    return answerer.collate([request.asked_of(answerer)])


def final_weights(recipe, step="train"):
    job = recipe.step(step).job()
    last = job.checkpoints.all()[-1]
    assert last.manifest.get("is_last", last.step == job.schedule.steps)
    return dict(last.tensors())


def curve(recipe, name, step="train"):
    entries = recipe.step(step).job().curves.read()
    return [entry["train"].get(name) for entry in entries if "train" in entry]


def assert_same_training(found, expected, start=None, tolerance=2e-3):
    """Weights agree to within `tolerance` of how far training moved them from `start` (or 0).

    Adam turns a gradient that is all rounding into a whole step, so the bound is on the norm.
    """
    assert found.keys() == expected.keys()
    gap = torch.cat([(found[name] - expected[name]).flatten() for name in expected]).norm()
    moved = torch.cat([(w - (start or {}).get(n, 0)).flatten() for n, w in expected.items()]).norm()
    assert gap < tolerance * moved, f"{gap=}, {moved=}"


def starting_weights(recipe, step="train"):
    from vlmcore.models.tuning import trainable, tune

    job = recipe.step(step).job()
    model = job.load()
    job.objective.adapt(model)
    tune(model, job.settings, job.seed)
    return {name: weight.detach().float() for name, weight in trainable(model).items()}
