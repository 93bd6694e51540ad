"""The process in which a Prefect worker carries out one flow run."""

import os
import runpy

from tasks.environment import configure
from tasks.progress import log_to_console
from vlmcore.lifeline import exit_with_owner

if __name__ == "__main__":
    exit_with_owner(os.getppid())
    configure()
    log_to_console()
    runpy.run_module("prefect.engine", run_name="__main__")
