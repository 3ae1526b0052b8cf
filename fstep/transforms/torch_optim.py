"""Moving a run in from, and out to, a module with its `torch.optim` SGD, Adam or AdamW."""

import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fstep.core import Transform, describe, listing, tree
from fstep.core.internals import is_dtensor
from fstep.core.state import TrainState, require_state
from fstep.transforms.combinators import partition
from fstep.transforms.optimizers.adam import adam, adamw
from fstep.transforms.optimizers.momentum import sgd
from fstep.transforms.quantized import Quantized, dequantize, quantize

Group = Mapping[str, Any]
Members = dict[str, tuple[Tensor, Group]]


def import_optimizer(model: nn.Module, optimizer: Optimizer) -> Transform:
    """Make the transform that computes what a torch optimizer does, with its present settings.

    Parameter groups become a `partition` with the labels "group_0", "group_1" and so on.

    Args:
        model: The module that it trains.
        optimizer: Its `torch.optim` SGD, Adam or AdamW.

    Returns:
        The transform.

    Raises:
        TypeError: The optimizer is of another class.
        ValueError: It has parameters that the model lacks.

    >>> model = nn.Linear(2, 1)
    >>> import_optimizer(model, SGD([{"params": model.weight}, {"params": model.bias, "lr": 1}]))
    (group_0(sgd), group_1(sgd))
    """
    members = _members(model, optimizer)
    if any("initial_lr" in group for group in optimizer.param_groups):
        warnings.warn(
            "A scheduler drives this optimizer, but the transform keeps the rate that it has now. "
            "To go on with a schedule, write the transform yourself: fstep.adamw(schedule).",
            stacklevel=2,
        )
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    groups = {}
    for index, group in enumerate(optimizer.param_groups):
        names = {name for name in trained & members.keys() if members[name][1] is group}
        if names == trained:
            return _transform(optimizer, group)
        if names:
            groups[f"group_{index}"] = (_among(names), _transform(optimizer, group))
    return partition(name=None, **groups)


def import_run(
    model: nn.Module, optimizer: Optimizer, *, like: TrainState, step: int | None = None
) -> TrainState:
    """Make a state from a module's weights and its torch optimizer's moments.

    Args:
        model: The module that has been trained so far.
        optimizer: Its `torch.optim` SGD, Adam or AdamW.
        like: A state of the same step, such as `step.init()`, which gives the structure and the
            devices.
        step: The number of updates so far, where schedules go on from. Adam knows it, and SGD needs
            it.

    Returns:
        `like`, with copies of those weights and moments.

    Raises:
        TypeError: The optimizer is of another class, or SGD is given no `step`.
        ValueError: The state belongs to another model or optimizer.
    """
    members, weights = _members(model, optimizer), _weights(model, like)
    live = {k: optimizer.state.get(p, {}) for k, (p, _) in members.items() if k in like.params}
    made = {name: _updates(entry) for name, entry in live.items()}
    if step is None and isinstance(optimizer, SGD):
        raise TypeError("SGD does not count its updates. Say how many it has made, with step=...")
    least = max(made.values(), default=0)
    count = least if step is None else operator.index(step)
    if count < least:
        raise ValueError(f"step is {count}, but the optimizer has made {least} or more updates.")

    opt_state = _thaw(like.opt_state)
    holders = _holders(opt_state, optimizer, members)
    if orphans := [name for name in live if made[name] and name not in holders]:
        raise ValueError(
            f"The state has no place for the optimizer's moments of {listing(orphans)}. Make it "
            "with a step that trains them, as with fstep.import_optimizer(model, optimizer)."
        )
    for name, entry in holders.items():
        entry["count"] = count
        counted = count if made[name] and isinstance(optimizer, SGD) else made[name]
        entry["missed"][name] = count - counted
        for moment in _moments(optimizer, members[name][1]):
            old = entry[moment][name]
            whole = _expanded(old)
            new = _copy(live[name][moment], whole) if made[name] else torch.zeros_like(whole)
            entry[moment][name] = new if whole is old else quantize(new)
    for entry in _entries(opt_state):
        if set(entry) == {"count"}:  # A schedule's place, or SGD without momentum.
            entry["count"] = count
        elif "params" in entry and entry["count"] == 0:  # An average starts from the weights.
            for field in entry.keys() & {"params", "buffers"}:
                entry[field] = {k: _copy(weights[k], old) for k, old in entry[field].items()}
    return like.replace(
        params={name: _copy(weights[name], old) for name, old in like.params.items()},
        frozen={name: weights[name].detach() for name in like.frozen},
        buffers={name: _copy(weights[name], old) for name, old in like.buffers.items()},
        opt_state=opt_state,
        step=count,
        applied=count,
    )


def export_run(state: TrainState, model: nn.Module, optimizer: Optimizer) -> None:
    """Copy the state's weights into `model`, and its moments and counts into `optimizer`.

    The optimizer keeps its own settings, such as its learning rate.

    Args:
        state: The state of the run.
        model: The model that the state was made for.
        optimizer: Its `torch.optim` SGD, Adam or AdamW.

    Raises:
        TypeError: The optimizer is of another class, or the state is sharded.
        ValueError: The state belongs to another model or optimizer.
    """
    members, weights = _members(model, optimizer), _weights(model, state)
    holders = _holders(state.opt_state, optimizer, members)
    with torch.no_grad():
        for name, value in (state.params | state.frozen | state.buffers).items():
            weights[name].copy_(value)
    for name, entry in holders.items():
        p, group = members[name]
        optimizer.state.pop(p, None)
        if made := int(entry["count"] - entry["missed"][name]):  # Before that, torch has no state.
            live = {} if isinstance(optimizer, SGD) else {"step": _counter(made, p, group)}
            moments = {
                key: _copy(_expanded(entry[key][name]), p) for key in _moments(optimizer, group)
            }
            optimizer.state[p] = live | moments


