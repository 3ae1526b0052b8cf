"""What a forward and backward pass needs of the other ranks."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fstep.distributed.collectives import Group, current_turn


@dataclass(frozen=True, eq=False)
class Peers:
    """The ranks that have the same loss as this one: all, unless tasks divide them.

    Attributes:
        rank: This one's, among all.
        norms: The layers that take their statistics over the peers' examples.
        has_tasks: Whether each term of the loss may be a mean over other ranks.
    """

    rank: int
    group: Group
    norms: Sequence[nn.Module]
    has_tasks: bool

    def pooled(self, counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each term's count over all the peers."""
        names = sorted(counts)
        own = torch.stack([counts[name].double() for name in names])
        mark = zlib.crc32(repr(names).encode())
        marks = own.new_full((32 - len(names) % 32,), mark)  # Unequal lengths would crash gloo.
        turn = current_turn(own)
        sums = turn.sum(torch.cat([own, marks]), self.group)
        turn.require(sums[-1] == mark * self.group.size, _OTHER_TERMS)
        return {name: sums[index].to(counts[name].dtype) for index, name in enumerate(names)}


_OTHER_TERMS = (
    "The ranks' losses have different terms. Return the same ones on every rank, and for a term "
    "that a batch lacks, fstep.Mean(total=0.0, count=0)."
)
