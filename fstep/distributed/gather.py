"""Getting the whole of what ranks hold in parts."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor

from fstep.core import Output, nest, tree
from fstep.core.internals import is_dtensor
from fstep.core.numerics import laid_out
from fstep.distributed.sharded_tensor import from_part, full_tensors
from fstep.distributed.sharding import TensorSharding, local_part, sharding_of
from fstep.distributed.world import world

Tree = TypeVar("Tree")


def unshard(state: Tree) -> Tree:
    """Gather a sharded state, or any part of one.

    Every rank must call it, and each gets all. Other leaves are not copied.

    Args:
        state: A state, or a tree of its leaves.

    Returns:
        The same tree, with a plain tensor in place of each `DTensor`.

    Raises:
        RankError: Another rank has died, or does not take part.
    """
    leaves, structure = tree.flatten(state)
    if not any(map(is_dtensor, leaves)):
        return state
    wholes = full_tensors([as_sharded(leaf) for leaf in leaves])
    pairs = zip(wholes, leaves, strict=True)
    return tree.unflatten(structure, [w if w is x else laid_out(w, x) for w, x in pairs])


def gather(output: Output, *, ranks: Iterable[int] | None = None) -> Output:
    """Join an `Output` with those of the other ranks.

    Every rank must call it. It waits for the device, so a step leaves each rank its own.

    Args:
        output: This rank's.
        ranks: Those whose outputs are joined, by default all. Under tensor parallelism, give those
            that share the data, since the others repeat theirs.

    Returns:
        The outputs of all ranks in their order, on the CPU.

    Raises:
        TypeError: `output` is another kind of metric.
        RankError: Another rank has died, or does not take part.
    """
    if not isinstance(output, Output):
        raise TypeError(
            f"gather takes a fstep.Output, not a {type(output).__name__}. A step's other metrics "
            "are reduced already, and fstep.unshard gathers a state."
        )
    local = nest.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), output)
    outputs = world().exchange(local, "fstep.gather")
    return Output.join(outputs if ranks is None else [outputs[rank] for rank in sorted(ranks)])


def as_sharded(leaf: Any) -> Tensor:
    """A leaf of a state as a `ShardedTensor`, if it is split."""
    if (sharding := sharding_of(leaf)) is None:
        return leaf
    part = local_part(leaf)
    if isinstance(sharding, TensorSharding):
        if sharding.inner is not None:
            rows = len(leaf) if sharding.dim else len(sharding.outer.rows(len(leaf)))
            part = from_part(sharding.inner, part, rows)
        sharding = sharding.outer
    return from_part(sharding, part, leaf.shape[sharding.dim])
