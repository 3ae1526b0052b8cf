"""The graphs of torch_geometric as containers: `Data`, `HeteroData` and a `Batch` of either.

fstep does not import that library. Whoever has such a graph has done so already.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# What `Batch.from_data_list` notes beside the attributes, in order to take a batch apart again.
COLLATION = ("_num_graphs", "_num_nodes", "_slice_dict", "_inc_dict")


def is_graph(node: Any) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and issubclass(type(node), module.BaseData)


def is_batch(node: Any) -> bool:
    """Whether it is several graphs, collated into one."""
    return is_graph(node) and issubclass(type(node), _batch_class())


def _batch_class() -> Any:
    return sys.modules["torch_geometric.data.batch"].Batch


def attributes(graph: Any) -> dict[Any, Any]:
    """By name. Those of one type of node or edge are under `(type, name)`."""
    return {key: value for key, _, _, value in _entries(graph)}


def with_attributes(graph: Any, items: Mapping[Any, Any]) -> Any:
    fresh = copy.copy(graph)
    for key, store, name, _ in list(_entries(fresh)):
        (vars(store) if name in COLLATION else store)[name] = items[key]
    return fresh


def name_of(key: Any) -> str:
    """The attribute's name in a key of `attributes`."""
    return key if isinstance(key, str) else key[1]


def _entries(graph: Any) -> Iterator[tuple[Any, Any, str, Any]]:
    for store in graph.stores:
        kind, notes = _type_of(store), vars(store)
        for name, value in [*store.items(), *((k, notes[k]) for k in COLLATION if k in notes)]:
            yield name if kind is None else (kind, name), store, name, value


def _type_of(store: Any) -> Any:
    """The type of node or edge whose attributes it holds. `None` for the graph's own."""
    return vars(store).get("_key")


def count(graph: Any) -> int:
    """The graphs of a batch, the seed nodes of a sampled neighborhood, or else 1."""
    if is_batch(graph):
        return graph.num_graphs
    return next((store["batch_size"] for store in graph.stores if "batch_size" in store), 1)


def batch_vectors(batch: Any) -> list[Tensor]:
    """The tensors that say which graph each node belongs to."""
    return [
        value
        for _, store, name, value in _entries(batch)
        if isinstance(value, Tensor) and name.endswith("batch") and f"{name[:-5]}ptr" in store
    ]


def cut(batch: Any, rows: slice, name: str) -> Any:
    """A batch of some of the graphs."""
    whole = attributes(batch)
    followed = [name_of(k).removesuffix("_ptr") for k in whole if name_of(k).endswith("_ptr")]
    if changed := [key for key, *entry in _entries(batch) if _was_resized(batch, *entry)]:
        raise _not_as_collated(name, changed[0])
    part = _batch_class().from_data_list(batch[rows], follow_batch=followed)
    if lost := whole.keys() - attributes(part).keys():
        raise _not_as_collated(name, min(lost, key=str))
    return part


def _was_resized(batch: Any, store: Any, name: str, value: Any) -> bool:
    kind = _type_of(store)
    slices = batch._slice_dict if kind is None else batch._slice_dict.get(kind, {})
    if name not in slices or not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.shape[batch.__cat_dim__(name, value, store) or 0] != int(slices[name][-1])


def _not_as_collated(name: str, key: Any) -> ValueError:
    return ValueError(
        f"Cannot split {name}: its attribute {key!r} was set after the graphs were collated, so "
        "it is unclear which part belongs to which graph. Set it on each graph or in the loss, or "
        "say how to split with make_step(split=...)."
    )
