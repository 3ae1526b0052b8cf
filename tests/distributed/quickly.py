"""Runs a script without Inductor: `torchrun -m tests.distributed.quickly script.py ...`."""

import runpy
import sys
from unittest import mock

from tests.support import interpret

if __name__ == "__main__":
    sys.argv.pop(0)
    with mock.patch("fstep.compiler.executable.lower", interpret):
        runpy.run_path(sys.argv[0], run_name="__main__")
