"""What a state is apart from its values, stored once for all the states of a run."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import optree
import torch
from torch import Tensor

from fstep.core import sparse, tree, wrapper_tensors
from fstep.core.internals import dtensor_from_parts, dtensor_parts, is_dtensor, register_pytree

Structures = Mapping[str, optree.PyTreeSpec]


class TensorMetadata(NamedTuple):
    """A tensor's dtype, device, shape and strides: all that compiled code assumes about it."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def metadata_of(tensor: Tensor) -> TensorMetadata:
    return TensorMetadata(tensor.dtype, tensor.device, tensor.shape, tensor.stride())


@dataclass(frozen=True, eq=False)
class Layout:
    """The structure of each field of a state, and the metadata of each leaf.

    Equal layouts are one object, so that comparing two takes no longer for a larger model.
    """

    structures: Structures
    spans: Mapping[str, range]
    metadata: tuple[TensorMetadata, ...]

    def field(self, name: str, leaves: Sequence[Any]) -> Any:
        """One field of the state that has these leaves."""
        span = self.spans[name]
        return tree.unflatten(self.structures[name], leaves[span.start : span.stop])


_layouts: WeakValueDictionary[Any, Layout] = WeakValueDictionary()


@dataclass(frozen=True)
class _Local:
    """A `DTensor` as a node, so that compiled code gets this rank's values and nothing else."""

    part: Tensor
    spec: Any


def _unshared(part: Tensor) -> Tensor:
    """A `DTensor` cannot be voided, so donation must see that its memory has two users."""
    return part.detach() if type(part) is Tensor else part


register_pytree(
    _Local,
    lambda node: ([_unshared(node.part)], (node.spec,)),
    lambda specs, parts: dtensor_from_parts(*map(_unshared, parts), *specs),
)


@dataclass(frozen=True)
class _Sparse:
    """A sparse tensor as a node, so that compiled code gets only dense ones."""

    parts: Sequence[Tensor]
    format: sparse.Format


register_pytree(
    _Sparse,
    lambda node: (node.parts, tuple((i, node.format) for i in range(len(node.parts)))),
    lambda keys, parts: sparse.from_parts(list(parts), keys[0][1]),
)


@dataclass(frozen=True)
class _Wrapped:
    """A quantized tensor or the like as a node, so that compiled code gets only plain ones."""

    parts: Sequence[Any]
    wrapping: wrapper_tensors.Wrapping


register_pytree(
    _Wrapped,
    lambda node: (node.parts, tuple((i, node.wrapping) for i in range(len(node.parts)))),
    lambda keys, parts: keys[0][1].around(parts),
)


def _as_node(leaf: Tensor) -> Any:
    if wrapper_tensors.is_wrapper(leaf):
        parts, wrapping = wrapper_tensors.parts_of(leaf)
        return _Wrapped(list(map(_as_node, parts.values())), wrapping)
    if is_dtensor(leaf):
        return _Local(*dtensor_parts(leaf))
    return _Sparse(*sparse.parts_of(leaf)) if sparse.is_sparse(leaf) else leaf


def _flatten(value: Any) -> tuple[list[Tensor], optree.PyTreeSpec]:
    leaves, structure = tree.flatten(value)
    nodes = list(map(_as_node, leaves))
    if all(map(operator.is_, nodes, leaves)):
        return leaves, structure
    return tree.flatten(tree.unflatten(structure, nodes))


def flatten_fields(fields: Mapping[str, Any]) -> tuple[list[Tensor], Structures]:
    flat = {name: _flatten(value) for name, value in fields.items()}
    leaves = [leaf for of_field, _ in flat.values() for leaf in of_field]
    return leaves, {name: structure for name, (_, structure) in flat.items()}


def spans_of(structures: Structures) -> dict[str, range]:
    """Where each field's leaves lie among all."""
    edges = [0, *itertools.accumulate(structure.num_leaves for structure in structures.values())]
    return dict(zip(structures, itertools.starmap(range, itertools.pairwise(edges)), strict=True))


def layout_of(leaves: Sequence[Tensor], structures: Structures) -> Layout:
    metadata = tuple(map(metadata_of, leaves))
    key = (*structures.values(), metadata)
    return _layouts.get(key) or _layouts.setdefault(
        key, Layout(structures, spans_of(structures), metadata)
    )
