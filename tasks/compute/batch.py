"""What a step's own Slurm job runs. It needs no other process, so it outlives its submitter.

python -m vlmflow.tasks.compute.batch WORKLOAD NODES
"""

import logging
import signal
import sys
from pathlib import Path

from vlmcore.config.placement import slurm_job
from vlmcore.store.runs import Runs
from vlmflow.tasks.compute import slurm
from vlmflow.tasks.compute.preemption import WARNINGS
from vlmflow.tasks.compute.workload import Workload
from vlmflow.tasks.services.processes import set_up_process

log = logging.getLogger("vlmflow.batch")


def main(folder: str, nodes: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)  # the nodes act on them
    set_up_process()
    workload, job = Workload(Path(folder)), str(slurm_job())
    in_use = Runs(workload.store).nodes_lease(workload.spec.record.run, shared=True)
    with in_use.acquire(), workload.owner.acquire():
        attempt = workload.new_attempt()
        srun = slurm.start_nodes(
            attempt.folder, int(nodes), bool(workload.spec.model), workload.log("job")
        )
        again = workload.must_start_again(attempt, lost_a_node=srun.wait() != 0)
    if workload.exists():
        attempt.notes.append({"again": again})
    # A job that Slurm is ending already is left to it, so a cancelled one stays cancelled.
    if again and (state := slurm.job_state(job)) and state.name == "RUNNING":
        log.warning("requeueing job %s: %s", job, slurm.requeue(job) or "done")


if __name__ == "__main__":
    main(*sys.argv[1:])
