"""Random operations inside a sweep, where each member draws from generators of its own.

`vmap` would make one draw for all the members. It has no hook for that, so the first sweep puts
rules in front of torch's. For any other `vmap`, they call torch's.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.distributions import lowrank_multivariate_normal, multivariate_normal, normal, studentT

from fstep.core import nest
from fstep.core.contexts import set_variable
from fstep.core.internals import (
    batched,
    func_transforms,
    mutates,
    named_arguments,
    past_random_rules,
    unbatched,
)
from fstep.step.grad.operators import UntransformableError
from fstep.step.rng import seeding

_DRAWS = (
    "rand", "rand_like", "randn", "randn_like", "randint", "randint.low", "randint_like",
    "randint_like.low_dtype", "randperm", "random_", "random_.from", "random_.to", "uniform_",
    "normal_", "normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor",
    "normal.float_float", "bernoulli", "bernoulli.p", "bernoulli_.Tensor", "bernoulli_.float",
    "native_dropout", "multinomial", "binomial", "poisson", "cauchy_", "exponential_",
    "geometric_", "log_normal_", "_standard_gamma", "_sample_dirichlet",
)  # fmt: skip
# Given `generator=None`, Python's functions call these.
_WITH_GENERATOR = "rand.generator", "randn.generator", "randint.generator", "randperm.generator"
_WITHOUT_RULES = (
    "randint.low_generator", "rand_like.generator", "randn_like.generator",
    "randint_like.generator", "randint_like.low_generator_dtype",
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
)  # fmt: skip
_DROPOUTS = "dropout", "dropout_", "alpha_dropout", "alpha_dropout_"

_sweep: ContextVar[tuple[int, int] | None] = ContextVar("sweep", default=None)  # Level and size.


@contextmanager
def drawing_by_member(size: int) -> Iterator[None]:
    """A context directly inside a `vmap` over members, in which each draws what it would alone."""
    transforms = func_transforms()
    if transforms.count("Vmap") > 1:  # The outer one decides how its rows draw.
        yield
        return
    _install_rules()
    # A GPU's backward pass, which may recompute, would run in a thread without these variables.
    with (
        set_variable(_sweep, (len(transforms), size)),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def _members() -> tuple[int, int] | None:
    """The level and the size of the innermost `vmap`, if that is a sweep's."""
    sweep = _sweep.get()
    return None if sweep is None or "Vmap" in func_transforms()[sweep[0] :] else sweep


def _draw(op: Any, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    named, members, source = named_arguments(op, args, kwargs), _members(), seeding.get()
    has_no_draws = "query" in named and not named.get("dropout_p")
    if members is None or source is None or named.get("generator") is not None or has_no_draws:
        return usual(*args, **kwargs)
    level, size = members

    def rows_of(tensor: Tensor) -> Tensor:
        rows, dim = unbatched(tensor, level)
        return rows.expand(size, *rows.shape) if dim is None else rows.movedim(dim, 0)

    if mutates(op) and unbatched(args[0], level)[1] is None:
        raise UntransformableError(f"`{op.name()}` on a tensor that all members share")
    with past_random_rules():
        rows, kwargs = nest.map_tensors(rows_of, (args, kwargs))
        if not mutates(op):
            result = source.draw_for_members(op, rows, kwargs, size)
            return nest.map_tensors(lambda drawn: batched(drawn, level), result)
        # The order of the draws goes by the strides, which the other members' rows must not widen.
        order = [0, *(1 + dim for dim in memory_order(rows[0][0]))]
        own = torch.empty_permuted(rows[0].shape, order, dtype=rows[0].dtype, device=rows[0].device)
        rows[0].copy_(source.draw_for_members(op, (own, *rows[1:]), kwargs, size))
        return args[0]


def _dropout(op: Any, usual: Callable[..., Any], /, x: Tensor, p: float, train: bool) -> Tensor:
    """A CPU's mask follows the input's order in memory, but not under `torch.func`."""
    if not (train and 0 < p < 1 and x.is_cpu and _members()):
        return usual(x, p, train)
    order = memory_order(x)
    ordered = x.permute(order)
    if op is torch.ops.aten.dropout.default:  # torch's would also fix a symbolic size.
        like = torch.empty((), dtype=x.dtype, device=x.device).expand(ordered.shape)
        result = ordered * (torch.bernoulli(like, 1 - p) / (1 - p))
    else:
        result = usual(ordered, p, train)
    return x if mutates(op) else result.permute([order.index(dim) for dim in range(x.ndim)])


def memory_order(like: Tensor) -> list[int]:
    """The dimensions of `empty_like(like)`, from the outermost in memory to the innermost."""
    if like.is_contiguous():
        return list(range(like.ndim))
    strides = torch.empty_like(like).stride()
    return sorted(range(like.ndim), key=lambda dim: -strides[dim])


def _standard_normal(usual: Callable[..., Tensor], shape: Any, dtype: Any, device: Any) -> Tensor:
    """`rsample` fills an empty tensor, which has no room for a row for each member."""
    if _sweep.get() is None:
        return usual(shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype, device=device)


@functools.cache  # Which also keeps the library, and so its rules, alive.
def _install_rules() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")

    def install(name: str, key: str, rule: Callable[..., Any]) -> None:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        torchs = None if name in _WITHOUT_RULES else torch.library.get_kernel(op, key)

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torchs is not None:
                return rule(op, functools.partial(torchs.call_boxed, keys), *args, **kwargs)
            return rule(op, functools.partial(_by_batching_rule, op), *args, **kwargs)

        library.impl(op, kernel, key, with_keyset=True)

    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for name in (*_DRAWS, *_WITH_GENERATOR, *_WITHOUT_RULES):
            install(name, "FuncTorchVmapMode", _draw)
        for name in _DROPOUTS:
            install(name, "FuncTorchDynamicLayerFrontMode", _dropout)
    for module in (normal, multivariate_normal, lowrank_multivariate_normal, studentT):
        names = vars(module)
        names["_standard_normal"] = functools.partial(_standard_normal, names["_standard_normal"])
    return library


def _by_batching_rule(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with past_random_rules():
        return op(*args, **kwargs)
