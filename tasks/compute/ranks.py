"""One machine's ranks: under torchrun, or as forks of a run's only node."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from vlmcore.hardware import Hardware
from vlmflow.tasks.compute.workload import Attempt
from vlmflow.tasks.services.processes import Child, Fork, begin_child

LOOPBACK = "127.0.0.1"
RANK_LOST = (
    "a rank was killed or cut off, perhaps because its machine ran out of memory. The same command "
    "continues from the last checkpoint"
)
_LISTENER = "VLMFLOW_LISTENER"


def device_environment(hardware: Hardware, only: slice = slice(None)) -> dict[str, str]:
    """What a child needs to use all of one machine's devices, or only some."""
    gpus = hardware.gpus[only]
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(hardware.threads)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    return environment if gpus else environment | {"DS_ACCELERATOR": "cpu"}


@dataclass(frozen=True)
class Rendezvous:
    """Where the nodes' torchruns find each other, and which of them this one is."""

    address: str
    port: int
    nodes: int = 1
    index: int = 0


def listen(address: str) -> socket.socket:
    """The first node's socket. Made ahead of torchrun, it has a port that nothing else can take."""
    if _is_loopback(address):
        return socket.create_server((LOOPBACK, 0), backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", 0), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True
        )
    return socket.create_server(("", 0), backlog=4096)


class Torchrun(Child):
    """torch's elastic launcher, for the ranks of one node."""

    def __init__(
        self,
        attempt: Attempt,
        hardware: Hardware,
        rendezvous: Rendezvous,
        listener: socket.socket | None,
        log: Path,
    ) -> None:
        environment = device_environment(hardware)
        arguments = [
            *("--nnodes", rendezvous.nodes, "--node-rank", rendezvous.index),
            *("--master-addr", rendezvous.address, "--master-port", rendezvous.port),
            *("--nproc-per-node", hardware.count),
            *("--log-dir", os.devnull),  # else it leaves a temporary folder behind
            *("--module", "vlmflow.tasks.compute.rank", attempt.folder, rendezvous.nodes),
        ]
        if _is_loopback(rendezvous.address):
            arguments = ["--local-addr", LOOPBACK, *arguments]
            environment |= _on_loopback(hardware)
        descriptors = [listener.fileno()] if listener else []
        environment[_LISTENER] = f"{descriptors[0]}:{rendezvous.port}" if listener else ""
        super().__init__(__name__, arguments, log, environment, pass_fds=descriptors)

    def pause(self) -> None:
        """Have the ranks that have started save a checkpoint after this step, and stop."""
        with suppress(psutil.NoSuchProcess):
            for rank in psutil.Process(self.pid).children():
                rank.send_signal(signal.SIGUSR2)


class ForkedRanks(ExitStack):
    """Each calls `main` with the variables that torchrun would set. Rank 0 serves `listener`."""

    def __init__(
        self, main: Callable[[], None], hardware: Hardware, listener: socket.socket, log: Path
    ) -> None:
        super().__init__()
        port = listener.getsockname()[1]

        def be_rank(number: int) -> None:
            _held = None if number else _serve_rendezvous(listener.fileno(), port)
            main()

        shared = _on_loopback(hardware) | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(hardware.count))
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "False"}  # the run may be under a torchrun
        self._ranks = []
        for number in range(hardware.count):
            own = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(number))
            rank = Fork("vlmflow-rank", partial(be_rank, number), log, own)
            self._ranks.append(self.enter_context(rank))

    @property
    def status(self) -> int | None:
        """That of the first to fail, since the others would wait for it."""
        statuses = [rank.status for rank in self._ranks]
        return next(filter(None, statuses), None if None in statuses else 0)

    def pause(self) -> None:
        for rank in self._ranks:
            if rank.status is None:
                os.kill(rank.pid, signal.SIGUSR2)


def _on_loopback(hardware: Hardware) -> dict[str, str]:
    return {} if hardware.gpus else {"GLOO_SOCKET_IFNAME": "lo"}


def _serve_rendezvous(descriptor: int, port: int) -> object:
    """For as long as it is held. torch finds this server on its port, and starts no other."""
    from torch.distributed import TCPStore

    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": descriptor}
    return TCPStore(LOOPBACK, port, is_master=True, **options)  # type: ignore[arg-type]


def _is_loopback(address: str) -> bool:
    return address in (LOOPBACK, "localhost")


def _main(arguments: list[str]) -> None:
    begin_child()
    from torch.distributed import run

    # A launcher's settings would stand in for any option that is not given here.
    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    listener = os.environ.pop(_LISTENER)
    _held = listener and _serve_rendezvous(*map(int, listener.split(":")))
    run.main(arguments)


if __name__ == "__main__":
    _main(sys.argv[1:])
