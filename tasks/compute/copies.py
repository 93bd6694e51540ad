"""A launcher started this command on every node. Copy 0 runs the flow, and the rest follow it.

Each copy holds a lease in `launches/ID` for as long as it lives. The journal `steps` there names
each start of nodes, and at last how the run ended.
"""

import logging
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path

from vlmcore.config.compute import Compute
from vlmcore.config.placement import find_placement
from vlmcore.errors import InputError, RunError, describe
from vlmcore.hashing import digest
from vlmcore.store.files import entries, refresh_listing, remove
from vlmcore.store.journal import Entry, Journal
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmcore.store.runs import INTERRUPTED, Runs
from vlmflow.tasks.compute.node import start_node
from vlmflow.tasks.compute.preemption import pending_warning
from vlmflow.tasks.compute.workload import JOIN_SECONDS, POLL_SECONDS, Attempt, Workload
from vlmflow.tasks.services.deadline import Deadline

_MUST_SHARE = "All nodes must share store.path, with file locks that reach them all."

log = logging.getLogger(__name__)


class Copies:
    """The copies of one launch."""

    def __init__(self, store: Store, compute: Compute) -> None:
        self.placement = find_placement(compute)
        self.folder = store.root / "launches" / digest(self.placement.launch)[:20]
        self.steps, self.leader = Journal(self.folder / "steps"), Lease(self.folder / "leader")

    def followers(self) -> list[str]:
        """Those that live, in the launcher's order."""
        named = (path for path in entries(self.folder) if path.name.startswith("copy-"))
        return [path.name for path in named if Lease(path).is_taken()]

    def lead(self, flow: Callable[[], str]) -> str:
        remove(self.steps.path)  # an earlier launch's
        self.steps.append()
        with self.leader.acquire():
            try:
                self._wait_for_all()
                outcome: Entry = {"run": flow()}
            except BaseException as error:
                cause = describe(error) if isinstance(error, Exception) else INTERRUPTED
                outcome = {"error": cause, "bad_input": isinstance(error, InputError)}
                raise
            finally:
                self.steps.append(outcome)
        return outcome["run"]

    def follow(self) -> str:
        """Be a node of each step that names this copy. It ends as the leader's flow did."""
        index, nodes = self.placement.index, self.placement.nodes
        log.info("node %d of %d: node 0 runs the flow", index, nodes)
        name, deadline = f"copy-{index:05d}-{secrets.token_hex(4)}", Deadline(JOIN_SECONDS)
        while not self.leader.is_taken():
            if deadline.passed:
                raise RunError(f"node 0 did not appear in {self.folder}. {_MUST_SHARE}")
            time.sleep(POLL_SECONDS)
            refresh_listing(self.folder)
        with Lease(self.folder / name).acquire():
            while True:
                is_led = self.leader.is_taken()  # asked first, so that its last word is not missed
                for entry in self.steps.read_new()[-1:]:
                    if "error" in entry:
                        raise (InputError if entry["bad_input"] else RunError)(entry["error"])
                    if "run" in entry:
                        return entry["run"]
                    if name in (followers := entry["followers"]):
                        _be_node(
                            Attempt(Path(entry["start"])), followers.index(name) + 1, followers
                        )
                if not is_led:
                    raise RunError("the process that leads this run ended without warning")
                time.sleep(POLL_SECONDS)

    def _wait_for_all(self) -> None:
        log.info("waiting for %d nodes", nodes := self.placement.nodes)
        deadline = Deadline(JOIN_SECONDS)
        while (found := 1 + len(self.followers())) < nodes:
            if deadline.passed:
                raise RunError(
                    f"{found} of {nodes} nodes appeared in {self.folder}. {_MUST_SHARE} If the "
                    "launcher counts GPUs and not nodes, set compute.nodes."
                )
            time.sleep(POLL_SECONDS)


def _be_node(attempt: Attempt, index: int, followers: list[str]) -> None:
    """A copy that is warned lets its node save, and leaves. The run goes on without it."""
    with start_node(Workload.of(attempt), attempt, index, 1 + len(followers)) as node:
        try:
            while not node.has_ended(POLL_SECONDS):
                if pending_warning():
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            node.process.send_signal(signal.SIGTERM)
            node.process.wait()
            raise
    if attempt.folder.exists():
        attempt.node(index).append({"status": node.process.returncode})


def on_one_copy(store: Store, compute: Compute, flow: Callable[[], str]) -> str:
    """Call `flow`, which returns its run, once for all the copies. Each ends as that call did."""
    copies = Copies(store, compute)
    if copies.placement.kind != "copies":
        return flow()
    if copies.placement.index == 0:
        return copies.lead(flow)
    refresh_listing(Runs(store).folder(run := copies.follow()))
    return run
