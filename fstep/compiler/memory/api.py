"""The planned peak of a function that is neither compiled nor run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fstep.compiler.capture.api import capture
from fstep.compiler.capture.arguments import Plan, kind_of, scan
from fstep.compiler.capture.branches import Policy
from fstep.compiler.capture.trace import Arguments
from fstep.compiler.memory.budget import GraphInputs
from fstep.compiler.memory.dataflow import operations_of
from fstep.compiler.memory.estimate import Estimate
from fstep.compiler.memory.transfers import in_flight
from fstep.compiler.passes import PASSES, chosen
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.runtime.aliasing import alias_outputs
from fstep.core import TrainState


@dataclass(frozen=True)
class PlannedPeak:
    """The bytes that a graph holds at most on one device.

    Attributes:
        total: With the inputs.
        inputs: The state, the batch and the closed-over tensors.
        largest: The other tensors at the peak, in words and the largest first.
        sent: The bytes that it sends to other ranks.
    """

    total: int
    inputs: int
    largest: Sequence[str]
    sent: int


def planned_peak(
    function: Callable[..., Any], state: TrainState, batch: Any, *, donate: bool = False
) -> PlannedPeak:
    """Trace `function(state, batch)` as one graph, and estimate its peak.

    Only the forms of the state's tensors are read, so they may be fake.
    """
    scan(batch, leaves := list[Any](), [])
    call, plan = Arguments(state, batch, {}, leaves), Plan([kind_of(leaf) for leaf in leaves])
    trace = capture(function, call, plan, set(), True, Policy(follows=True))
    graph = trace.module.graph
    aliases, inputs = AliasAnalysis(graph), GraphInputs(graph).bytes([])
    for rewrite in chosen(PASSES, frozenset()):
        rewrite(graph, aliases)
    alias_outputs(trace, aliases, donate=donate, lend=False)
    estimate = Estimate(operations_of(graph, aliases))
    sent = sum(transfers.sent for transfers in in_flight(graph.nodes))
    return PlannedPeak(inputs + estimate.peak(), inputs, estimate.largest(), sent)
