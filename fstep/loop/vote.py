"""How the ranks of a loop come to one decision."""

from typing import Any

import torch
import torch.distributed as dist

from fstep.distributed.world import World, among_ranks, world


def require_same(what: str, **arguments: Any) -> None:
    """Refuse now, on every rank, what would leave some waiting for the others."""
    first, *others = world().exchange(arguments, what)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if first[name] != other[name]), None):
            raise ValueError(
                f"Every rank needs the same {name} at {what}, but rank 0 has {first[name]} and "
                f"rank {rank} has {other[name]}."
            )


class Vote:
    """A decision that one rank can make for all, without a wait at every step.

        vote = fstep.Vote()
        for batch in loader:
            state, metrics = train_step(state, batch)
            if vote(time.monotonic() > deadline):
                break

    Every rank makes it, and calls it equally often. All get the same answer: true at once if all
    wish it, and at the next call if only some do. In one process the answer is the wish.
    """

    def __init__(self) -> None:
        self._world = world().another()  # A vote stays open while other collectives run.
        self._open: tuple[Any, torch.Tensor] | None = None

    def __call__(self, wish: Any, *, wait: bool = False) -> int:
        """Cast this rank's vote.

        Args:
            wish: A boolean, or a whole number.
            wait: Whether to wait for the others, so that the answer is never a call late.

        Returns:
            The largest wish, which is the same on all ranks.

        Raises:
            RankError: Another rank has died.
        """
        if self._world.size == 1:
            return int(wish)
        carried, _ = self._count()
        self._open = None
        if carried:
            return carried
        ballot = torch.tensor([int(wish), not wish], dtype=torch.int64, device="cpu")
        with among_ranks("a vote"):
            work = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._world.group, async_op=True)
        self._open = work, ballot
        # Only those who wish look at once. If that is everyone, they all know that it is.
        if wish or wait:
            largest, has_dissent = self._count()
            if wait or not has_dissent:
                self._open = None
                return largest
        return 0

    def close(self) -> None:
        """Give up the connection. Every rank does."""
        if self._world.size > 1 and dist.is_initialized():
            self._count()
            dist.destroy_process_group(self._world.group)
        self._world, self._open = World(), None

    def _count(self) -> list[int]:
        if self._open is None:
            return [0, 0]
        work, ballot = self._open
        with among_ranks("a vote"):
            work.wait()
        return ballot.tolist()
