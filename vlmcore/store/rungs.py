"""Where a halving sweep pauses a training, and what the model scored there."""

from dataclasses import dataclass
from pathlib import Path

from vlmcore.store.checkpoints import Checkpoints
from vlmcore.store.journal import Journal

RUNGS = "rungs.jsonl"


@dataclass(frozen=True)
class Rung:
    """A step of the training whose entry is `model`, with the digest of its validation `rows`."""

    model: Path
    step: int
    rows: str

    def figures(self) -> dict[str, float] | None:
        own = (x for x in self._journal.read() if (x["step"], x["rows"]) == (self.step, self.rows))
        return next((entry["figures"] for entry in own), None)

    def note(self, figures: dict[str, float]) -> None:
        self._journal.append({"step": self.step, "rows": self.rows, "figures": figures})

    def is_reached(self) -> bool:
        """A training that passed it for another run has no figures, and cannot get them now."""
        is_past = any(saved.step > self.step for saved in Checkpoints(self.model).all())
        return is_past or self.figures() is not None

    @property
    def _journal(self) -> Journal:
        return Journal(self.model / RUNGS)
