import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path):
    """A copy of what the first release wrote: a finished run, a stage that stopped after step 2
    of 4 (with a learning rate of 2e-3), and a table of tensors. Never write it anew."""
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "format-1")
