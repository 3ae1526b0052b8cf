"""The slow imports, done once in the server that test processes are forked from."""

import fstep.compiler.compiled
import tests.loop.processes  # noqa: F401

fstep.Checkpointer("unused")  # It imports Orbax, and creates nothing.
