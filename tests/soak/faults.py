"""The faults: what each does, and what the command must do about it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.support.cli import descendants

ON_A_DEVICE = ("precompute", "evaluate")
ANYWHERE = ("prepare", "train", "promote", *ON_A_DEVICE)
KILLED = "killed"  # a command that is killed says nothing


@dataclass(frozen=True)
class Fault:
    name: str
    kinds: tuple[str, ...]  # of the steps in which it can strike
    strike: Callable = lambda trial, process: None  # may return what undoes it
    message: str | None = None  # that the command stops with. None: it must go on.
    effect: str | None = None  # inside the process, as hooks.py has it
    needs: str | None = None
    regroups: bool = False  # rows may meet in other packs, which rounds differently
    comes_last: bool = False  # the command may go on to its end


def kill(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_command(trial, _process):
    trial.command.kill()


def kill_process(_trial, process):
    kill(process)


def kill_all(trial, _process):
    kill(trial.command, *descendants(trial.command))


def kill_own_server(trial, _process):
    kill(*descendants(trial.command, "vlmflow.tasks.services.prefect_server"))


def change_images(trial, _process):
    images = {path: path.read_bytes() for path in sorted(trial.inputs.glob("*.png"))}
    contents = list(images.values())
    for path, other in zip(images, contents[1:] + contents[:1], strict=True):
        path.write_bytes(other)
    return lambda: [path.write_bytes(content) for path, content in images.items()]


def remove_images(trial, _process):
    moved = {path: path.rename(path.with_suffix(".gone")) for path in trial.inputs.glob("*.png")}
    return lambda: [gone.rename(path) for path, gone in moved.items()]


def fill_disk(trial, _process):
    return trial.disk.fill(leave=trial.random.choice([0, 0, 4096, 65536]))


def start_twin(*overrides):
    return lambda trial, _process: trial.start_twin(overrides)


LIVE = [
    Fault("kill -9 of the command", ANYWHERE, kill_command, KILLED),
    Fault("kill -9 of every process", ANYWHERE, kill_all, KILLED),
    Fault("kill -9 of a device worker", ON_A_DEVICE, kill_process),
    Fault("kill -9 of one rank", ("train",), kill_process, "a rank was killed.*same command"),
    Fault("a full disk", ANYWHERE, fill_disk, "(No space left|GiB free).*store gc", needs="mounts"),
    Fault(
        "a store made read-only",
        ANYWHERE,
        lambda trial, _: trial.disk.make_read_only(),
        "Read-only file system.*writable",
        needs="mounts",
    ),
    *(
        Fault(
            name,
            ("train", *ON_A_DEVICE),
            strike,
            r"\.png.*(vlmflow run|data\.image_root)",  # the latter from a guard's rows
            needs="images",
            comes_last=True,
        )
        for name, strike in (("images changed", change_images), ("images removed", remove_images))
    ),
    Fault(
        "the Prefect server restarted",
        ANYWHERE,
        lambda trial, _: trial.server.restart(),
        needs="shared server",
    ),
    Fault("kill -9 of the embedded Prefect server", ANYWHERE, kill_own_server, needs="own server"),
    Fault("out of memory in precompute", ON_A_DEVICE, effect="out of memory", regroups=True),
    Fault(
        "out of memory in training",
        ("train",),
        effect="out of memory",
        message="ran out of memory.*compute.pack_tokens",
    ),
    Fault("a non-finite loss on one rank, once", ("train",), effect="nan"),
    Fault(
        "a non-finite loss on one rank, lasting",
        ("train",),
        effect="lasting nan",
        message="not finite.*learning_rate",
    ),
    *(
        Fault(f"{name} run and gc beside it", ANYWHERE, strike, regroups=True, comes_last=True)
        for name, strike in (
            ("an identical", start_twin()),
            ("an overlapping", start_twin("train.weight_decay=0.5")),
        )
    ),
]

# These strike between two commands. The next may stop once, where it meets the damage.
DAMAGED = "(damaged|checksum|removed).*([Rr]un again|vlmflow run)"
STORED = {
    "shard": [
        "tables/*/shards/[!.]*/*.arrow",
        "tables/*/shards/[!.]*/*.safetensors",
        "data/*/[!.]*/*.arrow",
    ],
    "manifest": ["*/*/manifest.json", "*/*/**/[!.]*/manifest.json", "runs/*/run.json"],
    "history": ["champions/*/history.json"],
    "checkpoint": ["models/*/checkpoints/[!.]*/*.safetensors", "models/*/model/*.safetensors"],
}


def damage(store, random):
    """Returns the fault's name, or None if there is nothing of the chosen kind yet."""
    kind = random.choice(list(STORED))
    found = [sorted(store.glob(pattern)) for pattern in STORED[kind]]
    if not any(found):
        return None
    path = random.choice(random.choice(list(filter(None, found))))
    content = bytearray(path.read_bytes())
    if not content:
        return None
    place = random.randrange(len(content))
    if random.random() < 0.5:
        os.truncate(path, place)
        return f"a truncated {kind}"
    content[place] ^= 1 << random.randrange(8)
    path.write_bytes(content)
    return f"a flipped bit in a {kind}"
