"""The pass of all the ranks' batches as one, from the pass of each."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fstep.core.messages import describe
from fstep.core.numerics import cast, is_inexact, laid_out, widen
from fstep.core.state import TrainState
from fstep.distributed.collectives import Turn, current_turn
from fstep.distributed.packing import as_digits, from_digits, sums
from fstep.distributed.splits import Shards, Split
from fstep.distributed.spread import from_part
from fstep.step.gradients import Pass
from fstep.step.mesh.reports import EXAMPLES, WEIGHT, rows_at
from fstep.step.mesh.team import Team

# Among the gradients, each rank sends room for every rank's row. With more, a gather is cheaper.
MOST_RANKS_IN_A_BUCKET = 16


def reduced(
    team: Team,
    state: TrainState,
    own: Pass,
    trained: Sequence[str],
    *,
    is_share: bool,
    splits: Mapping[str, Split],
) -> Pass:
    """With the same bits on every rank. A gradient that is in `splits` comes as a `Spread`.

    Gradients that are a share of the whole loss's only add up. Others are those of this rank's own
    mean, and weigh its count.
    """
    turn, examples = current_turn(state.applied), own.report.examples
    weight = torch.where(examples == 0, 0, 1 if is_share else own.weight)
    grads = {name: _weighted(team, name, state, own, weight) for name in trained}
    precision = next(iter(grads.values())).dtype.to_real()
    changes = _buffer_changes(team, state.buffers, own, precision)
    row = team.table.row(own.report, own.weight, state)
    grads, changes, rows = _exchanged(team, turn, splits, grads, changes, row, precision)

    report = team.table.merged(own.report, rows)
    count = rows[:, WEIGHT].sum()
    for name, grad in grads.items():
        grad = grad if is_share else grad / cast(count, grad.dtype)
        grad, p = torch.where(count == 0, 0, grad), state.params[name]
        grads[name] = from_part(splits[name], grad, len(p)) if name in splits else laid_out(grad, p)
    buffers = {**state.buffers, **own.buffers}
    for name, change in changes.items():
        buffers[name] = _changed_buffer(team, name, state.buffers[name], change, rows)
    given = None if own.count is None else cast(count, own.count.dtype)
    return Pass(grads, report, own.params, buffers, own.carry, given)


def _weighted(team: Team, name: str, state: TrainState, own: Pass, weight: Tensor) -> Tensor:
    p, grad = state.params[name], own.grads.get(name)
    dtype = torch.promote_types(p.dtype, torch.float32)
    if grad is None:
        return weight.new_zeros((), dtype=dtype).expand(p.shape)
    if team.rank not in team.ranks_using(name):
        raise ValueError(
            f"The loss of rank {team.rank} depends on {name}, which is in the head of a task that "
            f"ranks {list(team.ranks_using(name))} train. What tasks share belongs in no `head`."
        )
    # Selection, unlike a product with 0, lets no NaN through.
    return torch.where(weight == 0, 0, cast(grad, dtype) * cast(weight, dtype))


def _exchanged(
    team: Team,
    turn: Turn,
    splits: Mapping[str, Split],
    grads: Mapping[str, Tensor],
    changes: dict[str, Tensor],
    row: Tensor,
    precision: torch.dtype,
) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
    """The sums of the gradients and of the changes, and every rank's row."""
    table = []
    if team.size <= MOST_RANKS_IN_A_BUCKET:
        digits = as_digits(row.view(torch.int64), precision)
        is_own = torch.arange(team.size, device=row.device) == team.rank
        table = [digits * is_own[:, None, None]]

    summed: dict[str, Tensor] = {}
    arrived: list[Tensor] = []
    for split in dict.fromkeys(splits[name] for name in grads if name in splits):
        names = [name for name in grads if splits.get(name) == split]
        riders, table = (table, []) if isinstance(split, Shards) else ([], table)
        results = split.reduce(turn, [grads[name] for name in names], riders)
        summed |= zip(names, results, strict=False)
        arrived += results[len(names) :]
    names = [name for name in grads if name not in splits]
    rest = iter(sums(turn, [*map(grads.__getitem__, names), *changes.values(), *table], team.group))
    summed |= {name: next(rest) for name in names}
    changes = {name: next(rest) for name in changes}
    arrived += rest

    if arrived:
        rows = from_digits(arrived[0], torch.int64).view(torch.float64)
    else:
        rows = turn.gather(row, team.group)
    return {name: summed[name] for name in grads}, changes, rows


# An averaged buffer travels as its change, so that an entry which no rank changed keeps its bits.


def _buffer_changes(
    team: Team, before: Mapping[str, Tensor], own: Pass, precision: torch.dtype
) -> dict[str, Tensor]:
    changes, examples = {}, own.report.examples
    for name, old in before.items():
        new, users = own.buffers.get(name, old), team.ranks_using(name)
        if name in team.binding.transient and not is_inexact(old):
            continue  # A mask or a table of positions, which may be large.
        if new.shape != old.shape or new.dtype != old.dtype:
            raise ValueError(
                f"The buffer {name} was {describe(old)} and the model made it {describe(new)}. "
                "Under a mesh it must keep its form, or the ranks could not agree on its value."
            )
        if _is_averaged(team, old):
            weight = examples * (team.rank in users)
            changes[name] = torch.where(weight == 0, 0, (widen(new) - _base(old)) * weight)
        else:
            value = torch.where(examples == 0, old, new)
            value = widen(value) if is_inexact(old) else as_digits(value, precision)
            changes[name] = value if team.rank == users[0] else torch.zeros_like(value)
    return changes


def _changed_buffer(team: Team, name: str, old: Tensor, change: Tensor, rows: Tensor) -> Tensor:
    if _is_averaged(team, old):
        examples = rows_at(rows, team.ranks_using(name))[:, EXAMPLES].sum().long()
        new = torch.where(examples == 0, old, cast(_base(old) + change / examples, old.dtype))
    elif is_inexact(old):
        new = change.to(old.dtype, copy=True)
    else:
        new = from_digits(change, old.dtype)
    return laid_out(new, old)


def _base(old: Tensor) -> Tensor:
    return torch.where(old.isfinite(), widen(old), 0)


def _is_averaged(team: Team, buffer: Tensor) -> bool:
    return team.buffers == "mean" and is_inexact(buffer)
