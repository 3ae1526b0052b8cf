"""A graph's scalar outputs in one buffer, so that one copy saves them from the next replay."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx


class Outputs:
    """Packs and unpacks the outputs of one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        nodes: Any = graph.output_node().args[0]
        self._count = len(nodes)
        self._others = [i for i, node in enumerate(nodes) if node.meta["val"].ndim]
        scalars: dict[torch.dtype, list[int]] = defaultdict(list)
        for position, node in enumerate(nodes):
            if not node.meta["val"].ndim:
                scalars[node.meta["val"].dtype].append(position)
        # The widest come first, which keeps each aligned.
        self._scalars = sorted(scalars.items(), key=lambda item: -item[0].itemsize)
        self._sizes = [dtype.itemsize * len(own) for dtype, own in self._scalars]

    def pack(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        pieces = [outputs[i][None].view(torch.uint8) for _, own in self._scalars for i in own]
        return [*(outputs[i] for i in self._others), *([torch.cat(pieces)] if pieces else [])]

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        outputs = dict(zip(self._others, packed, strict=False))
        pieces = packed[-1].split_with_sizes(self._sizes) if self._scalars else ()
        for (dtype, positions), piece in zip(self._scalars, pieces, strict=True):
            outputs.update(zip(positions, piece.view(dtype).unbind(), strict=True))
        return list(map(outputs.__getitem__, range(self._count)))
