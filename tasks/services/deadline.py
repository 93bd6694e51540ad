"""A limit on how long to wait."""

import time


class Deadline:
    """A moment that is `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end
