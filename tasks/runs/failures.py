"""Which rows a failed task held, in the terms of the user's files."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from vlmcore.data.examples import Example
from vlmcore.errors import VlmflowError
from vlmcore.steps.precompute import TableStep
from vlmcore.steps.recipe import Recipe
from vlmcore.store.runs import RunRecord, Runs

_LONGEST = 300


def name_failed_rows(recipe: Recipe[Any], record: RunRecord) -> None:
    """Give each failed task of the run its `origin`."""
    runs = Runs(recipe.store)
    failed = {name: task for name, task in runs.tasks(record).items() if task["state"] == "failed"}
    named = []
    for step in {name.partition("/")[0] for name in failed if "origin" not in failed[name]}:
        try:
            jobs = recipe.step(step, TableStep).tables()
        except VlmflowError:  # an earlier attempt's step, whose model is gone
            continue
        for shard in runs.shard_plan(record.run, step).read():
            if shard["name"] in failed and shard["table"] in jobs:
                rows = jobs[shard["table"]].examples.with_keys(shard["keys"])
                named.append(failed[shard["name"]] | {"origin": describe_rows(rows)})
    if named:
        runs.task_journal(record.run).append(*named)


def describe_rows(examples: Iterable[Example]) -> str:
    """As in `a.jsonl rows 11-16, 18; b.csv row 2`."""
    numbers: dict[str, set[int]] = {}
    for example in examples:
        numbers.setdefault(example["file"], set()).add(example["row"])
    text = "; ".join(
        f"{file} row{'s' * (len(rows) > 1)} {_ranges(rows)}" for file, rows in numbers.items()
    )
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST].rpartition(' ')[0]} …"


def _ranges(numbers: set[int]) -> str:
    stretches = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in stretch] for _, stretch in stretches)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
