"""The failures that a user can act on. Each is shown as one message, without a traceback."""

import re


class VlmflowError(Exception):
    """A failure whose message says all that a user needs."""

    run: str | None = None  # the run that it ended, once there is one


class InputError(VlmflowError, ValueError):
    """A bad config, data file or model folder."""


class RowError(InputError):
    """One bad row, which is set aside with this message as its reason."""


class RunError(VlmflowError):
    """A step that could not finish."""


class DamagedError(RunError):
    """A stored file that is missing or does not match its checksum."""


class ChangedError(RunError):
    """An input that is no longer what the run began with. Trying again cannot help."""


def describe(error: BaseException) -> str:
    """The message to show for any exception."""
    known = isinstance(error, VlmflowError)
    return redact(str(error) if known else f"{type(error).__name__}: {error}".removesuffix(": "))


def redact(text: str) -> str:
    """Drop the passwords and signed query strings of the addresses in `text`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]+", r"\1", text)
