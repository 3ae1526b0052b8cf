"""Many runs as one: stacked states, and a step that is mapped over them."""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from fstep.core import FrozenDict, describe, listing, nest, tree
from fstep.core.calls import Call
from fstep.core.numerics import without_history
from fstep.core.sparse import is_sparse
from fstep.core.state import TrainState, evolve, fields_of, require_state
from fstep.step import scan_streams
from fstep.step.base import outside_dynamo
from fstep.step.member_draws import drawing_by_member
from fstep.step.pretty import render
from fstep.step.rng import AROUND_STEPS, Key, seeded, seeding
from fstep.step.vmap import rows_of, vmap, with_rows

Stacked = TypeVar("Stacked")

_NONE: FrozenDict[Tensor] = FrozenDict()


def stack(states: Iterable[TrainState]) -> TrainState:
    """Stack several states into one for a `sweep`.

    A frozen parameter that all the states share is not copied, and has a single row.

    Args:
        states: States from `init` of one step, which may differ in any value.

    Returns:
        A state in which each leaf has a new dimension 0, with a row for each member.

    Raises:
        ValueError: There is no state, a leaf is sparse, or two states differ in structure, shape
            or dtype.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(5)}, lambda m, _: m["w"].sum(), fstep.sgd())
    >>> stack(step.init(seed) for seed in range(3)).params["w"].shape
    torch.Size([3, 5])
    """
    if isinstance(states, TrainState) or not (states := list(states)):
        raise ValueError("stack takes a list of one state or more.")
    for number, state in enumerate(states):
        require_state(state)
        _check_alike(states[0], state, number)
    if names := [f"state{name}" for name, leaf in _named(states[0]).items() if is_sparse(leaf)]:
        raise ValueError(f"A sweep cannot map the sparse {listing(names)}. Use `.to_dense()`.")

    def stacked(*leaves: Tensor) -> Tensor:
        return torch.stack(leaves)

    def shared(first: Tensor, *rest: Tensor) -> Tensor:
        places = {(leaf.data_ptr(), leaf.stride()) for leaf in (first, *rest)}
        return first[None] if len(places) == 1 else stacked(first, *rest)

    fields = [fields_of(state) | {"frozen": _NONE} for state in states]
    frozen = tree.map(shared, *(state.frozen for state in states))
    return evolve(states[0], **tree.map(stacked, *fields) | {"frozen": frozen})


def member(stacked: Stacked, index: int | Tensor) -> Stacked:
    """Take one member out of a stacked state, or out of a sweep's metrics.

    It is a copy, and so stays valid when the stacked state is donated.

    Args:
        stacked: A stacked state, or the metrics of a sweep.
        index: The member's position.

    Returns:
        An ordinary state, or that member's metrics.

    Raises:
        IndexError: There is no such member.
        ValueError: `stacked` is not stacked.
    """
    index = operator.index(index)

    def row(leaf: Tensor) -> Tensor:
        if leaf.ndim == 0:
            raise ValueError("member takes a stacked state, or the metrics of a sweep.")
        if not -len(leaf) <= index < len(leaf):
            raise IndexError(f"There is no member {index}, only {len(leaf)} members.")
        return leaf[index].clone(memory_format=torch.contiguous_format)

    if not isinstance(stacked, TrainState):
        return nest.map_tensors(row, stacked)
    _count_members(stacked)
    single = tree.map(row, evolve(stacked, frozen=_NONE))
    frozen = tree.map(lambda p: p[0] if len(p) == 1 else p[index], stacked.frozen)
    return evolve(single, frozen=frozen)  # type: ignore[return-value]


def sweep(step: Callable[..., Any], *, shared_batch: bool = True) -> "Sweep":
    """Run `step` on each member of a stacked state at once, under `vmap`.

    Each member has its own weights, hypers, optimizer state and counters, and skips alone. It
    draws the random numbers of a run of its own. Each metric gets a row per member.
    Compile the result with `fstep.compile`.

    Args:
        step: A training step, an evaluation step, or any pure function of `(state, batch)`.
        shared_batch: If False, dimension 0 of each tensor in the batch counts the members.

    Returns:
        A function `(states, batch) -> (states, metrics)`.

    Raises:
        TypeError: `step` is a module, or is compiled already.

    >>> import fstep
    >>> step = fstep.make_step(
    ...     {"w": torch.tensor(1.0)}, lambda m, _: m["w"], fstep.sgd(fstep.hyper("lr", 0.0))
    ... )
    >>> states = stack(step.init().replace(hypers={"lr": lr}) for lr in (0.25, 0.5))
    >>> states, metrics = sweep(step)(states, None)
    >>> states.params["w"], member(states, 1).params["w"]
    (tensor([0.7500, 0.5000]), tensor(0.5000))
    """
    if not callable(step) or hasattr(step, "named_parameters"):
        raise TypeError(f"sweep takes a step, such as make_step's, not {describe(step)}.")
    if hasattr(step, "compilations"):
        raise TypeError(
            "A compiled step would run eagerly inside a sweep. Compile last: "
            "fstep.compile(fstep.sweep(step))."
        )
    return Sweep(step, shared_batch)


