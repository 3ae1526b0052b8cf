"""The slow imports, done once in the server that test processes are forked from."""

from tests import heap

# isort: split
import torch.distributed.tensor  # noqa: F401

import fstep.compiler.backends.cpu.link
import fstep.compiler.compiled
import tests.loop.processes
import tests.support  # noqa: F401

fstep.Checkpointer("unused")  # It imports Orbax, and creates nothing.
heap.freeze()