def _members(model: nn.Module, optimizer: Optimizer) -> Members:
    """The optimizer's parameters, each with its group, by their names in the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {describe(model)}.")
    if type(optimizer) not in (SGD, Adam, AdamW):
        raise TypeError(
            f"optimizer must be torch.optim's own SGD, Adam or AdamW, not {describe(optimizer)}."
        )
    names = {p: name for name, p in model.named_parameters()}
    pairs = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    if strangers := [describe(p) for p, _ in pairs if p not in names]:
        raise ValueError(
            f"The optimizer has parameters that the model does not: {listing(strangers)}. Give "
            "the model that it was made for. Several modules go into one nn.ModuleDict."
        )
    return {names[p]: (p, group) for p, group in pairs}


def _weights(model: nn.Module, state: TrainState) -> dict[str, Tensor]:
    require_state(state)
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if any(map(is_dtensor, tree.leaves(state))):
        raise TypeError(
            "This state is split among ranks, and torch's optimizer is not. Give "
            "fstep.unshard(state), called on every rank. `step.init(state=state)` splits one again."
        )
    if split := [name for name, tensor in tensors.items() if is_dtensor(tensor)]:
        raise TypeError(
            f"The model holds DTensors, as after fully_shard: {listing(split)}. Load its full "
            "state_dict, and the optimizer's, into a plain model and optimizer, and give those."
        )
    held = state.params | state.frozen | state.buffers
    sides = {k: (describe(tensors.get(k)), describe(held.get(k))) for k in tensors | held}
    if wrong := [
        f"{k} is {a} in one and {b} in the other" for k, (a, b) in sides.items() if a != b
    ]:
        raise ValueError(f"The model and the state do not belong together: {listing(wrong)}.")
    return tensors


def _holders(opt_state: Any, optimizer: Optimizer, members: Members) -> dict[str, Any]:
    """For each of the optimizer's parameters, the entry of `opt_state` that has its moments."""
    holders: dict[str, Any] = {}
    for entry in _entries(opt_state):
        names = list(entry.get("missed", ()))
        if members.keys().isdisjoint(names):
            continue  # Another optimizer's, as in a GAN.
        for name in names:
            if name not in members:
                raise ValueError(
                    f"The state's optimizer trains {name}, and torch's does not. Leave it out "
                    "with make_step(freeze=...), or add it to torch's."
                )
            if holders.setdefault(name, entry) is not entry:
                raise ValueError(f"Two optimizers in the state train {name}. Remove one of them.")
            found = entry.keys() - {"count", "missed"}
            wanted = _moments(optimizer, members[name][1])
            if found != set(wanted):
                raise _other_optimizer(optimizer, wanted, sorted(found))
    wanted = max((_moments(optimizer, group) for group in optimizer.param_groups), key=len)
    if wanted and not holders:
        raise _other_optimizer(optimizer, wanted, [])
    return holders


def _other_optimizer(optimizer: Optimizer, wanted: list[str], found: list[str]) -> ValueError:
    return ValueError(
        f"This {type(optimizer).__name__} keeps {listing(wanted)}, but the state's optimizer keeps "
        f"{listing(found)}. Use the same kind, with the same momentum or amsgrad, on both sides."
    )


def _entries(node: Any) -> Iterator[Any]:
    """The states of the transforms that count their updates, however deep they are."""
    if isinstance(node, Mapping):
        if "count" in node and not isinstance(node["count"], Mapping):
            yield node
        else:
            for child in node.values():
                yield from _entries(child)


def _moments(optimizer: Optimizer, group: Group) -> list[str]:
    if isinstance(optimizer, SGD):
        return ["momentum_buffer"] if group["momentum"] else []
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


def _updates(live: Mapping[str, Any]) -> int:
    """How often torch has updated a parameter. SGD shows only whether it has."""
    return int(live.get("step", live.get("momentum_buffer") is not None))


def _counter(count: int, p: Tensor, group: Group) -> Tensor:
    """A count in the form in which torch's Adam keeps it."""
    device = p.device if group["fused"] or group["capturable"] else "cpu"
    is_wide = torch.get_default_dtype() == torch.float64 and not group["fused"]
    return torch.tensor(count, dtype=torch.float64 if is_wide else torch.float32, device=device)


def _transform(optimizer: Optimizer, group: Group) -> Transform:
    def numbers(*keys: str) -> dict[str, Any]:
        return {key: float(group[key]) for key in ("lr", "weight_decay", *keys)}

    if isinstance(optimizer, SGD):
        flags = {"nesterov": group["nesterov"], "maximize": group["maximize"]}
        return sgd(**numbers("momentum", "dampening"), **flags)
    factory = adamw if group["decoupled_weight_decay"] else adam
    beta1, beta2 = map(float, group["betas"])
    flags = {"amsgrad": group["amsgrad"], "maximize": group["maximize"]}
    return factory(**numbers("eps"), betas=(beta1, beta2), **flags)


def _among(names: set[str]) -> Any:
    """A selector for exact names, which as globs might match others."""
    return lambda name, tensor: name in names


def _copy(value: Tensor, like: Tensor) -> Tensor:
    value = value.detach()
    return torch.empty_like(like).copy_(value if like.is_sparse else value.to_dense())


def _expanded(moment: Tensor | Quantized) -> Tensor:
    return dequantize(moment) if isinstance(moment, Quantized) else moment


def _thaw(node: Any) -> Any:
    """The same tree in plain dicts, which can be written to."""
    return {key: _thaw(child) for key, child in node.items()} if isinstance(node, Mapping) else node
