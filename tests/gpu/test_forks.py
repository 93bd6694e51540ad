import pytest

from tests.support import forking


@pytest.mark.real_gpu
def test_a_fork_of_a_node_can_use_the_gpu_until_the_node_starts_cuda():
    assert forking.seen("real_gpu") == "True 3\nFalse\n"
