"""One name for each leaf of a state, such as `opt_state/adamw/exp_avg/head.weight`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.checkpoint.arrays import require_plain
from fstep.checkpoint.pieces import is_carry, rows_held
from fstep.core import describe, tree
from fstep.core.internals import is_dtensor
from fstep.core.state import TrainState, fields_of, from_fields, require_state
from fstep.core.wrapper_tensors import is_wrapper, map_parts
from fstep.distributed.sharding import local_part


def named_tensors(state: TrainState) -> dict[str, Tensor]:
    """The state's leaves, which must be fit for a checkpoint."""
    tensors: dict[str, Tensor] = {}

    def note(name: str, leaf: Any) -> Tensor:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"The state's {name} is {describe(leaf)}, and not a tensor.")
        if name in tensors:
            raise ValueError(f"Two leaves of the state would both be named {name!r}.")
        if is_dtensor(leaf):
            _require_split(leaf, name)
        require_plain(local_part(leaf), f"The state's {name}")
        return tensors.setdefault(name, leaf)

    require_state(state)
    for field, value in fields_of(state).items():
        _map(note, value, field)
    return tensors


def with_tensors(state: TrainState, tensors: Mapping[str, Tensor]) -> TrainState:
    """`state`, with these leaves in place of those of the same names."""
    return from_fields({k: _map(tensors.get, field, k) for k, field in fields_of(state).items()})


def _require_split(leaf: Tensor, name: str) -> None:
    if is_carry(name):
        raise TypeError(f"The state's {name} is a DTensor, but a carry is each rank's own.")
    held, due = len(local_part(leaf)), len(rows_held(leaf))
    if leaf.numel() and held != due:
        raise ValueError(
            f"This rank has {held} rows of the state's {name}, and not the {due} that torch.chunk "
            "gives it. Put the whole tensor into the state, for `step.init(state=state)` to split."
        )


def _map(function: Callable[[str, Any], Any], node: Any, name: str) -> Any:
    def of_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        full_name = "/".join([name, *map(_part, path)])
        if isinstance(leaf, Tensor) and leaf.layout in (torch.sparse_coo, torch.sparse_csr):
            return _map_sparse(function, leaf, full_name)
        if is_wrapper(leaf):  # A quantized weight is stored as its codes and scales.
            return map_parts(function, leaf, f"{full_name}/{type(leaf).__name__}")
        return function(full_name, leaf)

    return tree.map_with_path(of_leaf, node)


def _map_sparse(function: Callable[[str, Any], Any], tensor: Tensor, name: str) -> Tensor:
    """A sparse tensor, such as a graph's adjacency, is stored as the dense ones that make it up."""
    if tensor.is_sparse:
        ordered = tensor.coalesce()
        old = {"indices": ordered.indices(), "values": ordered.values()}
    else:
        old = {"crow_indices": tensor.crow_indices(), "col_indices": tensor.col_indices()}
        old["values"] = tensor.values()
    name = f"{name}/{'x'.join(map(str, tensor.shape))}"
    new = {key: function(f"{name}/{key}", part) for key, part in old.items()}
    if all(new[key] is part or torch.equal(new[key], part) for key, part in old.items()):
        return tensor
    make: Any = torch.sparse_coo_tensor if tensor.is_sparse else torch.sparse_csr_tensor
    return make(*new.values(), tensor.shape, check_invariants=True)


def _part(key: Any) -> str:
    """Orbax joins nested keys with dots, which makes {"a.b": x} and {"a": {"b": y}} one array."""
    return str(key).replace("%", "%25").replace("/", "%2F") or "%"
