"""The state of a run: one immutable pytree."""

import difflib
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

from fstep.core import nest, tree
from fstep.core.frozen import FrozenDict
from fstep.core.history import warn_if_cut
from fstep.core.internals import dtensor_parts, is_dtensor, register_pytree
from fstep.core.layout import Layout, flatten_fields, layout_of
from fstep.core.messages import describe, listing
from fstep.core.numerics import device_of, is_inexact, scalar, without_history

Value = TypeVar("Value")

_INTEGERS = ("step", "applied", "skip_streak", "rng")
FIELDS = ("params", "frozen", "buffers", "opt_state", "scaler", "hypers", "carry", *_INTEGERS)


class DonatedError(RuntimeError):
    """A state, or one of its tensors, was used after its memory went to the next state."""

    def __init__(self, what: str = "This state") -> None:
        super().__init__(
            f"{what} was donated to a step compiled with donate=True, which reused its memory. "
            "Go on with the state that the call returned. To keep an earlier one, copy it before "
            "the call: fstep.tree.map(torch.clone, state)."
        )


class _Field(Generic[Value]):
    """The descriptor of one field of a state."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, state: "TrainState", owner: type | None = None) -> Value:
        if state is None:
            return self
        fields = state._store._fields  # An eager step reads some fifty fields.
        return fields[self.name] if self.name in fields else state._store.field(self.name)


class TrainState:
    """Everything that a run needs to go on. `step.init()` makes one, and `replace` the next.

    Attributes:
        params: Trainable parameters, by `named_parameters()` name; tied weights once.
        frozen: Parameters with `requires_grad=False`, which share the module's memory.
        buffers: The module's buffers, by name.
        opt_state: Each stateful transform's state, under the transform's name.
        scaler: The dynamic loss scale's state, or `None`.
        hypers: The values declared with `fstep.hyper`.
        carry: The user's own tree that travels from call to call, or `None`.
        step: Calls so far. On the CPU, since it seeds the generators.
        applied: Calls that were not refused.
        skip_streak: Calls refused in a row.
        rng: The root of all randomness. On the CPU too.
    """

    params = _Field[FrozenDict[Tensor]]()
    frozen = _Field[FrozenDict[Tensor]]()
    buffers = _Field[FrozenDict[Tensor]]()
    opt_state = _Field[FrozenDict[Any]]()
    scaler = _Field[FrozenDict[Tensor] | None]()
    hypers = _Field[FrozenDict[Tensor]]()
    carry = _Field[Any]()
    step = _Field[Tensor]()
    applied = _Field[Tensor]()
    skip_streak = _Field[Tensor]()
    rng = _Field[Tensor]()

    def __init__(self, store: "Store") -> None:
        self._store: Store
        object.__setattr__(self, "_store", store)

    def replace(self, **changes: Any) -> "TrainState":
        """Make a state with some fields changed. It warns of a hyper that the state does not have.

        Args:
            **changes: The new value of each field. Plain dicts and Python numbers are accepted.

        Returns:
            The new state, which shares its other leaves with this one.

        Raises:
            TypeError: There is no such field, or a value is not of its field's kind.
            ValueError: A count is given a fraction, or another shape than the other counts.
        """
        fields = fields_of(self)
        device = device_of([*self.params.values(), self.applied])
        for name, value in changes.items():
            if name not in fields:
                raise TypeError(f"A state has no field {name!r}, only {', '.join(FIELDS)}.")
            old = fields[name]
            if name != "carry":  # It is the user's, and may change its form.
                _check_field(name, value, old)
            warn_if_cut(name, value)
            value = as_leaves(value, old, f"state.{name}", device)
            fields[name] = tree.align(value, like=old)
        if any(name in changes for name in _INTEGERS):
            _check_shapes({name: fields[name] for name in _INTEGERS})
        if "hypers" in changes:
            _warn_of_new_hypers(fields["hypers"], self.hypers)
        return from_fields(fields)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A state is immutable. Use state = state.replace({name}=...).")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("A state is immutable.")

    def __reduce__(self) -> tuple[Any, ...]:
        return from_fields, (fields_of(self),)

    def __repr__(self) -> str:
        if self._store.donated:
            return "TrainState(donated)"
        rows = []
        for name, value in fields_of(self).items():
            if name == "opt_state":
                rows += [(f"opt_state[{key!r}]", _summary(entry)) for key, entry in value.items()]
            elif name == "hypers":
                rows += [(f"hypers[{key!r}]", _summary(entry)) for key, entry in value.items()]
            elif tree.leaves(value):
                rows.append((name, _summary(value)))
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(["TrainState", *(f"  {name:<{width}}  {text}" for name, text in rows)])


class Store:
    """A state's content, as fields or as a flat list of leaves. Each is made from the other when
    it is first needed, so a loop of compiled calls neither flattens nor unflattens.

    `unseen` holds the positions of the leaves that only compiled code has ever had. Nothing else
    can refer to them, so a donating call may overwrite them without further checks. A field
    that is in neither form is that of `base`. `maker` stands for the eager step that returned the
    state, if one did.
    """

    def __init__(
        self,
        fields: dict[str, Any],
        flat: tuple[Sequence[Tensor], Layout] | None = None,
        unseen: frozenset[int] = frozenset(),
        base: "Store | None" = None,
    ) -> None:
        self._base = base
        self._fields = fields
        self._flat = flat
        self.unseen = unseen
        self.donated = False
        self.maker: object = None

    def field(self, name: str) -> Any:
        if name not in self._fields:
            if self._base is not None:
                return self._base.field(name)
            leaves, layout = self.flat()
            self.unseen = self.unseen.difference(layout.spans[name])
            self._fields[name] = layout.field(name, leaves)
        return self._fields[name]

    def flat(self) -> tuple[Sequence[Tensor], Layout]:
        if self.donated:
            raise DonatedError
        if self._flat is None:
            leaves, structures = flatten_fields({name: self.field(name) for name in FIELDS})
            self._flat = leaves, layout_of(leaves, structures)
        return self._flat

    @property
    def layout(self) -> Layout | None:
        """The layout, if the flat form is at hand."""
        return None if self._flat is None else self._flat[1]

    def give_up(self) -> None:
        """Let go of the leaves, and refuse any further use."""
        self._fields, self._flat, self._base, self.donated = {}, None, None, True


def store_of(state: TrainState) -> Store:
    return state._store


def fields_of(state: TrainState) -> dict[str, Any]:
    store, known = state._store, state._store._fields
    return {name: known[name] if name in known else store.field(name) for name in FIELDS}


def from_fields(fields: Mapping[str, Any]) -> TrainState:
    """A state of exactly these values, which are neither checked nor converted."""
    return TrainState(Store(dict(fields)))


def evolve(state: TrainState, **changes: Any) -> TrainState:
    """`replace`, for values that are known to be in their final form."""
    return TrainState(Store({**fields_of(state), **changes}))


def overlay(state: TrainState, **changes: Any) -> TrainState:
    """A short-lived `evolve`, which keeps `state` alive and unflattens none of its other fields."""
    return TrainState(Store(changes, base=store_of(state)))


def require_state(state: Any) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"Expected a fstep.TrainState, got {describe(state)}. `step.init()` makes one, and a "
            "step returns a pair: state, metrics = step(state, batch)."
        )


def as_leaves(value: Any, like: Any, name: str, device: torch.device) -> Any:
    """`value` as a frozen tree of tensors. A number takes the form of its counterpart in `like`."""
    if value is None or isinstance(value, Tensor):
        return value if value is None else without_history(value)
    if isinstance(value, numbers.Real):
        if isinstance(like, Tensor) and (like.is_floating_point() or float(value).is_integer()):
            return torch.full_like(like, value)  # type: ignore[arg-type]
        return scalar(value, device)  # type: ignore[arg-type]
    items = nest.children(value)
    if items is None or not isinstance(value, Mapping | list | tuple):
        raise TypeError(
            f"{name} is {describe(value)}, but a state holds only tensors and numbers, in dicts, "
            "lists and tuples."
        )
    old = nest.children(like) or {}
    new = {
        key: as_leaves(child, old.get(key), nest.child_name(name, value, key), device)
        for key, child in items.items()
    }
    return FrozenDict(new) if isinstance(value, Mapping) else nest.rebuild(value, new)


def _check_field(field: str, value: Any, old: Any) -> None:
    """Refuse a value that the field cannot hold, before it fails somewhere inside a step."""
    if field in _INTEGERS:
        kind = "a whole number"
        if isinstance(value, Tensor):
            fits = not is_inexact(value) and value.dtype != torch.bool
        else:
            fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
    elif field in ("opt_state", "scaler"):
        kind, fits = "a dict", isinstance(value, Mapping) or (value is None and field == "scaler")
    else:
        kind = "a dict from names to tensors or numbers"
        fits = isinstance(value, Mapping) and all(
            entry is not None and nest.children(entry) is None
            for key, entry in value.items()
            if not (isinstance(entry, Mapping) and isinstance(old.get(key), Mapping))  # Rates.
        )
    if not fits:
        fix = "7" if field in _INTEGERS else f"state.{field} | {{name: value}}"
        raise TypeError(
            f"state.{field} must be {kind}, not {describe(value)}. Write "
            f"state.replace({field}={fix})."
        )
    if field != "hypers":
        _check_counts(value, old, f"state.{field}")


def _check_counts(value: Any, old: Any, name: str) -> None:
    if isinstance(value, Mapping) and isinstance(old, Mapping):
        for key, child in value.items():
            if not isinstance(child, Tensor):
                _check_counts(child, old.get(key), f"{name}[{key!r}]")
    is_count = isinstance(old, Tensor) and not is_inexact(old)
    if is_count and isinstance(value, numbers.Real) and not float(value).is_integer():
        raise ValueError(
            f"{name} must be a whole number, not {value!r}. Round it, or divide with //."
        )


def _check_shapes(counts: Mapping[str, Tensor]) -> None:
    if any(count.shape != counts["step"].shape for count in counts.values()):
        found = listing(f"state.{name} {describe(count)}" for name, count in counts.items())
        raise ValueError(
            f"The counts of a state have one shape, but replace would make {found}. Give a plain "
            "integer, or for a sweep one for each member."
        )


def _warn_of_new_hypers(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> None:
    for name in (name for name in new if name not in old):
        close = difflib.get_close_matches(str(name), list(old), 1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        warnings.warn(
            f"state.hypers has no {name!r}, only {listing(map(repr, old))}, so setting it may "
            f"change nothing.{guess} A transform reads a hyper that it was given as "
            f"fstep.hyper({name!r}, value), and `step.init` puts that into the state.",
            stacklevel=3,
        )


def _summary(value: Any) -> str:
    leaves = tree.leaves(value)
    if not all(type(leaf) is Tensor or is_dtensor(leaf) for leaf in leaves):
        return f"{len(leaves)} leaves"
    if isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu:
        return str(torch.func.debug_unwrap(value).tolist())
    dtypes = sorted({str(leaf.dtype).removeprefix("torch.") for leaf in leaves})
    devices = sorted({str(leaf.device) for leaf in leaves})
    size = sum(leaf.numel() for leaf in leaves)
    text = f"{len(leaves)} tensors, {size:,} values, {'/'.join(dtypes)} on {'/'.join(devices)}"
    here = sum((dtensor_parts(x)[0] if is_dtensor(x) else x).numel() for x in leaves)
    return text if here == size else f"{text}, {here:,} on this rank"


def _flatten(state: TrainState) -> tuple[list[Any], tuple[str, ...]]:
    # torch takes None for a leaf, and torch.func refuses leaves that are not tensors.
    present = {name: value for name, value in fields_of(state).items() if value is not None}
    return list(present.values()), tuple(present)


def _unflatten(names: tuple[str, ...], values: Iterable[Any]) -> TrainState:
    return from_fields(dict.fromkeys(FIELDS) | dict(zip(names, values, strict=True)))


register_pytree(TrainState, _flatten, _unflatten)
