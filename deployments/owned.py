"""`python -m MODULE ...`, for a program that must end when `vlmflow serve` does."""

import runpy
import sys

from vlmcore.lifeline import exit_with_owner

if __name__ == "__main__":
    exit_with_owner()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
