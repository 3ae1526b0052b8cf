"""Python's branches on a tensor's value, as in `if x.isnan().any():`.

A trace takes the side that the real call takes, and its graph checks the conditions before it
writes anything. A call that goes another way raises `OtherPath`, and needs another graph.

torch makes a symbol of each number that it reads off a fake tensor, and asks its `ShapeEnv` when
Python needs the value. So one hook there sees `if`, `assert`, `while` and `.item() > 0` alike.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from fstep.compiler import barrier
from fstep.compiler.capture import conditions
from fstep.compiler.capture.real_values import RealValues, is_draw
from fstep.compiler.capture.sources import users_line
from fstep.compiler.errors import NeedsValue
from fstep.compiler.ops import TORCHS_COLLECTIVES
from fstep.compiler.passes.nodes import insert
from fstep.distributed.collectives import is_collective

aten = torch.ops.aten

MOST_PATHS = 4
READS = (aten._local_scalar_dense.default, aten.item.default)
VARIES = "that keeps changing"
_MOST_BRANCHES = 512
_MOST_IN_A_SEARCH = 16  # Branches on the weights, once a line has gone both ways.
_STEPS_TRIED = 16

# The line and the outcome of each of a graph's branches.
Path = tuple[tuple[str, bool | int | float], ...]


@dataclass
class Policy:
    """What a trace may do where Python needs a value.

    Attributes:
        follows: Whether it may take a side at all.
        varying: The lines that have gone too many ways for a graph to follow them.
        pins_numbers: Whether `.item()` gives a plain number if that comes from closed-over tensors
            and constants alone. A trace turns this on when it fails for want of such a number.
    """

    follows: bool = True
    varying: set[str] = field(default_factory=set)
    pins_numbers: bool = False


class Dependence(enum.IntEnum):
    """The least steady thing that a value is computed from."""

    CONSTANTS = enum.auto()
    CLOSURES = enum.auto()
    DRAWS = enum.auto()
    INPUTS = enum.auto()
    WEIGHTS = enum.auto()


class Branch(NamedTuple):
    """A condition that a graph must check, and its `outcome` in the trace."""

    condition: Any
    outcome: bool | int | float
    line: str
    after: fx.Node
    dependence: Dependence


class AskingShapeEnv(ShapeEnv):
    """A `ShapeEnv` that asks `answer` what it cannot know without the data.

    Attributes:
        maxima: The symbols of each list's items, with the symbol for the largest of them.
    """

    answer: Callable[[Any], Any] | None = None
    maxima: Sequence[tuple[Sequence[torch.SymInt], torch.SymInt]] = ()

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            if self.answer is None:
                raise
            try:
                return sympy.sympify(self.answer(orig_expr))
            except NeedsValue as refusal:  # torch catches its own error in places.
                error.refusal = refusal  # type: ignore[attr-defined]
                raise error from None

    def produce_guards(self, *args: Any, **kwargs: Any) -> list[str]:
        # torch joins them with `and`, so one with an `or` would excuse all that follow it.
        return [f"({guard})" for guard in super().produce_guards(*args, **kwargs)]


class Branches:
    """The branches of one trace.

    Args:
        weights: The positions of the parameters among the graph's inputs.

    Attributes:
        taken: Those that the graph must check. One on constants alone is not among them.
        has_collectives: Whether the trace has talked to other ranks. One could not do that again.
    """

    def __init__(
        self, env: AskingShapeEnv, values: RealValues, policy: Policy, weights: range
    ) -> None:
        self._env, self._values, self._policy, self._weights = env, values, policy, weights
        self.taken: list[Branch] = []
        self._tracer: Any = None
        # The node that each symbol was read off, and the dimension if it is a size.
        self._sources: dict[Any, tuple[fx.Node, int | None]] = {}
        self._outcomes: dict[Any, Any] = {}
        self.has_collectives = False

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        """A context, inside `make_fx`, in which Python may branch."""
        mode: Any = proxy_tensor.get_proxy_mode()
        self._tracer, self._env.answer = mode.tracer, self._answer
        try:
            yield
        finally:
            self._env.answer = None

    def _answer(self, expression: Any) -> Any:
        """What Python gets for an expression of the symbols. Raises `NeedsValue` if nothing."""
        if expression in self._outcomes:
            return self._outcomes[expression]
        dependence, is_number = self._dependence_of(expression), isinstance(expression, sympy.Expr)
        # Such as `sizes[int(torch.randint(2, ()))]`. `add_checks` counts its outcomes.
        is_choice = is_number and expression.is_integer and dependence is Dependence.DRAWS
        if not conditions.can_evaluate(expression) or (is_number and not is_choice):
            self._policy.pins_numbers |= dependence <= Dependence.CLOSURES
            raise NeedsValue()  # Any other number would differ from call to call.
        outcome = self._follow(expression, dependence)
        if not is_number and all(x.is_integer for x in expression.free_symbols):  # So no NaN.
            fact = expression if outcome else sympy.Not(expression)
            self._env.guard_or_defer_runtime_assert(fact, "a branch has gone another way")
        return outcome

    def pinned(self, number: Any) -> Any:
        """The result of `.item()`, as a plain number if the policy wants that."""
        if not (self._policy.pins_numbers and isinstance(number, torch.SymInt | torch.SymFloat)):
            return number
        dependence = self._dependence_of(symbol := number.node.expr)
        return self._follow(symbol, dependence) if dependence <= Dependence.CLOSURES else number

    def add_checks(self, graph: fx.Graph) -> None:
        """Make the finished graph check its conditions, as early as it has them all."""
        if not self.taken:
            return
        self._catch_up()
        self._refuse_if_collective(self.taken[0].line)
        self._refuse_if_random()
        call = functools.partial(insert, graph)

        @functools.cache
        def value_of(symbol: Any) -> fx.Node:
            node, _ = self._sources[symbol]
            place = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
            with graph.inserting_before(place.next):  # The tensor may be written into later.
                return self._read(symbol, node.args[0] if node.target in READS else node, call)

        with graph.inserting_before(self.taken[-1].after.next):
            first_wrong = conditions.scalar(-1, call)
            for position, branch in reversed([*enumerate(self.taken)]):
                value = conditions.evaluate(branch.condition, value_of, call)
                differs = call(aten.ne.Tensor, value, conditions.scalar(branch.outcome, call))
                first_wrong = call(aten.masked_fill.Scalar, first_wrong, differs, position)
            is_sound = call(barrier.keep_to_path, first_wrong)
        (mark,) = graph.find_nodes(op="call_function", target=barrier.barrier)
        if mark.args[1] is not None:
            with graph.inserting_before(mark):
                is_sound = call(aten.logical_and.default, is_sound, mark.args[1])
        mark.update_arg(1, is_sound)

    def _follow(self, expression: Any, dependence: Dependence) -> Any:
        line = users_line(sys._getframe()) or "a line of torch"
        devices = {_device_of(self._sources[symbol][0]).type for symbol in expression.free_symbols}
        if "meta" in devices:
            raise NeedsValue()
        if dependence is not Dependence.CONSTANTS:
            if accelerators := devices - {"cpu"}:
                raise NeedsValue(f"on {accelerators.pop()}, which a graph does not wait for")
            self._refuse_if_collective()
            self._refuse_if_varying(line)
        (outcome,) = self._evaluate([expression])
        self._outcomes[expression] = outcome
        if dependence is not Dependence.CONSTANTS:
            latest = next(reversed(self._values.times))
            self.taken.append(Branch(expression, outcome, line, latest, dependence))
        return outcome

    def _dependence_of(self, expression: Any) -> Dependence:
        self._catch_up()
        if not (self._policy.follows and expression.free_symbols <= self._sources.keys()):
            raise NeedsValue()
        nodes = [self._sources[symbol][0] for symbol in expression.free_symbols]
        found = {Dependence.CONSTANTS}
        for node in self._values.ancestors(nodes, of_generators=False):
            if node.meta.get("is_looped"):
                raise NeedsValue("that a scan computes")
            if (
                node.op == "placeholder"
                or getattr(node.target, "namespace", "") in TORCHS_COLLECTIVES
            ):
                is_weight = self._values.times[node] in self._weights
                found.add(Dependence.WEIGHTS if is_weight else Dependence.INPUTS)
            elif is_draw(node) or self._values.is_closed_over(node):
                found.add(Dependence.DRAWS if is_draw(node) else Dependence.CLOSURES)
        return max(found)

    def _refuse_if_varying(self, line: str) -> None:
        """An adaptive solver shows in one trace that it will hardly take the same path again."""
        on_weights = [(b.line, b.outcome) for b in self.taken if b.dependence is Dependence.WEIGHTS]
        is_search = len(set(on_weights)) > len(dict(on_weights))
        if line in self._policy.varying or (is_search and len(on_weights) > _MOST_IN_A_SEARCH):
            raise NeedsValue(VARIES)
        if len(self.taken) >= _MOST_BRANCHES:
            raise NeedsValue(f"more than {_MOST_BRANCHES} times")

    def _refuse_if_collective(self, line: str | None = None) -> None:
        if self.has_collectives:
            raise NeedsValue("in a graph with collectives", line)

    def _refuse_if_random(self) -> None:
        """The paths of layer drop can be counted now, before any graph is compiled in vain."""
        random = [branch for branch in self.taken if branch.dependence is Dependence.DRAWS]
        paths = set()
        for step in range(_STEPS_TRIED if random else 0):
            with contextlib.suppress(Exception):  # What comes after a branch may need its outcome.
                paths.add(tuple(self._evaluate([branch.condition for branch in random], step)))
        if len(paths) > MOST_PATHS:
            line = next(b.line for b, *seen in zip(random, *paths, strict=True) if len({*seen}) > 1)
            raise NeedsValue(VARIES, line)

    def _evaluate(self, expressions: Sequence[Any], step: int | None = None) -> list[Any]:
        symbols = [*{symbol for each in expressions for symbol in each.free_symbols}]
        with self._values.untraced():
            real = self._values.compute([self._sources[symbol][0] for symbol in symbols], step)
            values = {
                symbol: self._read(symbol, x, _run) if isinstance(x, Tensor) else _as_tensor(x)
                for symbol, x in zip(symbols, real, strict=True)
            }
            return [conditions.evaluate(x, values.__getitem__, _run).item() for x in expressions]

    def _read(self, symbol: Any, source: Any, call: conditions.Call) -> Any:
        node, dim = self._sources[symbol]
        if dim is not None:
            return call(conditions.size, source, dim)
        if node.op == "placeholder":
            return call(aten.add.Tensor, conditions.scalar(0, call), source)
        return conditions.number_in(source, symbol, call)

    def _catch_up(self) -> None:
        for node in self._values.catch_up(self._tracer):
            self.has_collectives |= is_collective(node)
            value: Any = node.meta.get("val")
            if isinstance(value, Tensor):
                for dim, size in enumerate(value.shape if node.op != "placeholder" else ()):
                    if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol:
                        self._sources.setdefault(size.node._expr, (node, dim))
            elif (node.target in READS or node.op == "placeholder") and hasattr(value, "node"):
                for symbol in value.node._expr.free_symbols:
                    self._sources.setdefault(symbol, (node, None))


def _device_of(node: fx.Node) -> torch.device:
    """Where the number is that a symbol's node reads."""
    source: Any = node.args[0] if node.target in READS else node
    return getattr(source.meta.get("val"), "device", torch.device("cpu"))


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _as_tensor(number: Any) -> Tensor:
    return conditions.scalar(number, _run)
