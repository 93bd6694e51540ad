"""What a check finds, and how those of several nodes or ranks become one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from vlmcore.errors import describe

State = Literal["failed", "skipped", "warning", "passed"]
_WORST_FIRST = ("failed", "skipped", "warning", "passed")


@dataclass(frozen=True)
class Finding:
    """One check's outcome, and what to do about it."""

    state: State
    detail: str
    remedy: str | None = None
    where: str | None = None  # the node or rank


SKIPPED = Finding("skipped", "an earlier check must pass first")


def passed(detail: str) -> Finding:
    return Finding("passed", detail)


def failed(detail: str, remedy: str) -> Finding:
    return Finding("failed", detail, remedy)


def attempt(check: Callable[[], Finding], remedy: str) -> Finding:
    try:
        return check()
    except Exception as error:
        return failed(describe(error).strip().splitlines()[0], remedy)


def worst(findings: Iterable[Finding]) -> Finding:
    """The first of the worst. It says where only if others fared better."""
    listed = list(findings)
    found = min(listed, key=lambda own: _WORST_FIRST.index(own.state))
    alike = [own.where or "" for own in listed if own.state == found.state]
    return replace(found, where=", ".join(alike) if len(alike) < len(listed) else None)
