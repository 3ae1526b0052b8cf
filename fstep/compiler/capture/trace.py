"""Tracing a function of a state on fake tensors."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._sympy.numbers import int_oo

from fstep.compiler import barrier
from fstep.compiler.barrier import LastGradients
from fstep.compiler.capture import subclasses
from fstep.compiler.capture.arguments import Kind, Plan, as_input, sizes_of, with_leaves
from fstep.compiler.capture.bounds import Bounds
from fstep.compiler.capture.branches import AskingShapeEnv, Branches, Path, Policy
from fstep.compiler.capture.changes import as_outputs
from fstep.compiler.capture.closures import ClosureGuards
from fstep.compiler.capture.loops import Loops, Region
from fstep.compiler.capture.modes import ClosedOver, Functions, Operations, fake_like
from fstep.compiler.capture.packed import Packing
from fstep.compiler.capture.placeholders import ArrayPlaceholder, Placeholder, position_of
from fstep.compiler.capture.pooling import known_graph_counts
from fstep.compiler.capture.reachable import ReachableObjects, holds_fake
from fstep.compiler.capture.reads import Reads
from fstep.compiler.capture.real_values import RealValues
from fstep.compiler.capture.recomputation import is_tracing, within
from fstep.compiler.capture.rng import FunctionalRng
from fstep.compiler.capture.side_effects import SideEffects, side_effects_of
from fstep.compiler.capture.sources import Sources
from fstep.compiler.capture.tracer import FxTracer
from fstep.compiler.capture.transformer_encoder import padding_as_in_eager_code
from fstep.compiler.errors import Untraceable
from fstep.core import nest, patches, tracing
from fstep.core.contexts import set_variable
from fstep.core.internals import outside_dispatch_modes
from fstep.core.layout import Layout, Structures, flatten_fields, spans_of
from fstep.core.state import Store, TrainState, fields_of, store_of
from fstep.distributed.collectives import EffectToken, ordered_collectives
from fstep.step.rng import AROUND_STEPS, Key, generator_devices, traced_seeding
from fstep.step.scan_streams import around


@dataclass(frozen=True)
class Arguments:
    """The arguments of `function(state, batch, **options)`, with the leaves of the last two."""

    state: TrainState
    batch: Any
    options: dict[str, Any]
    leaves: list[Any]


class FromOutput:
    """A marker in a traced result, for the graph's output at this position."""

    def __init__(self, position: int) -> None:
        self.position = position


class FromArgument(FromOutput):
    """A marker in a traced result, for the call's leaf at this position."""


class StateFromOutputs:
    """A marker in a traced result, for a state whose leaves are these outputs of the graph."""

    def __init__(self, positions: range, structures: Structures) -> None:
        self.positions = positions
        self.structures = structures


@dataclass
class Trace:
    """A graph whose inputs are the state's leaves, the call's tensors, the symbolic sizes and the
    closed-over tensors, in that order.

    Attributes:
        result: Says how the graph's outputs make the function's result.
        assertions: What else the graph checks, in words.
        path: The line and the outcome of each branch that the graph checks.
        gradients: The names of the last backward pass's gradients, which the barrier takes first.
        backward_passes: How many there are.
        repeats_draws: Whether it draws outside of any step, and returns no state with a new key.
        has_rnn_dropout: Whether it has dropout between recurrent layers, which cuDNN would draw in
            another way.
        has_control_flow: Whether the function calls `torch.cond` or the like.
        regions: The bodies of its scans.
        written: The Python containers that the function writes into.
        warnings: What the user must be told, since the graph does not do it.
    """

    module: fx.GraphModule
    fake_mode: FakeTensorMode
    layout: Layout
    symbols: Sequence[torch.SymInt]
    guards: ClosureGuards
    result: Any
    states: list[StateFromOutputs]
    assertions: list[str]
    path: Path
    gradients: list[str]
    backward_passes: int
    repeats_draws: bool
    has_rnn_dropout: bool
    has_control_flow: bool
    regions: Sequence[Region]
    written: Sequence[Any] = ()
    warnings: Sequence[str] = ()


