"""The process in which a Prefect worker carries out one flow run."""

import os
import runpy

from vlmcore.lifeline import exit_with_owner
from vlmflow.tasks.compute.fork_server import fork_server
from vlmflow.tasks.runs.allowed import FROM_A_FORM
from vlmflow.tasks.services.environment import configure
from vlmflow.tasks.services.progress import log_to_console

if __name__ == "__main__":
    exit_with_owner(os.getppid())
    os.environ[FROM_A_FORM] = "1"
    configure()
    log_to_console()
    with fork_server():
        runpy.run_module("prefect.engine", run_name="__main__")
