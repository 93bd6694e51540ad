"""The watchdog's clock in other processes, so that no test waits for a real stall."""

import time


class Clock:
    def __init__(self, folder):
        self._path, self._ahead = folder / "clock", 0
        self._path.touch()
        self.environment = {"VLMFLOW_TEST_CLOCK": str(self._path)}

    def advance(self, minutes):
        """The watchdog looks once a second, so it sees the time before and after."""
        time.sleep(1.5)
        self._ahead += 60 * minutes
        (draft := self._path.with_suffix(".draft")).write_text(str(self._ahead))
        draft.replace(self._path)
        time.sleep(1.5)

    def advance_until(self, condition, minutes):
        while not condition():
            self.advance(minutes)
