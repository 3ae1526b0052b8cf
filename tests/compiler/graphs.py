"""Looking at the graphs that reach a back end."""

import contextlib
from unittest import mock

from fstep.compiler.backends.cpu.backend import ReplayBackend
from tests.support import interpret, interpreted


@contextlib.contextmanager
def interpreted_graphs():
    """Like `interpreted`, and gives a list of the graphs, which grows."""

    def keep(backend, module, context):
        graphs.append(module.graph)
        return interpret(backend, module, context)

    graphs = []
    with interpreted(), mock.patch.object(ReplayBackend, "compile", keep):
        yield graphs


def count(graph, *names):
    """How many calls of operations with these names a graph has."""
    targets = [getattr(node.target, "__name__", "") for node in graph.nodes]
    return sum(target.split(".")[0] in names for target in targets)
