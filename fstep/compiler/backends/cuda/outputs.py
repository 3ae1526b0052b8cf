"""A graph's scalar outputs as one vector for each dtype, so that a few copies get them all out."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, fx


class Outputs:
    """The packing of one graph's outputs."""

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self._count = len(nodes)
        self._others = [i for i, node in enumerate(nodes) if node.meta["val"].ndim]
        scalars: dict[torch.dtype, list[int]] = defaultdict(list)
        for position, node in enumerate(nodes):
            if not node.meta["val"].ndim:
                scalars[node.meta["val"].dtype].append(position)
        self._scalars = list(scalars.values())

    def pack(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        vectors = [torch.stack([outputs[i] for i in positions]) for positions in self._scalars]
        return [*(outputs[i] for i in self._others), *vectors]

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        outputs = dict(zip(self._others, packed, strict=False))
        for positions, vector in zip(self._scalars, packed[len(self._others) :], strict=True):
            outputs.update(zip(positions, vector.unbind(), strict=True))
        return list(map(outputs.__getitem__, range(self._count)))