def trace_once(
    function: Callable[..., Any],
    call: Arguments,
    plan: Plan,
    looked_at: set[int],
    inline_draws: bool,
    policy: Policy,
    report: Callable[[SideEffects], None],
) -> Trace:
    """Trace `function`, or raise. `report` is told of its side effects in either case."""
    state_leaves, layout = store_of(call.state).flat()
    for kind in {type(leaf) for leaf in state_leaves} - {Tensor, FakeTensor}:
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Untraceable(f"the state holds a {kind.__name__}, which has no __tensor_flatten__")
    fake_mode = FakeTensorMode(shape_env=(env := AskingShapeEnv()), allow_non_fake_inputs=True)
    symbols = _symbols(fake_mode, plan)
    fakes = _fake_leaves(fake_mode, call, plan, symbols)
    with fake_mode:
        inputs: list[Any] = [*map(fake_like, state_leaves), *fakes.values(), *symbols]

    rng, bounds = FunctionalRng(generator_devices(state_leaves), inline=inline_draws), Bounds()
    closed_over: ClosedOver = {}
    real = RealValues([*state_leaves, *_real_leaves(call, plan)], closed_over)
    branches = Branches(env, real, policy, layout.spans["params"])
    operations = Operations(rng, bounds, branches, closed_over)
    packing = Packing(bounds)
    floats = [fakes[i] for i in plan.positions(Kind.FLOAT)]
    functions = Functions(floats, bounds, generator_devices(state_leaves)[-1])
    outputs: list[Any] = []
    results: list[Any] = []
    tracers: list[FxTracer] = []
    gradients = LastGradients()
    loops = Loops(bounds, gradients)
    reachable = ReachableObjects(function)
    reads = Reads(reachable)

    def flat(*_: Any) -> list[Any]:
        state = TrainState(Store({}, (inputs[: len(state_leaves)], layout)))
        batch, options = _traced_arguments(call, plan, fakes, symbols, looked_at)
        key = Key(state.rng, state.step, AROUND_STEPS)
        token = EffectToken(state.applied)
        tracers.append(tracer := FxTracer(reads, loops))
        with (
            set_variable(tracing.tracer, tracer),
            set_variable(tracing.gradient_observer, gradients.note),
            set_variable(traced_seeding, rng.seeded),
            rng.seeded(key),
            around(function, is_compiled=True),
            ordered_collectives(token),
            known_graph_counts(batch, bounds),
            branches.followed(),
            functions,
            operations,
            Sources(),
            torch.autograd.set_multithreading_enabled(False),  # `reads` sees this thread only.
            reads.recording(),
        ):
            result = function(state, batch, **options)
        results.append(as_outputs(functools.partial(_as_output, outputs), result))
        if (end := token.end()) is not None:
            outputs.append(end)  # Other ranks may need a collective that this one has no use for.
        with tracer.scope(is_update=True):
            bounds.assert_on_devices()
            awaited = gradients.before([] if loops.regions else functions.gradients)
            barrier.mark(awaited, [c.all() if c.ndim else c for c in bounds.checks])
        return outputs

    # These patches must not count as the function's side effects.
    with (
        _traceable_torch(),
        packing.patched(),
        patches.checkpoints_as_in_eager_code(is_tracing, functools.partial(within, functions)),
        patches.lengths_symbolic(FakeTensor, ArrayPlaceholder) if symbols else nullcontext(),
    ):
        try:
            with (
                fake_mode,
                enable_python_dispatcher(),
                _attention_for(state_leaves),
                _quietly(),
                _use_lazy_graph_module(True),  # Writing its code takes a tenth of the time.
            ):
                module = make_fx(flat, _allow_non_fake_inputs=True)(*inputs)
        finally:
            used = [real for real, _ in operations.closed_over.values()]
            effects = side_effects_of(
                reachable, reads, used, lambda x: tracers[0].depends_on_inputs(x)
            )
            report(effects)
    if effects.is_stateful:
        raise Untraceable(
            "the loss keeps a tensor from call to call outside the state",
            "Keep it in a buffer or in the carry.",
        )
    in_batch = ReachableObjects((call.batch, call.options)).reaches
    if any(in_batch(tensor) and not reachable.reaches(tensor) for tensor in used):
        raise Untraceable("the loss reads a tensor that is an attribute of the batch, not an item")
    branches.add_checks(module.graph)
    _lift(module, [fake for _, fake in operations.closed_over.values()])
    states = [x for _, x in nest.named_leaves(results[0]) if isinstance(x, StateFromOutputs)]
    assertions = ["the arguments of distributions"] * functions.validates
    moves_on = any(_has_new_key(state, outputs, inputs, layout) for state in states)
    return Trace(
        *(module, fake_mode, layout, symbols, ClosureGuards(used, reachable, reads)),
        *(results[0], states, assertions),
        path=tuple((branch.line, branch.outcome) for branch in branches.taken),
        gradients=gradients.names,
        backward_passes=gradients.count,
        repeats_draws=rng.has_drawn_outside_steps and not moves_on,
        has_rnn_dropout=functions.has_rnn_dropout or packing.has_dropout,
        has_control_flow=functions.has_control_flow,
        regions=loops.finish(),
    )