class Sweep:
    """A step that is mapped over the members of a stacked state. `fstep.sweep` makes one."""

    def __init__(self, step: Callable[..., Any], shared_batch: bool) -> None:
        self.step = step
        self.shared_batch = shared_batch
        self.loss_fn = getattr(step, "loss_fn", step)

    def replace(self, **changes: Any) -> "Sweep":
        """A sweep of `step.replace(...)`."""
        return Sweep(self.step.replace(**changes), self.shared_batch)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return render(Call("sweep", (self.step,), {"shared_batch": self.shared_batch}))

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_dynamo("a sweep", self, state, batch, **options)
        size = _count_members(state)
        rows = [] if self.shared_batch else rows_of(batch, size, "members")
        shared = {name: p[0] for name, p in state.frozen.items() if p.shape[0] == 1}
        unshared = {name: p for name, p in state.frozen.items() if name not in shared}
        outline: list[Any] = []

        def run(single: TrainState, rows: list[Tensor]) -> list[Tensor]:
            frozen = FrozenDict({k: (shared | single.frozen)[k] for k in state.frozen})
            member_batch = batch if self.shared_batch else with_rows(batch, rows)
            with scan_streams.around(self.step):
                result = self.step(evolve(single, frozen=frozen), member_batch, **options)
            outline.append(nest.map_leaves(_opened, result))
            return nest.tensors_of(outline[-1])

        # Where a compiled function or a scan has seeded for the members, they draw on from there.
        around = seeding.get()
        around = around if around is not None and around.has_members(size) else None
        keys: list[Key] = []

        def at_once(single: TrainState, rows: list[Tensor]) -> list[Tensor]:
            key = Key(single.rng, single.step, AROUND_STEPS)
            with drawing_by_member(size), nullcontext() if around else seeded(key, state):
                return run(single, rows)

        def in_turn(index: int, single: TrainState, rows: list[Tensor]) -> list[Tensor]:
            if around and not keys:
                keys.extend(around.keys_for_loop(size))
            with seeded(keys[index] if keys else Key(single.rng, single.step, AROUND_STEPS), state):
                return run(single, rows)

        members = evolve(state, frozen=FrozenDict(unshared))
        # On a GPU, only the fused kernels have the dropout of a member's own run.
        fuses = state.applied.is_cuda
        tensors = vmap(at_once, members, rows, in_a_loop=in_turn, fuses_attention=fuses)
        # vmap expands a result that is the same for all, and nothing can be written into that.
        tensors = [without_history(tensor).contiguous() for tensor in tensors]
        return _closed(nest.with_tensors(outline.pop(), tensors), state)


class _Fields(dict[str, Any]):
    """A state on its way out of `vmap`, as a nest and without the weights that cannot change."""


def _opened(leaf: Any) -> Any:
    return _Fields(fields_of(leaf), frozen=_NONE) if isinstance(leaf, TrainState) else leaf


def _closed(result: Any, old: TrainState) -> Any:
    def close(node: Any) -> Any:
        return evolve(old, **node | {"frozen": old.frozen}) if isinstance(node, _Fields) else node

    return nest.map_leaves(close, result, is_leaf=lambda node: isinstance(node, _Fields))


def _count_members(state: TrainState) -> int:
    require_state(state)
    if state.step.ndim == 0:
        raise ValueError("This is the state of one run. Make a sweep's with fstep.stack(states).")
    size = state.step.shape[0]
    for name, leaf in _named(state).items():
        if leaf.shape[:1] != (size,) and not (name.startswith(".frozen") and len(leaf) == 1):
            raise ValueError(
                f"state{name} is {describe(leaf)}, but needs a row for each of {size} members."
            )
    return size


def _named(state: TrainState) -> Mapping[str, Tensor]:
    leaves = nest.leaves_by_name(".", fields_of(state)).items()
    return {name: leaf for name, leaf in leaves if leaf is not None}


def _check_alike(first: TrainState, other: TrainState, number: int) -> None:
    ours, theirs = (
        {name: f"{describe(leaf)} on {leaf.device}" for name, leaf in _named(state).items()}
        for state in (first, other)
    )
    if wrong := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        differences = (
            f"state{name} is {theirs.get(name, 'missing')} and not {ours.get(name, 'missing')}"
            for name in wrong
        )
        raise ValueError(
            f"Member {number} is not like member 0: {listing(differences, 3)}. Members differ in "
            "values only. Make each with `init` of the same step, and then `replace`."
        )
