import sys

import pytest

from tests.parallel.ranks import Ranks

if sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function)`. The processes are shared by the tests that do them no harm."""
    pools = {}

    def of(size):
        if size not in pools or not pools[size].processes:
            pools[size] = Ranks(size)
        return pools[size]

    yield of
    for pool in pools.values():
        pool.close()
