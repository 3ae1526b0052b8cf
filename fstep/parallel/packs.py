"""Many gradients as one tensor, so that weighing them is one operation and not one for each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fstep.distributed.buckets import buckets_of, joined
from fstep.distributed.sharding import RowSharding, Sharding, padded


@dataclass(frozen=True, eq=False)
class Pack:
    """Gradients of one sharding.

    Attributes:
        joined: Their entries, with a row for each shard. A task's head keeps its own shape.
    """

    sharding: Sharding | None
    shapes: Mapping[str, Sequence[int]]
    joined: Tensor

    def parted(self, own: Tensor) -> dict[str, Tensor]:
        """This rank's part of each gradient, as a view of its part of a tensor like `joined`."""
        if self.sharding is None:
            flat = own.view(-1).split([math.prod(shape) for shape in self.shapes.values()])
            return {
                k: x.view(shape) for (k, shape), x in zip(self.shapes.items(), flat, strict=True)
            }
        if not isinstance(self.sharding, RowSharding):
            return dict.fromkeys(self.shapes, own)
        sharding, parts = self.sharding, {}
        sizes = [len(sharding.rows(n, 0)) * math.prod(rest) for n, *rest in self.shapes.values()]
        for (name, (n, *rest)), flat in zip(
            self.shapes.items(), own.view(-1).split(sizes), strict=True
        ):
            rows, held = flat.view(-1, *rest), len(sharding.rows(n))
            parts[name] = rows if len(rows) == held else rows[:held]
        return parts


def packs_of(grads: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> Iterator[Pack]:
    """The gradients in packs of at most a bucket each."""
    for sharding in dict.fromkeys(map(shardings.get, grads)):
        names = [name for name in grads if shardings.get(name) == sharding]
        if sharding is None:
            pieces = [grads[name].reshape(-1) for name in names]
        elif isinstance(sharding, RowSharding):
            pieces = [_by_shard(grads[name], sharding.group.size) for name in names]
        else:
            yield from (Pack(sharding, {k: grads[k].shape}, grads[k]) for k in names)
            continue
        for bucket in buckets_of(pieces):
            shapes = {names[index]: grads[names[index]].shape for index in bucket}
            yield Pack(sharding, shapes, joined([pieces[index] for index in bucket]))


def _by_shard(grad: Tensor, count: int) -> Tensor:
    return padded(grad, len(grad) + -len(grad) % count).reshape(count, -1)
