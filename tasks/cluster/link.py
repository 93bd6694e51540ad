"""The files in the shared store through which a flow and its nodes talk.

Each file has one writer, so appends are safe on a network file system. Each side holds a lease,
whose end tells the other that it has died.
"""

from pathlib import Path

from vlmcore.store.journal import Journal
from vlmcore.store.leases import Lease

POLL_SECONDS = 0.25
BEAT_SECONDS = 10  # a host that loses power keeps its lease for a while, but stops beating
SILENCE_SECONDS = 120
JOIN_SECONDS = 1800  # for all the nodes to show up, once they are allocated


class Link:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.orders = Journal(folder / "orders.jsonl")
        self.replies = Journal(folder / "replies.jsonl")
        self.presence = Lease(folder / "alive")


def leader_of(crew: Path) -> Lease:
    return Lease(crew / ".leader")
