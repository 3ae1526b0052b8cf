"""Runs a script without Inductor: `torchrun -m tests.parallel.quickly script.py ...`."""

import runpy
import sys

from tests import heap
from tests.support import interpreted

if __name__ == "__main__":
    sys.argv.pop(0)
    heap.freeze()
    with interpreted():
        runpy.run_path(sys.argv[0], run_name="__main__")
