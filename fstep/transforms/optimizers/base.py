"""The bookkeeping around a rule that updates one parameter."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import Flow, Number, Selector, Tensors, Transform, hypers_in, listing, selected
from fstep.core.checks import check_non_negative
from fstep.core.foreach import foreach
from fstep.core.frozen import as_dict
from fstep.core.numerics import cast, device_of, finest_float, is_inexact, scalar, widen
from fstep.transforms.common import report, stored_like, zero_count
from fstep.transforms.optimizers.layerwise_decay import LayerwiseRate, Rate
from fstep.transforms.optimizers.rates import check_rates, current_rates, declared_rates
from fstep.transforms.quantized import Quantized, dither, in_8_bits

Hyperparams = Mapping[str, Any]

# What the parameters of one call of `prepare` share: their layer's depth, whether they decay, the
# dtype of their rule, and the name of the one, if each has its own rate.
Group = tuple[int, bool, torch.dtype, str | None]

_RULE_DTYPES = dict.fromkeys([torch.float64, torch.complex128], torch.float64)

# From a parameter, in at least fp32, to the start of its moment. `None` if it has no such moment.
Start = Callable[[Tensor], Tensor | None]


class UpdateRule(NamedTuple):
    """One update of some parameters. Vectors have an entry for each of them.

    Attributes:
        rule: `(p, g, moments, *its entry of each coefficient) -> (p, moments)`.
        coefficients: Vectors.
        tallies: The next value of each of the optimizer's tallies, as vectors.
        is_elementwise: Whether the rule treats each entry by itself, whatever the shape.
    """

    rule: Callable[..., tuple[Tensor, Sequence[Tensor]]]
    coefficients: Sequence[Tensor] = ()
    scalars: Sequence[Tensor] = ()
    is_elementwise: bool = True


def optimizer(
    name: str,
    prepare: Callable[[Hyperparams, Tensor], UpdateRule],
    lr: Rate,
    weight_decay: Number,
    weight_decay_on: Selector | None,
    maximize: bool,
    numbers: Mapping[str, Number],
    moments: Mapping[str, Start],
    scalars: Mapping[str, float] | None = None,
    check: Callable[[Tensors], None] | None = None,
) -> Transform:
    """An optimizer from its rule.

    `prepare(hp, t)` is called once for all the parameters that share a rate and a decay. `hp`
    has the current "lr", "weight_decay" and `numbers`, and a vector for each of `scalars`, which
    are 0-d states by parameter. The vector `t` says which update this is for each, from 1.
    If `lr` is a dict, it is called for each parameter, with 0-d tensors in place of vectors. "lr"
    and the coefficients may then have the parameter's shape.

    torch counts updates by parameter, and the counts differ where the loss reaches a parameter
    on some calls only. The state holds that difference as `missed`, which seldom needs writing.
    """
    by_name = declared_rates(name, lr)
    rates: dict[str, Any] = {"lr": lr} if by_name is None else {}
    if isinstance(lr, LayerwiseRate):
        rates = {"lr": lr.lr, "layer_decay": lr.decay}
    check_non_negative(name, **rates, weight_decay=weight_decay)
    numbers = {**rates, "weight_decay": weight_decay, **numbers}
    starts = scalars or {}

    def groups(params: Tensors, reached: Tensors) -> dict[Group, list[str]]:
        depths = lr.depths(params) if isinstance(lr, LayerwiseRate) else {}
        role = f"{name}: weight_decay_on"
        decaying = set(
            params if weight_decay_on is None else selected(weight_decay_on, params, role)
        )
        found: dict[Group, list[str]] = {}
        params = as_dict(params)
        for key in reached:
            dtype = _RULE_DTYPES.get(params[key].dtype, torch.float32)
            group = depths.get(key, 0), key in decaying, dtype, None if by_name is None else key
            found.setdefault(group, []).append(key)
        return found

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        groups(params, params)  # A bad selector is an error now, not at the first update.
        if by_name is not None:
            check_rates(name, by_name, params)
        if check:
            check(params)
        opt_state: dict[str, Any] = {"count": zero_count(params)}
        if moments:
            opt_state["missed"] = {key: zero_count(params) for key in params}
        for moment, start in moments.items():
            if kept := {k: m for k, p in params.items() if (m := start(widen(p))) is not None}:
                opt_state[moment] = kept
        for scalar_name, value in starts.items():
            opt_state[scalar_name] = {k: scalar(value, device_of(params.values())) for k in params}
        return opt_state

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, next_count = opt_state["count"], opt_state["count"] + 1
        values = {key: flow.resolve(number, count) for key, number in numbers.items()}
        own_rates = {} if by_name is None else current_rates(name, lr, flow, count)
        params = dict(flow.params.items())
        new = {key: dict(opt_state[key].items()) for key in opt_state if key != "count"}
        written, grads = [params, *(new[m] for m in moments if m in new)], as_dict(flow.grads)
        for (depth, decays, dtype, alone), keys in groups(flow.params, flow.grads).items():
            hp = values | {key: _stacked(opt_state[key], keys) for key in starts}
            if depth:
                hp["lr"] = hp["lr"] * hp["layer_decay"] ** depth
            if not decays:
                hp["weight_decay"] = 0.0
            t = next_count.expand(len(keys))
            if moments:
                t = t - _stacked(opt_state["missed"], keys)
            t = t.to(finest_float(count.device))
            if alone is None:
                prepared = prepare(hp, t)
            else:
                hp |= {"lr": own_rates[alone], **{key: hp[key][0] for key in starts}}
                prepared = _for_one(name, prepare(hp, t[0]), hp["lr"])
            vectors = [cast(c, dtype) if is_inexact(c) else c for c in prepared.coefficients]
            rows, tables = {}, {}
            for key, *entries in zip(keys, *[vector.unbind() for vector in vectors], strict=True):
                tables[key] = own = [table for table in written if key in table]
                rows[key] = (*[table[key] for table in own], grads[key], *entries)
            of_row = partial(_updated, prepared.rule, len(vectors), maximize)
            results = {}
            if quantized := [k for k, row in rows.items() if Quantized in map(type, row)]:
                offset = dither(flow)
                results = {
                    key: in_8_bits(of_row, rows.pop(key), offset, prepared.is_elementwise)
                    for key in quantized
                }
            if prepared.is_elementwise:
                results |= foreach(of_row, rows)
            else:
                results |= {key: of_row(*row) for key, row in rows.items()}
            for key, result in results.items():
                for table, value in zip(tables[key], result, strict=True):
                    table[key] = value
            for scalar_name, vector in zip(starts, prepared.scalars, strict=True):
                new[scalar_name].update(zip(keys, vector.unbind(), strict=True))
        if moments:
            new["missed"] |= {k: opt_state["missed"][k] + 1 for k in params if k not in grads}
        flow = flow.replace(params=params)
        if by_name is None:
            flow = report(flow, name, "lr", values["lr"])
        return flow, {"count": next_count, **new}

    hypers = hypers_in([*numbers.values(), *([] if by_name is None else [lr, *by_name.values()])])
    return Transform(name, init, update, "optimizer", hypers=hypers)


def _for_one(owner: str, prepared: UpdateRule, rate: Any) -> UpdateRule:
    """The rule of one parameter, with its coefficients and scalars as vectors of one entry."""
    if any(value.ndim for value in prepared.scalars):
        raise ValueError(f"{owner} takes a rate for each parameter, but not for each entry.")
    return prepared._replace(
        coefficients=[value[None] for value in prepared.coefficients],
        scalars=[value[None] for value in prepared.scalars],
        # A rule that holds a rate for each entry fits the parameter's own shape only.
        is_elementwise=prepared.is_elementwise and not getattr(rate, "ndim", 0),
    )


def takes_quantized(update: Callable[..., Any]) -> bool:
    """Whether it is the `update` of an `optimizer`, whose moments may be `Quantized`."""
    return getattr(update, "__module__", None) == __name__


def _updated(
    rule: Callable[..., Any], coefficients: int, maximize: bool, *row: Tensor
) -> tuple[Tensor, ...]:
    """The next parameter and moments. `row` has those, the gradient, and the coefficients."""
    *olds, g = row[: len(row) - coefficients]
    p = _real(widen(olds[0]))
    g = cast(_real(-g if maximize else g), p.dtype)
    p, moved = rule(p, g, [_real(moment) for moment in olds[1:]], *row[len(olds) + 1 :])
    return tuple(stored_like(old, new) for old, new in zip(olds, (p, *moved), strict=True))


def zeros(*moments: str) -> dict[str, Start]:
    """Moments that have their parameter's shape and start at 0."""
    return dict.fromkeys(moments, torch.zeros_like)


def decay_rule(
    hp: Hyperparams, *, decoupled: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """`(p, g) -> (p, g)` with weight decay: taken off `p` if decoupled, or else added to `g`."""
    decay = hp["weight_decay"]
    if not isinstance(decay, Tensor) and decay == 0:
        return lambda p, g: (p, g)
    if decoupled:
        kept = 1 - hp["lr"] * decay
        return lambda p, g: (p * kept, g)
    return lambda p, g: (p, cast(g + decay * p, g.dtype))


def _stacked(tensors: Tensors, keys: Sequence[str]) -> Tensor:
    tensors = as_dict(tensors)
    return torch.stack([tensors[key] for key in keys])


def _real(tensor: Tensor) -> Tensor:
    """torch's optimizers treat a complex number as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def require_real(owner: str, params: Tensors) -> None:
    if names := [key for key, p in params.items() if p.is_complex()]:
        raise ValueError(
            f"{owner} cannot train the complex {listing(names)}. Give them to another optimizer "
            "with fstep.partition."
        )