def _has_new_key(state: StateFromOutputs, outputs: Any, inputs: Any, layout: Layout) -> bool:
    """Whether a returned state would draw other numbers than the one that the function got."""
    spans = spans_of(state.structures)
    return any(
        outputs[state.positions[spans[name].start]] is not inputs[layout.spans[name].start]
        for name in ("rng", "step")
    )


def _symbols(fake_mode: FakeTensorMode, plan: Plan) -> list[torch.SymInt]:
    env: Any = fake_mode.shape_env
    symbols = []
    for number, size in enumerate(plan.with_maxima(plan.hints)):
        source = ConstantSource(f"size{number}")
        # sympy would take a positive symbol to be above 0, and leave no guard where code asks.
        options = {"positive": None, "do_not_specialize_zero_one": True} if plan.lists else {}
        symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC, **options)
        if plan.lists:
            env.constrain_symbol_range(symbol, 0, int_oo)
        symbols.append(env.create_symintnode(symbol, hint=size, source=source))
    members = [[symbols[number] for number in each] for each in plan.lists]
    env.maxima = list(zip(members, symbols[len(plan.hints) :], strict=True))
    return symbols


def _fake_leaves(
    fake_mode: FakeTensorMode, call: Arguments, plan: Plan, symbols: Sequence[torch.SymInt]
) -> dict[int, Tensor]:
    """A fake of its own for each input, even where two are one tensor in this call."""
    symbolic = {at: s for s, places in zip(symbols, plan.symbols, strict=False) for at in places}
    fakes = {}
    for position in plan.positions(Kind.TENSOR, Kind.ARRAY, Kind.FLOAT):
        real = as_input(call.leaves[position])
        shape: Any = [symbolic.get((position, dim), size) for dim, size in enumerate(real.shape)]
        with fake_mode:
            if position in plan.reshaped():
                fakes[position] = torch.empty(shape, dtype=real.dtype, device=real.device)
            else:
                fakes[position] = fake_like(real)
        fakes[position].requires_grad_(real.requires_grad)
    return fakes


def _real_leaves(call: Arguments, plan: Plan) -> list[Any]:
    """The call's own tensors and symbolic sizes. The symbols may be traced with other sizes."""
    sizes, tensors = sizes_of(call.leaves, plan.kinds), []
    for position in plan.positions(Kind.TENSOR, Kind.ARRAY, Kind.FLOAT):
        tensor = as_input(call.leaves[position])
        tensors.append(tensor.contiguous() if position in plan.reshaped() else tensor)
    return [*tensors, *plan.symbolic_sizes(sizes)]


def names_of(call: Arguments) -> list[str]:
    """The expression for each of the call's leaves, such as `batch['x']`."""
    positions = with_leaves((call.batch, call.options), call.leaves, itertools.count())
    return list(nest.leaves_by_name("", {"batch": positions[0], **positions[1]}))


