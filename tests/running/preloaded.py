"""The slow imports, done once in the server that test processes are forked from."""

import fstep.compiler.compiled  # noqa: F401
import tests.running.processes  # noqa: F401
from fstep.checkpoint.orbax_io import load_orbax

load_orbax()
