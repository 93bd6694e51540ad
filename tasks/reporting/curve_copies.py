"""Copies of a run's curves, for TensorBoard and for Weights & Biases. MLflow stays the record."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from vlmcore.config.keys import flatten
from vlmcore.errors import DamagedError, redact
from vlmcore.store.files import read_manifest, write_manifest
from vlmcore.store.journal import Journal
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.reporting.results import flat_settings


class CurveCopy(ABC):
    """Sends each point once, as `STAGE/loss` or `STAGE/eval/loss`."""

    name: ClassVar[str]

    def __init__(self, record: RunRecord, folder: Path) -> None:
        self.record, self.folder = record, folder / self.name
        self._journals: dict[str, Journal] = {}
        self._sent: dict[str, int] = {}  # the last step, for each stage's train and eval
        with suppress(DamagedError):
            self._sent = read_manifest(self.folder / "sent.json")["steps"]

    def send(self) -> None:
        before = dict(self._sent)
        try:
            for step in (step for step in self.record.steps if step.curves):
                journal = self._journals.setdefault(step.name, Journal(Path(str(step.curves))))
                for entry in filter(step.owns, journal.read_new()):
                    self._send_entry(step.name, entry)
        except Exception:
            self._journals.clear()  # so that what was read and not sent is read again
            raise
        finally:
            if self._sent != before:
                self.flush()
                write_manifest(self.folder / "sent.json", {"steps": self._sent})

    def _send_entry(self, stage: str, entry: dict[str, Any]) -> None:
        side = "eval" if "eval" in entry else "train"
        prefix = f"{stage}/eval/" if side == "eval" else f"{stage}/"
        if entry["step"] > self._sent.get(prefix, 0):
            self.write(stage, flatten(entry[side], prefix), entry["step"], entry["time"])
            self._sent[prefix] = entry["step"]

    @abstractmethod
    def write(self, stage: str, values: dict[str, float], step: int, time: float) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Before the points count as sent."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "client" in vars(self):
            self.close()


class TensorBoard(CurveCopy):
    """Event files in the run's folder."""

    name = "tensorboard"

    @cached_property
    def client(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.folder))

    def write(self, stage: str, values: dict[str, float], step: int, time: float) -> None:
        for name, value in values.items():
            self.client.add_scalar(name, value, step, walltime=time)

    def flush(self) -> None:
        self.client.flush()

    def close(self) -> None:
        self.client.close()


class Wandb(CurveCopy):
    """A run in Weights & Biases."""

    name = "wandb"

    @cached_property
    def client(self) -> Any:
        import wandb

        record, settings = self.record, flat_settings(self.record).items()
        self.folder.mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT")
            or record.config["tracking"]["experiment"]
            or record.config["recipe"],
            id=f"{record.run[-40:]}-{record.identity[:8]}",
            name=record.run,
            resume="allow",
            reinit="create_new",
            dir=self.folder,
            config={name: redact(x) if isinstance(x, str) else x for name, x in settings},
            settings=wandb.Settings(console="off", silent=True),
        )
        for step in record.steps:  # its own step only rises, and each stage counts from 1
            run.define_metric(f"{step.name}/*", step_metric=f"{step.name}/step")
        return run

    def write(self, stage: str, values: dict[str, float], step: int, time: float) -> None:
        self.client.log(values | {f"{stage}/step": step})

    def close(self) -> None:
        self.client.finish(exit_code=int(self.record.outcome == "failed"))


def curve_copies(record: RunRecord, folder: Path) -> list[CurveCopy]:
    wanted = record.config["tracking"].get("also", ())
    return [kind(record, folder) for kind in (TensorBoard, Wandb) if kind.name in wanted]
