"""Reducing the gradients, buffers and metrics of all ranks, in as few collectives as can be."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fstep.core import TrainState, describe
from fstep.core.numerics import cast, is_inexact, laid_out, widen
from fstep.distributed.buckets import as_digits, from_digits, sums
from fstep.distributed.collectives import EffectToken, Group, current_token
from fstep.distributed.sharded_tensor import from_part
from fstep.distributed.sharding import RowSharding, Sharding
from fstep.parallel.metric_rows import EXAMPLES, WEIGHT, MetricRows, rows_at
from fstep.parallel.packs import Pack, packs_of
from fstep.step.grad.losses import LossOutput
from fstep.step.grad.result import GradResult
from fstep.step.train import Step

# Among the gradients, each rank sends room for every rank's row. With more, a gather is cheaper.
MOST_RANKS_IN_A_BUCKET = 16


class Reducer:
    """The reduction of one step's results.

    Args:
        users: For each parameter and buffer of a task's head, the ranks that use it.
    """

    def __init__(
        self, step: Step, group: Group, rows: MetricRows, users: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._group, self._rows, self._users = group, rows, users
        self._trained, self._transient = step.trained, step.binding.transient
        self._averages_buffers = step.buffers == "mean"

    def reduce(
        self,
        state: TrainState,
        local: GradResult,
        shardings: Mapping[str, Sharding],
    ) -> GradResult:
        """The result, with the same bits on every rank. Gradients in `shardings` come sharded."""
        token = current_token(state.applied)
        weight = weight_of_rank(local.output, local.count, is_share=local.is_share)
        names = [name for name in self._trained if name not in local.reduced]
        packs = list(packs_of({name: self._own(name, state, local) for name in names}, shardings))
        weighted = {pack: _weighted(pack.joined, weight) for pack in packs}
        precision = next(iter((weighted or local.reduced).values())).dtype.to_real()
        changes = self._buffer_changes(state.buffers, local, precision)
        row = self._rows.row(local.output, local.weight, state)
        summed, changes, rows = self._exchanged(token, weighted, changes, row, precision)

        output = self._rows.merged(local.output, rows)
        count, means, grads = rows[:, WEIGHT].sum(), dict(local.reduced), {}
        for pack, total in summed.items():
            mean = total if local.is_share else total / cast(count, total.dtype)
            means |= pack.parted(torch.where(count == 0, 0, mean))
        for name in self._trained:
            grad, p = means[name], state.params[name]
            grads[name] = (
                from_part(shardings[name], grad, len(p)) if name in shardings else laid_out(grad, p)
            )
        buffers = {**state.buffers, **local.buffers}
        for name, change in changes.items():
            buffers[name] = self._changed_buffer(name, state.buffers[name], change, rows)
        given = None if local.count is None else cast(count, local.count.dtype)
        return GradResult(grads, output, local.params, buffers, local.carry, given)

    def _own(self, name: str, state: TrainState, local: GradResult) -> Tensor:
        """This rank's gradient, in the dtype that it travels in."""
        p, grad = state.params[name], local.grads.get(name)
        dtype = torch.promote_types(p.dtype, torch.float32)
        if grad is None:
            return state.applied.new_zeros((), dtype=dtype).expand(p.shape)
        if self._group.position not in self._ranks_using(name):
            raise ValueError(
                f"The loss of rank {self._group.position} depends on {name}, which is in the head "
                f"of a task that ranks {list(self._ranks_using(name))} train. What tasks share "
                "belongs in no `head`."
            )
        return cast(grad, dtype)

    def _exchanged(
        self,
        token: EffectToken,
        grads: Mapping[Pack, Tensor],
        changes: dict[str, Tensor],
        row: Tensor,
        precision: torch.dtype,
    ) -> tuple[dict[Pack, Tensor], dict[str, Tensor], Tensor]:
        """The sums of the gradients and of the changes, and every rank's row."""
        table = []
        if self._group.size <= MOST_RANKS_IN_A_BUCKET:
            digits = as_digits(row.view(torch.int64), precision)
            is_this_rank = torch.arange(self._group.size, device=row.device) == self._group.position
            table = [digits * is_this_rank[:, None, None]]

        summed: dict[Pack, Tensor] = {}
        arrived: list[Tensor] = []
        for sharding in dict.fromkeys(pack.sharding for pack in grads if pack.sharding):
            packs = [pack for pack in grads if pack.sharding == sharding]
            riders, table = (table, []) if isinstance(sharding, RowSharding) else ([], table)
            results = sharding.reduce(token, [grads[pack] for pack in packs], riders)
            summed |= zip(packs, results, strict=False)
            arrived += results[len(packs) :]
        packs = [pack for pack in grads if pack.sharding is None]
        whole = [*map(grads.__getitem__, packs), *changes.values(), *table]
        rest = iter(sums(token, whole, self._group))
        summed |= {pack: next(rest) for pack in packs}
        changes = {name: next(rest) for name in changes}
        arrived += rest

        if arrived:
            rows = from_digits(arrived[0], torch.int64).view(torch.float64)
        else:
            rows = token.gather(row, self._group)
        return summed, changes, rows

    # An averaged buffer travels as its change, so an entry that no rank changed keeps its bits.

    def _buffer_changes(
        self, before: Mapping[str, Tensor], local: GradResult, precision: torch.dtype
    ) -> dict[str, Tensor]:
        changes, examples = {}, local.output.examples
        for name, old in before.items():
            new, users = local.buffers.get(name, old), self._ranks_using(name)
            if name in self._transient and not is_inexact(old):
                continue  # A mask or a table of positions, which may be large.
            if new.shape != old.shape or new.dtype != old.dtype:
                raise ValueError(
                    f"The buffer {name} was {describe(old)} and the model made it {describe(new)}. "
                    "Under a mesh it must keep its form, or the ranks could not agree on its value."
                )
            if self._is_averaged(old):
                weight = examples * (self._group.position in users)
                changes[name] = torch.where(weight == 0, 0, (widen(new) - _base(old)) * weight)
            else:
                value = torch.where(examples == 0, old, new)
                value = widen(value) if is_inexact(old) else as_digits(value, precision)
                changes[name] = (
                    value if self._group.position == users[0] else torch.zeros_like(value)
                )
        return changes

    def _changed_buffer(self, name: str, old: Tensor, change: Tensor, rows: Tensor) -> Tensor:
        if self._is_averaged(old):
            examples = rows_at(rows, self._ranks_using(name))[:, EXAMPLES].sum().long()
            new = torch.where(examples == 0, old, cast(_base(old) + change / examples, old.dtype))
        elif is_inexact(old):
            new = change.to(old.dtype, copy=True)
        else:
            new = from_digits(change, old.dtype)
        return laid_out(new, old)

    def _is_averaged(self, buffer: Tensor) -> bool:
        return self._averages_buffers and is_inexact(buffer)

    def _ranks_using(self, name: str) -> tuple[int, ...]:
        return self._users.get(name) or tuple(range(self._group.size))


def weight_of_rank(output: LossOutput, count: Tensor | None = None, *, is_share: bool) -> Tensor:
    """Gradients that are a share of the whole loss's only add up. Others are those of this rank's
    own mean, and weigh its count."""
    count = output.loss_and_count()[1] if count is None else count
    return torch.where(output.examples == 0, 0, 1 if is_share else count)


def total_weight(weight: Tensor, group: Group) -> Tensor:
    """What to divide the ranks' weights by: their sum, or 1 if none has any."""
    total = current_token(weight).sum(weight.double().reshape(1), group)[0]
    return torch.where(total == 0, 1, total)


def _weighted(grads: Tensor, weight: Tensor) -> Tensor:
    """Selection, unlike a product with 0, lets no NaN through."""
    return torch.where(weight == 0, 0, grads * cast(weight, grads.dtype))


def _base(old: Tensor) -> Tensor:
    return torch.where(old.isfinite(), widen(old), 0)
