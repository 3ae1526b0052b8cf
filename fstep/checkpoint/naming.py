"""One name for each leaf of a state, such as `opt_state/adamw/exp_avg/head.weight`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fstep.checkpoint.arrays import require_plain
from fstep.core import nest
from fstep.core.messages import describe
from fstep.core.state import TrainState, fields_of, from_fields, require_state


def named_tensors(state: TrainState) -> dict[str, Tensor]:
    """The state's leaves, which must be fit for a checkpoint."""
    tensors: dict[str, Tensor] = {}

    def note(name: str, leaf: Any) -> None:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"The state's {name} is {describe(leaf)}, and not a tensor.")
        if name in tensors:
            raise ValueError(f"Two leaves of the state would both be named {name!r}.")
        require_plain(leaf, f"The state's {name}")
        tensors[name] = leaf

    require_state(state)
    for field, value in fields_of(state).items():
        _map(note, value, field)
    return tensors


def with_tensors(state: TrainState, tensors: Mapping[str, Tensor]) -> TrainState:
    """`state`, with these leaves in place of those of the same names."""
    return from_fields({k: _map(tensors.get, field, k) for k, field in fields_of(state).items()})


def _map(function: Callable[[str, Any], Any], node: Any, name: str) -> Any:
    items = nest.children(node)
    if items is None:
        return None if node is None else function(name, node)
    return nest.rebuild(
        node, {key: _map(function, child, f"{name}/{_part(key)}") for key, child in items.items()}
    )


def _part(key: Any) -> str:
    """Orbax joins nested keys with dots, which makes {"a.b": x} and {"a": {"b": y}} one array."""
    return str(key).replace("%", "%25").replace("/", "%2F") or "%"
