"""A launcher that starts the same command on each node, and sets its rank."""

import os
from contextlib import ExitStack

import pytest

from tests.support.cli import steps, write_config
from tests.support.servers import free_ports
from tests.support.watching import assert_same_weights, nodes_that_computed, started

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1500)]


def test_two_copies_carry_out_one_run(tmp_path, kto, prefect_api):
    (settings, expected), store = kto, tmp_path / "store"
    changed = {"store": {"path": str(store)}, "compute": {"strategy": "fsdp"}}
    config = write_config(tmp_path, settings | changed)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1)), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        copies = [
            stack.enter_context(started(config, rank, env=os.environ | shared | {"RANK": rank}))
            for rank in "10"
        ]
        done, same = (copy.report() for copy in reversed(copies))
    assert done == same and len(list(store.glob("runs/*"))) == 1
    assert len(nodes_that_computed(steps(done)["bref"])) == 2
    assert steps(done)["train"]["compute"]["devices"] == 2
    assert_same_weights(steps(done)["train"], expected)
