"""optree, bound to the namespace in which fstep's classes are nodes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree

from fstep.core.frozen import FrozenDict
from fstep.core.internals import NAMESPACE


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree`, and to the same leaf of each of `others`.

    Mappings are matched by key, so a plain dict pairs with `state.params`.

    Args:
        function: Takes a leaf of each tree.
        tree: A pytree, such as a state, a dict of tensors or a step's metrics.
        *others: Trees of the same structure.

    Returns:
        A tree of the results, with the structure of `tree`.

    Raises:
        ValueError: The structures differ.

    >>> map(lambda a, b: a + b, {"x": 1, "y": (2, 3)}, {"y": (20, 30), "x": 10})
    {'x': 11, 'y': (22, 33)}
    """
    aligned = [align(other, like=tree) for other in others]
    return optree.tree_map(function, tree, *aligned, namespace=NAMESPACE)


def map_with_path(function: Callable[..., Any], tree: Any) -> Any:
    """`map`, with the keys that lead to a leaf as the function's first argument."""
    return optree.tree_map_with_path(function, tree, namespace=NAMESPACE)


def replace_nodes(tree: Any, nodes: Mapping[int, Any]) -> Any:
    """The tree with other subtrees in place of those that have these ids."""
    found, structure = optree.tree_flatten(tree, lambda x: id(x) in nodes, namespace=NAMESPACE)
    return structure.unflatten(nodes.get(id(node), node) for node in found)


def leaves(tree: Any) -> list[Any]:
    """List the leaves of a tree. `None` is an empty tree, not a leaf.

    Args:
        tree: A pytree, such as a state, a dict of tensors or a step's metrics.

    Returns:
        The leaves, in a fixed order.
    """
    return optree.tree_leaves(tree, namespace=NAMESPACE)


def paths(tree: Any) -> list[tuple[Any, ...]]:
    """List the keys that lead to each leaf of a tree.

    Args:
        tree: A pytree, such as a state, a dict of tensors or a step's metrics.

    Returns:
        A tuple of keys for each leaf, in the order of `leaves`.

    >>> paths({"x": 1, "y": (2, 3)})
    [('x',), ('y', 0), ('y', 1)]
    """
    return optree.tree_paths(tree, namespace=NAMESPACE)


def flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """Take a tree apart.

    Args:
        tree: A pytree, such as a state, a dict of tensors or a step's metrics.

    Returns:
        Its leaves, and the structure that `unflatten` puts them back into.
    """
    return optree.tree_flatten(tree, namespace=NAMESPACE)


def unflatten(structure: optree.PyTreeSpec, leaves: Iterable[Any]) -> Any:
    """Put a tree together again.

    Args:
        structure: The structure from `flatten`.
        leaves: A value for each of its leaves.

    Returns:
        The tree.

    Raises:
        ValueError: There are too many or too few leaves.
    """
    return structure.unflatten(leaves)


def align(tree: Any, *, like: Any) -> Any:
    """`tree`, with the mapping types and key order of `like` wherever their keys agree."""
    if isinstance(like, dict | FrozenDict) and isinstance(tree, Mapping) and set(like) == set(tree):
        items = {key: align(tree[key], like=value) for key, value in like.items()}
        return FrozenDict(items) if isinstance(like, FrozenDict) else items
    return tree
