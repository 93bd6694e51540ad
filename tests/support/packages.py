"""The example recipe's package, as pip installs it."""

import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hard-rows"


def install_example(folder):
    """Into a folder of its own, for `PYTHONPATH`."""
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = "--no-build-isolation", "--no-deps", "--no-index", "--quiet"
    install = sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source
    subprocess.run(install, check=True)
    return folder / "site"
