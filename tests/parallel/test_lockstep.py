"""Ranks that evaluate in step also leave together."""

import pytest
import torch

from fstep.distributed.world import RankError, world
from fstep.loop.lockstep import Lockstep
from tests.parallel.ranks import on_ranks


@on_ranks(2)
def test_a_stop_or_a_failing_loader_on_one_rank_reaches_the_other():
    ranks = world()
    lockstep = Lockstep(ranks, torch.device("cpu"))
    if ranks.rank:
        lockstep.stop()
    else:
        assert not lockstep.announce(0, stops=False)
    assert not list(lockstep.spare_batches())

    lockstep = Lockstep(ranks, torch.device("cpu"))
    batches = lockstep.told(1 / n for n in (2, 1 - ranks.rank))
    with pytest.raises(ZeroDivisionError if ranks.rank else RankError, match="division by zero"):
        [lockstep.announce(batch, stops=False) for batch in batches]
