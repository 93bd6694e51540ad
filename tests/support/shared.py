"""Reference values and real data that lie beside the checkout on developers' machines."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3] / "shared"


def shared(name):
    if not (ROOT / name).exists():
        pytest.skip(f"needs shared/{name} beside the checkout")
    return ROOT / name