def _traced_arguments(
    call: Arguments,
    plan: Plan,
    fakes: dict[int, Tensor],
    symbols: Sequence[Any],
    looked_at: set[int],
) -> Any:
    leaves, names = list(call.leaves), names_of(call)
    for position, fake in fakes.items():
        is_array = plan.kinds[position] is Kind.ARRAY
        leaves[position] = (
            ArrayPlaceholder(leaves[position], position, looked_at, names[position], fake)
            if is_array
            else fake
        )
        if subclasses.is_label(call.leaves[position]):
            leaves[position] = subclasses.labelled_like(fake, call.leaves[position])
    for position in plan.positions(Kind.OPAQUE):
        if isinstance(leaves[position], Tensor):
            raise Untraceable(
                f"{names[position]} is a sparse or nested tensor, or a subclass",
                "Pass its parts as plain tensors.",
            )
        leaves[position] = Placeholder(leaves[position], position, looked_at, names[position])
    for symbol, places in zip(symbols, plan.symbols, strict=False):
        for position in (position for position, dim in places if dim is None):
            leaves[position] = symbol
    return with_leaves((call.batch, call.options), call.leaves, leaves)


def _as_output(outputs: list[Any], leaf: Any) -> Any:
    if (position := position_of(leaf)) is not None:
        return FromArgument(position)
    if isinstance(leaf, TrainState):
        leaves, structures = flatten_fields(fields_of(leaf))
        outputs += leaves
        return StateFromOutputs(range(len(outputs) - len(leaves), len(outputs)), structures)
    if subclasses.is_labelled_fake(leaf):
        raise Untraceable(f"the result holds a {type(leaf).__name__}, a subclass of Tensor")
    if isinstance(leaf, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        outputs.append(leaf)
        return FromOutput(len(outputs) - 1)
    if hasattr(leaf, "__dict__") and holds_fake(vars(leaf)):
        raise Untraceable(f"the result has tensors inside a {type(leaf).__name__}")
    return leaf


def _lift(module: fx.GraphModule, fakes: Sequence[Tensor]) -> None:
    """Turn closed-over tensors, which the tracer took for constants, into inputs."""
    graph, inputs = module.graph, {}
    for number, fake in enumerate(fakes):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            inputs[id(fake)] = graph.placeholder(f"closed_over_{number}")
            inputs[id(fake)].meta["val"] = fake
    constants = {node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")}
    for node, value in constants.items():
        if id(value) in inputs:
            node.replace_all_uses_with(inputs[id(value)])
            graph.erase_node(node)
            if hasattr(module, node.target):
                delattr(module, node.target)
        elif holds_fake(value):
            raise Untraceable("the loss uses a tensor that an earlier trace left behind")
        elif not any(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users):
            raise Untraceable("the result holds a tensor from outside the state and the batch")


@contextmanager
def _traceable_torch() -> Iterator[None]:
    """oneDNN's LSTM has a workspace whose size a fake tensor cannot know, cuDNN's goes by its
    weights' addresses, and `nn.TransformerEncoder` makes nested tensors."""
    onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with (
            patches.rnn_weights_left_in_place(),
            patches.fakes_subclassed(FakeTensor, subclasses.as_subclass),
            patches.causal_masks_undetected(),
            patches.dtensor_shapes_found_within(_unrecorded),
            padding_as_in_eager_code(),
        ):
            yield
    finally:
        torch._C._set_mkldnn_enabled(onednn)


@contextmanager
def _unrecorded() -> Iterator[None]:
    """A context whose operations are on fake tensors, and no part of the trace."""
    fake_mode = detect_fake_mode() or nullcontext()
    with outside_dispatch_modes(), fake_mode:
        yield


def _attention_for(leaves: Sequence[Tensor]) -> AbstractContextManager[Any]:
    """torch 2.11 traces one result of its fused attention as fp32 where it is fp64."""
    has_fp64 = any(leaf.dtype == torch.float64 and leaf.ndim > 1 for leaf in leaves)
    is_mistraced = has_fp64 and torch.__version__ < "2.13"
    return sdpa_kernel(SDPBackend.MATH) if is_mistraced else nullcontext()


@contextmanager
def _quietly() -> Iterator[None]:
    """Dynamo stays out of a trace, also where the loss calls it: what it learnt there would break
    later calls. And a failure is told in a line, where torch would log its traceback."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            torch._dynamo.config.patch(error_on_nested_fx_trace=False),
        ):
            yield
    finally:
        logger.disabled = was_disabled
