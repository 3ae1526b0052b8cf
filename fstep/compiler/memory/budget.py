"""Compiling a graph together with the plan of its memory, and within a budget if there is one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fstep.compiler.backends.base import Context, Lowered
from fstep.compiler.errors import MemoryBudgetError
from fstep.compiler.memory.dataflow import bytes_at, operations_of
from fstep.compiler.memory.estimate import Estimate
from fstep.compiler.memory.lives import in_units
from fstep.compiler.memory.recomputation import recompute_to_fit
from fstep.compiler.memory.transfers import in_flight
from fstep.compiler.passes.nodes import lazy_module, symbols_of, tensors_of
from fstep.core import describe, nest
from fstep.core.state import TrainState, fields_of

_ATTEMPTS = 3  # To meet the budget with less than all the recomputation that helps.
_GROWTH = 1.5  # A graph with symbolic sizes is planned for batches so much larger than its first.


class GraphInputs:
    """The memory that a call takes before its graph runs. Make it before unused inputs are erased.

    Args:
        beside: The bytes that the caller holds meanwhile, or allocates while the arena is kept.
    """

    def __init__(self, graph: fx.Graph, beside: int = 0) -> None:
        values = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        tensors = [x for x in values if isinstance(x, Tensor)]
        self.is_on_host = all(x.is_cpu for node in graph.nodes for x in tensors_of(node))
        sizes = [x.numel() * x.itemsize for x in tensors if self.is_on_host or not x.is_cpu]
        self._fixed = sum(size for size in sizes if isinstance(size, int))
        self._varying = [size for size in sizes if not isinstance(size, int)]
        self._symbols = symbols_of(graph)
        self.hints = [symbol.node.hint for symbol in self._symbols]
        self.beside = beside

    def symbols(self, sizes: Sequence[int]) -> dict[Any, int]:
        pairs = zip(self._symbols, sizes, strict=True)
        return {x.node.expr: size for x, size in pairs if x.node.expr.is_Symbol}

    def bytes(self, sizes: Sequence[int]) -> int:
        symbols = self.symbols(sizes)
        return self._fixed + sum(bytes_at(size, symbols) or 0 for size in self._varying)


class MemoryPlan(NamedTuple):
    """The planned memory of a compiled graph. `varying` takes the values of its symbolic sizes."""

    inputs: GraphInputs
    varying: Callable[[Sequence[int]], int]
    fixed: int

    @staticmethod
    def estimated(inputs: GraphInputs, estimate: Estimate) -> "MemoryPlan":
        """For a back end that has no count of its own."""
        if inputs.hints:
            return MemoryPlan(inputs, lambda sizes: estimate.peak(inputs.symbols(sizes)), 0)
        return MemoryPlan(inputs, lambda sizes: 0, estimate.peak())  # It would keep the graph.

    def peak(self, sizes: Sequence[int]) -> int:
        """With the inputs, and what is beside them."""
        return self.inputs.bytes(sizes) + self.inputs.beside + self.fixed + self.varying(sizes)


def lower_within_budget(
    lower: Callable[[fx.GraphModule], Lowered],
    module: fx.GraphModule,
    context: Context,
    inputs: GraphInputs,
) -> tuple[Lowered, MemoryPlan]:
    """Compile a graph, with the least recomputation that `memory_budget` allows.

    The choice goes by an estimate. If the back end then needs more, it is made again for less room.
    """
    aliases, budget = context.aliases, context.options.memory_budget
    has_arena = inputs.is_on_host and "replay" not in context.options.without

    def estimated(graph: fx.Graph, *, has_arena: bool = False) -> Estimate:
        return Estimate(operations_of(graph, aliases), has_arena=has_arena)

    if budget is None:
        early = None if has_arena else estimated(module.graph)  # The CUDA back end rewrites it.
        lowered = lower(module)
        if lowered.peak is None:
            return lowered, MemoryPlan.estimated(inputs, early or estimated(module.graph))
        return lowered, MemoryPlan(inputs, lowered.peak, _scratch(module.graph))
    if not estimated(module.graph).is_bounded(inputs.symbols(inputs.hints)):
        raise MemoryBudgetError(_UNBOUNDED)
    fixed = inputs.bytes(inputs.hints) + inputs.beside
    room = (budget - fixed) / (_GROWTH if inputs.hints else 1)
    for attempt in range(_ATTEMPTS + 1):
        room = room if attempt < _ATTEMPTS else -1
        graph = fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        recompute_to_fit(graph, aliases, int(room), has_arena)
        estimate = estimated(graph, has_arena=has_arena)
        lowered = lower(lazy_module(module, graph))
        if lowered.peak is None:
            plan = MemoryPlan.estimated(inputs, estimate)
        else:
            plan = MemoryPlan(inputs, lowered.peak, _scratch(graph))
        if (peak := plan.peak(inputs.hints)) <= budget:
            return lowered, plan
        if estimate.peak() > room:
            break
        room = 0.99 * estimate.peak() * (budget - fixed) / (peak - fixed)
    largest = "".join(f"\n  {text}" for text in estimate.largest()[:5])
    raise MemoryBudgetError(
        f"This call does not fit in memory_budget={int(budget)} ({in_units(budget)}). The least "
        f"that would fit is memory_budget={peak} ({in_units(peak)}), of which the state and the "
        f"batch take {in_units(fixed - inputs.beside)}. Nothing has been run or donated. "
        f"The largest tensors at that peak are:{largest}",
        least=peak,
    )


def _scratch(graph: fx.Graph) -> int:
    """The most that a call and the transfers under way hold, which no back end sees."""
    pairs = zip(graph.nodes, in_flight(graph.nodes), strict=True)
    return max(node.meta.get("scratch", 0) + transfers.buffers for node, transfers in pairs)


def with_largest_inputs(error: MemoryBudgetError, state: TrainState, batch: Any) -> Exception:
    """The error, with the largest tensors of the call by name."""
    if error.least is None:
        return error
    leaves = nest.leaves_by_name("state.", fields_of(state)) | dict(
        nest.named_leaves(batch, "batch")
    )
    tensors = {name: x for name, x in leaves.items() if isinstance(x, Tensor)}
    names = sorted(tensors, key=lambda name: -tensors[name].numel() * tensors[name].itemsize)[:3]
    lines = "".join(f"\n  {name}, {describe(tensors[name])}" for name in names)
    return MemoryBudgetError(f"{error}\nThe largest inputs are:{lines}", error.least)


_UNBOUNDED = (
    "memory_budget cannot be kept: the size of a tensor depends on the data, and has no known "
    "limit. Pad it to a fixed size and mask, or state a limit with torch._check."
)
