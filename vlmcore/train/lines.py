"""A training's curves as lines of text, for the terminal and for the step's log."""

from statistics import fmean

from vlmcore.data.schedule import Schedule
from vlmcore.store.journal import Entry

_LINES_A_RUN, _MOST_STEPS_APART = 50, 100


class CurveLines:
    """Takes the entries in order. A line's loss is the mean since the line before."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        self._name, self._schedule = name, schedule
        usual = min(_MOST_STEPS_APART, max(1, schedule.steps // _LINES_A_RUN))
        self._every = schedule.settings.log_every or usual
        self._losses: list[float] = []

    def of(self, entry: Entry) -> str | None:
        step, steps = entry["step"], self._schedule.steps
        head = (
            f"{self._name}: step {step}/{steps}, epoch {step / self._schedule.steps_per_epoch:.2f}"
        )
        if "eval" in entry:
            figures = (f"{name} {x:.4f}" for name, x in entry["eval"].items() if "/" not in name)
            return f"{head}, held out: {', '.join(figures)}"
        own = entry["train"]
        self._losses += [own["loss"]] if "loss" in own else []
        if not self._losses or (step % self._every and step not in (1, steps)):
            return None
        loss, self._losses = fmean(self._losses), []
        norm = f"{own['grad_norm']:.3g}" if "grad_norm" in own else "not finite"
        if "idle_share" in own and "reward" in own:  # beside which the loss says little
            head += f", reward {own['reward']:.3f}, idle groups {own['idle_share']:.0%}"
        return f"{head}, loss {loss:.4f}, rate {own['learning_rate']:.2e}, gradient norm {norm}"
