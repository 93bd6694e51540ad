"""A real Slurm of two nodes, private to the tests and on loopback."""

import getpass
import os
import secrets
import shlex
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from tests.support.cli import wait_for
from tests.support.servers import free_ports, kill_tree, program
from tests.support.watching import watch_for

NODES = ("n1", "n2")
_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
MessageTimeout=60
KillWait=60
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
PartitionName=closed Nodes=n1,n2 MaxTime=INFINITE State=DOWN
"""


class Slurm:
    def __init__(self, folder):
        self.config = folder / "slurm.conf"

    def call(self, *command, check=True):
        environment = os.environ | {"SLURM_CONF": str(self.config)}
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=environment, check=False
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def submit(self, folder, command, *options):
        """A batch job that becomes `command`. Its output goes to `out` and `err` in `folder`."""
        script = folder / "job.sh"
        script.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
        logs = [f"--output={folder}/out", f"--error={folder}/err", "--open-mode=append"]
        return self.call("sbatch", "--parsable", *logs, *options, script)

    def field(self, job, name):
        return self.call("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={name}:200")

    def queue(self):
        return self.call("squeue", "--noheader", "--format=%i").split()

    def processes(self, node, module):
        """Those of this cluster's that run `module` on `node`."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if ("-m", module) in pairwise(process.cmdline()):
                    own = process.environ()
                    if (own.get("SLURM_CONF"), own.get("SLURMD_NODENAME")) == (
                        str(self.config),
                        node,
                    ):
                        found.append(process)
        return found

    def clear(self):
        if jobs := self.queue():
            self.call("scancel", "--signal=KILL", "--full", *jobs, check=False)
            self.call("scancel", *jobs, check=False)
            watch_for(lambda: not self.queue())


@contextmanager
def running_slurm():
    munged, slurmctld, slurmd, _ = map(program, ("munged", "slurmctld", "slurmd", "sbatch"))
    if os.geteuid():
        pytest.skip("slurmd needs root")
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip(f"Slurm would listen on the address of {host}, which is not loopback")
    with ExitStack() as stack:
        # A socket's path must be short, and munge wants its folder open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        cluster, key = Slurm(folder), folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        names = {"host": host, "user": getpass.getuser(), "folder": folder}
        cluster.config.write_text(_CONFIG.format(ports=free_ports(3), **names))
        output = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            environment = os.environ | {"SLURM_CONF": str(cluster.config)}
            daemon = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
            stack.callback(kill_tree, daemon)

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        start(munged, "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start(slurmctld, "-D")
        for node in NODES:
            start(slurmd, "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--partition=main", "--states=idle", "--format=%D")
        watch_for(lambda: cluster.call(*idle, check=False) == "2")
        stack.callback(cluster.clear)
        yield cluster
