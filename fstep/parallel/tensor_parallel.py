"""The strategy for a model that torch's `parallelize_module` has split over a tensor dimension.

The model does its own collectives along that dimension. Along the others, this rank's parts of the
weights are trained as the weights of a smaller model, by a strategy that knows of no more.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import Flow, FrozenDict, TrainState, evolve, listing, nest, tree
from fstep.core.internals import dtensor_parts, is_dtensor
from fstep.core.numerics import scalar, widen
from fstep.distributed.collectives import Group, current_token
from fstep.distributed.gather import unshard
from fstep.distributed.sharded_tensor import full_tensors
from fstep.distributed.sharding import TENSOR, DimSharding, Index, default_group, form_of
from fstep.parallel import agreement
from fstep.parallel.tensor_leaves import Split, TensorLeaves, map_leaves
from fstep.parallel.tensor_mesh import meshes_for, split_dimensions
from fstep.step.grad.losses import LossOutput
from fstep.step.grad.result import GradResult
from fstep.step.grad.tasks import Tasks
from fstep.step.model.binding import Weights
from fstep.step.stages import Metrics
from fstep.step.strategy import Apply, Forward, Read, Strategy

# These see nothing of the tensor dimension, or get a state that is local already.
_OF_DATA = (
    *("loss_fn", "rank", "needs_counts", "syncs_batch_norm", "exchange", "device", "begin_pass"),
    *("after_microbatches", "mask", "sum_counts", "reduce_output"),
)
_OTHER_BATCHES = (
    "The ranks of a tensor dimension have different batches, but work on one together. Share the "
    "data along the data dimensions alone, as with StepLoader(..., ranks=mesh['dp'].mesh.tolist())."
)
_PARTIAL = (
    "A parameter that is no DTensor has other gradients on the ranks of a tensor dimension, so it "
    "acts on a split activation. Give its module a style that sums them, such as SequenceParallel."
)
_PRIME = 2**31 - 1


class TensorParallel(Strategy):
    """The strategy of a training or evaluation step whose model has `DTensor`s.

    Args:
        for_data: Makes the strategy of a step on the data dimensions.
    """

    is_collective = in_lockstep = True

    def __init__(self, step: Any, for_data: Callable[[Any], Strategy]) -> None:
        if isinstance(step.loss_fn, Tasks) or getattr(step, "gradients", None) is not None:
            raise ValueError("Tensor parallelism cannot be combined with Tasks or `gradients=`.")
        dims, meshes = split_dimensions(step.binding), meshes_for(step.mesh, step.binding)
        own = step.binding.weights.params | step.binding.weights.frozen
        splits = {
            name: Split(DimSharding(meshes.leaves, dim), form_of(own[name]))
            for name, dim in dims.items()
            if dim is not None
        }
        self._leaves, self._group = TensorLeaves(meshes, splits), _group_of(meshes.leaves)
        self.repeats_batches, self._distributed = self._group.position > 0, dims.keys()
        smaller = copy.copy(step)
        smaller.mesh, smaller.binding = meshes.data, copy.copy(step.binding)
        smaller.binding.weights = _map_weights(_local_form, step.binding.weights)
        self._data = for_data(smaller)
        self._may_disagree = hasattr(step, "transform") and agreement.has_custom_transform(
            step.transform
        )
        for name in _OF_DATA:
            setattr(self, name, getattr(self._data, name))

    def alone(self) -> Strategy:
        raise ValueError("One rank cannot repeat by itself a step that has tensor parallelism.")

    def check_ranks(self, step: Any) -> None:
        self._data.check_ranks(step)

    def broadcast(self, weights: Weights, seed: int) -> tuple[Weights, int]:
        """A split weight comes from the first rank that holds the same part, any other from 0."""
        splits, parts = self._leaves.weights, _map_weights(_local_part, weights)
        whole, seed = agreement.broadcast_weights(_without(parts, splits), seed, default_group())
        parts, _ = self._data.broadcast(_without(parts, {k for w in whole for k in w}), seed)
        found = {k: x for each in whole for k, x in each.items()}
        found |= {k: self._leaves.joined(splits[k], x) for each in parts for k, x in each.items()}
        # `init(weights=...)` sends what the file lacks as buffers, and reads parts of them after.
        found |= unshard({name: found[name] for name in weights.buffers})
        return Weights(*(FrozenDict({k: found[k] for k in each}) for each in weights)), seed

    def load(self, name: str, like: Tensor, read: Read) -> Tensor:
        if (split := self._leaves.weights.get(name)) is None:
            return self._data.load(name, form_of(like), read)
        first, *rest = split.sharding.index(like.shape)

        def read_within(index: Index) -> Tensor:
            rows = range(len(like))[first][index[0] if index else slice(None)]
            return read((slice(rows.start, rows.stop), *rest))

        return self._leaves.joined(split, self._data.load(name, _local_form(like), read_within))

    def place(self, state: TrainState) -> TrainState:
        splits = self._leaves.splits(state)
        local = map_leaves(self._leaves.placed, splits, state, every=True)
        return map_leaves(self._leaves.joined, splits, self._data.place(local))

    def init_opt_state(self, init: Callable[[TrainState], Any], state: TrainState) -> TrainState:
        splits = dict(self._leaves.splits(state))

        def init_parts(local: TrainState) -> Any:
            new = evolve(local, opt_state=init(map_leaves(Split.wrapped, splits, local)))
            added = self._leaves.splits(evolve(new, params=FrozenDict(), frozen=FrozenDict()))
            splits.update(added)
            return map_leaves(Split.unwrapped, added, new).opt_state

        local = self._data.init_opt_state(init_parts, self.local(state))
        return map_leaves(self._leaves.joined, splits, local)

    def check(self, state: TrainState, needed: Any) -> None:
        placed = map_leaves(self._leaves.is_placed, self._leaves.splits(state), state, every=True)
        fields = {"params": placed.params, "frozen": placed.frozen, "opt_state": placed.opt_state}
        if wrong := [name for name, fits in nest.leaves_by_name("", fields).items() if not fits]:
            raise ValueError(
                f"The state is not split as the model is: see {listing(wrong, 3)}. "
                "step.init(state=state), on every rank, splits it anew."
            )
        self._data.check(self.local(state), needed)

    def local(self, state: TrainState) -> TrainState:
        return map_leaves(lambda _, leaf: self._leaves.local(leaf), {}, state, every=True)

    def needs_others(self, state: TrainState) -> bool:
        return True

    def gather_params(self, state: TrainState) -> TrainState:
        return self._data.gather_params(self.local(state))

    def forward(
        self, forward: Forward, model: Any, state: TrainState, batch: Any, examples: int
    ) -> tuple[LossOutput, Any]:
        token, mark = current_token(state.applied), _fingerprint(batch, state.applied.device)
        token.require((token.gather(mark[None], self._group) == mark).all(), _OTHER_BATCHES)
        output, carry = self._data.forward(forward, model, state, batch, examples)
        terms, aux = nest.map_tensors(_whole, (output.terms, output.aux))
        return replace(output, terms=terms, aux=aux), carry

    def update(
        self, apply: Apply, state: TrainState, result: GradResult
    ) -> tuple[TrainState, Metrics]:
        splits, weights = self._leaves.splits(state), self._leaves.weights

        def wrapped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {k: weights[k].wrapped(x) if k in weights else x for k, x in tensors.items()}

        def apply_to_parts(local: TrainState, result: GradResult) -> tuple[TrainState, Metrics]:
            self._require_same_gradients(result.grads)
            result = replace(result, grads=wrapped(result.grads), params=wrapped(result.params))
            new, metrics = apply(map_leaves(Split.wrapped, splits, local), result)
            return map_leaves(Split.unwrapped, splits, new), metrics

        new, metrics = self._data.update(apply_to_parts, self.local(state), result)
        return map_leaves(self._leaves.joined, splits, new), metrics

    def _require_same_gradients(self, grads: Mapping[str, Tensor]) -> None:
        """Of the plain parameters, which nothing sums. A GPU's kernels may differ in rounding."""
        plain = [grad for name, grad in grads.items() if name not in self._distributed]
        if not plain:
            return
        norms = torch.stack(full_tensors([torch.linalg.vector_norm(widen(g)) for g in plain]))
        token = current_token(norms)
        least, most = token.gather(norms, self._group).aminmax(dim=0)
        token.require(~(most - least > 0.02 * most + 1e-5 * most.max()).any(), _PARTIAL)

    def agree(self, flow: Flow, *, is_guarded: bool) -> Flow:
        flow = self._data.agree(flow, is_guarded=is_guarded)
        return agreement.unanimous(flow, self._group) if self._may_disagree else flow


def _group_of(mesh: Any) -> Group:
    return Group.of(mesh.get_group(TENSOR))


def _map_weights(function: Callable[[Tensor], Tensor], weights: Weights) -> Weights:
    return Weights(*(tree.map(function, each) for each in weights))


def _without(weights: Weights, names: Any) -> Weights:
    return Weights(*(FrozenDict({k: x for k, x in w.items() if k not in names}) for w in weights))


def _local_part(weight: Tensor) -> Tensor:
    return dtensor_parts(weight)[0] if is_dtensor(weight) else weight


def _local_form(weight: Tensor) -> Tensor:
    return form_of(_local_part(weight)) if is_dtensor(weight) else weight


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def _fingerprint(batch: Any, device: torch.device) -> Tensor:
    """A sum over the bits of a batch's arrays, weighted by their places. It has no rounding."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    for _, leaf in nest.named_leaves(batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.tensor(leaf)
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.layout is torch.strided:
            real = torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf.detach()
            bits = real.view(getattr(torch, f"int{8 * real.itemsize}")).flatten().long() % _PRIME
            weights = torch.arange(bits.shape[0], device=bits.device) % 251 + 1
            total = (total * 31 + scalar(((bits + 1) * weights).sum(), device)) % _PRIME
    return total
