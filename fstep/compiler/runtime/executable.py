"""One compiled graph, and the work of a call around it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler import barrier
from fstep.compiler.backends.base import Backend, Context, lower
from fstep.compiler.backends.cpu.backend import ReplayBackend
from fstep.compiler.backends.cuda.backend import CudaBackend
from fstep.compiler.backends.cuda.graph_pool import GraphPool
from fstep.compiler.backends.inductor.backend import InductorBackend
from fstep.compiler.capture.arguments import Kind, Plan, as_input
from fstep.compiler.capture.changes import without_unchanged
from fstep.compiler.capture.trace import FromArgument, FromOutput, StateFromOutputs, Trace
from fstep.compiler.memory.budget import GraphInputs, lower_within_budget
from fstep.compiler.options import Options
from fstep.compiler.passes import chosen
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.runtime.aliasing import alias_outputs
from fstep.compiler.runtime.donation import claim, void
from fstep.compiler.runtime.loop_bodies import compile_bodies
from fstep.compiler.runtime.paths import revocable
from fstep.compiler.size_guards import SizeGuards
from fstep.compiler.verification.properties import Properties
from fstep.compiler.verification.schedule import CheckSchedule
from fstep.core import nest
from fstep.core.layout import Layout, layout_of
from fstep.core.state import Store, TrainState
from fstep.distributed.collectives import has_collectives

Builder = Callable[[list[Any], list[Any]], Any]


BACKENDS: list[Backend] = [CudaBackend(), ReplayBackend(), InductorBackend()]


def rewrite(graph: fx.Graph, aliases: AliasAnalysis, options: Options) -> list[Backend]:
    """Run the passes of the first back end that accepts the graph. Returns all that do."""
    backends = [backend for backend in BACKENDS if backend.accepts(graph, options)]
    for each in chosen(backends[0].passes, options.without):
        each(graph, aliases)
    return backends


class Executable:
    """A compiled graph, with what gathers its inputs, donates the state and builds its result.

    Args:
        lend: Whether a result may be one of the inputs themselves, and not a copy.
        beside: See `GraphInputs`.
    """

    def __init__(
        self,
        trace: Trace,
        plan: Plan,
        beside: int,
        *,
        options: Options,
        lend: bool,
        graph_pool: GraphPool,
    ) -> None:
        graph, donate = trace.module.graph, options.donate
        aliases, inputs = AliasAnalysis(graph), GraphInputs(graph, beside)
        self.properties = Properties.of(trace, aliases)
        self.checks = CheckSchedule(verify=options.verify)
        compile = functools.partial(Executable, beside=0, lend=False, graph_pool=graph_pool)
        if bodies := compile_bodies(trace, options, compile):
            aliases = AliasAnalysis(graph)
        self._bodies = bodies
        backends = rewrite(graph, aliases, options)
        result = without_unchanged(trace.result, graph)
        outputs = list(graph.find_nodes(op="output")[0].args[0])
        self.has_collectives, self.assertions = has_collectives(graph), trace.assertions
        self._aliasing = alias_outputs(trace, aliases, donate=donate, lend=lend)
        context = Context(options, aliases, self._static_inputs(trace, plan), graph_pool)
        lowered, self.memory = lower_within_budget(
            lambda module: lower(backends, module, context), trace.module, context, inputs
        )
        self.backend, self._code, self.budget = lowered.backend, lowered.run, options.memory_budget

        if trace.path:
            reads, mutated = self._aliasing.reads, self.properties.mutated
            self._code = revocable(self._code, [i for i, at in enumerate(reads) if at in mutated])

        self.plan, self.path = plan, trace.path
        self.guards, self.writes = trace.guards, self._aliasing.writes
        self._tensors = plan.positions(Kind.TENSOR, Kind.ARRAY, Kind.FLOAT)
        self._reshaped = plan.reshaped()
        self._read = _picker(self._aliasing.reads)
        self._donates = donate and bool(trace.states)
        self._shares_leaves = lend or bool(trace.states)
        self._build = self._builder(result, outputs)
        self._repeat = lowered.repeat if self._is_in_place(result, trace) else None
        # Compiling adds guards of its own, so these are taken last.
        self._size_guards = SizeGuards.of(trace.symbols)

    def _static_inputs(self, trace: Trace, plan: Plan) -> frozenset[int]:
        """The graph's inputs that are not from the batch."""
        first = len(trace.layout.metadata)
        batch = range(first, first + len(plan.positions(Kind.TENSOR, Kind.ARRAY, Kind.FLOAT)))
        return frozenset(i for i, read in enumerate(self._aliasing.reads) if read not in batch)

    def _is_in_place(self, result: Any, trace: Trace) -> bool:
        """Whether a run leaves the inputs of the next where its own were."""
        if not (type(result) is tuple and trace.states == list(result[:1]) and self._donates):
            return False
        state, leaves = result[0], range(len(trace.layout.metadata))
        is_same = [self._aliasing.sources[position] for position in state.positions] == [*leaves]
        return is_same and state.structures == trace.layout.structures and not trace.path

    def admits(self, sizes: Sequence[int]) -> bool:
        """Whether all that the trace assumed about its symbolic sizes holds for these, and the
        budget too. If not, they get another graph, which recomputes more or raises."""
        holds = self._size_guards.hold_for(sizes)
        return holds and (self.budget is None or self.memory.peak(sizes) <= self.budget)

    def inputs(self, state: Sequence[Tensor], leaves: list[Any], extra: Sequence[Any]) -> list[Any]:
        """The trace's inputs. `extra` is the symbolic sizes and then the closed-over tensors."""
        inputs = list(state)
        for position in self._tensors:
            tensor = as_input(leaves[position])
            inputs.append(tensor.contiguous() if position in self._reshaped else tensor)
        inputs += extra
        return inputs

    def __call__(self, store: Store, leaves: list[Any], extra: Sequence[Any]) -> Any:
        inputs = self.inputs(store.flat()[0], leaves, extra)
        writes, claimed = self.writes, []
        if writes is not store.unseen and (seen := writes - store.unseen):
            claimed = claim(inputs, seen)
        barrier.progress.has_passed = False
        records_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # `no_grad` takes a few percent of a small step.
            inputs += self._code(list(self._read(inputs)))
            barrier.progress.has_passed = True
        finally:
            torch._C._set_grad_enabled(records_grad)
            if self._donates and barrier.progress.has_passed:
                store.give_up()
                void(claimed)
        if self._shares_leaves:
            store.unseen = frozenset()
        return self._build(inputs, leaves)

    def repeat(
        self,
        store: Store,
        leaves: list[Any],
        extra: Sequence[Any],
        scanned: Mapping[int, Tensor],
        length: int,
    ) -> tuple[TrainState, Any, int] | None:
        """Many calls, with no Python between them. `None` if the back end cannot do that.

        Args:
            scanned: For some positions among the leaves, a tensor of which that is the first entry.

        Returns:
            The state, the stacked outputs and the number of calls. It stops before one that raises,
            and after a moment, so that signals are heard.
        """
        if self._repeat is None:
            return None
        state = store.flat()[0]
        inputs, steps = self.inputs(state, leaves, extra), {}
        for place, position in enumerate(self._tensors, len(state)):
            if (whole := scanned.get(position)) is not None:
                if inputs[place].data_ptr() != whole.data_ptr():
                    return None
                steps[place] = whole.stride(0) * whole.itemsize
        claimed = claim(inputs, self.writes - store.unseen)
        strides = [steps.get(place, 0) for place in self._aliasing.reads]
        done = None
        try:
            outputs, done = self._repeat(list(self._read(inputs)), strides, length)
        except BaseException as error:
            if not isinstance(error, RuntimeError):  # No kernel has failed, as with Ctrl-C.
                last = Store({}, (inputs[: len(state)], store.flat()[1]))
                error.state = TrainState(last)  # type: ignore[attr-defined]
            raise
        finally:
            if done != 0:
                store.give_up()
                void(claimed)
        if not done:
            return None
        new, stacked = self._build([*inputs, *outputs], leaves)
        return new, nest.map_leaves(functools.partial(_for_each, done), stacked), done

    def _builder(self, result: Any, outputs: Sequence[Any]) -> Builder:
        """A function that makes `result` from a run's inputs and outputs, and the call's leaves."""
        sources = self._aliasing.sources
        if isinstance(result, FromArgument):
            return lambda values, leaves: leaves[result.position]
        if isinstance(result, FromOutput):
            source = sources[result.position]
            return lambda values, leaves: values[source]
        if isinstance(result, StateFromOutputs):
            return self._state_builder(result, outputs)
        if (items := nest.children(result)) is None:
            return lambda values, leaves: result
        parts = {key: self._builder(child, outputs) for key, child in items.items()}
        # Short cuts for the two containers that every step returns.
        if type(result) is tuple and len(parts) == 2:
            first, second = parts.values()
            return lambda values, leaves: (first(values, leaves), second(values, leaves))
        if type(result) is dict and all(type(child) is FromOutput for child in items.values()):
            places = [(key, sources[child.position]) for key, child in items.items()]
            return lambda values, leaves: {key: values[source] for key, source in places}
        return lambda values, leaves: nest.rebuild(
            result, {key: part(values, leaves) for key, part in parts.items()}
        )

    def _state_builder(self, state: StateFromOutputs, outputs: Sequence[Any]) -> Builder:
        sources = [self._aliasing.sources[position] for position in state.positions]
        pick, writes = _picker(sources), self._aliasing.writes
        unseen = frozenset(i for i, source in enumerate(sources) if source in writes)
        unseen = writes if unseen == writes else unseen  # The same object spares a comparison.
        shapes = [outputs[position].meta["val"].shape for position in state.positions]
        varies = any(isinstance(size, torch.SymInt) for shape in shapes for size in shape)
        layout: Layout | None = None

        def build(values: list[Any], leaves: list[Any]) -> TrainState:
            nonlocal layout
            tensors: Sequence[Tensor] = pick(values)
            if layout is None or varies:
                layout = layout_of(tensors, state.structures)
            return TrainState(Store({}, (tensors, layout), unseen))

        return build


def _for_each(count: int, output: Any) -> Any:
    """A number among a loop's outputs is the same in each iteration."""
    is_number = isinstance(output, bool | int | float)
    return torch.as_tensor(output, device="cpu").repeat(count) if is_number else output


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]
