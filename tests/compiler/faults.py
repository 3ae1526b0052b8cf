"""Faults planted in the compiler, for the check against eager code to find."""

import contextlib
from unittest import mock

import torch

from fstep.compiler.backends import base
from fstep.compiler.runtime import executable
from fstep.compiler.verification import causes

aten = torch.ops.aten


@contextlib.contextmanager
def miscompiled(op, factor=1.05, applies=lambda graph: True):
    """Inside, a back end gets graphs in which this operator's result is too large."""

    def lower(backends, module, context):
        graph = module.graph
        for node in graph.find_nodes(op="call_function", target=op) if applies(graph) else ():
            with graph.inserting_after(node):
                wrong = graph.call_function(aten.mul.Tensor, (node, factor))
            wrong.meta = node.meta | {"val": node.meta["val"] * factor}
            node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)
        return base.lower(backends, module, context)

    with mock.patch.object(executable, "lower", lower), mock.patch.object(causes, "lower", lower):
        yield
