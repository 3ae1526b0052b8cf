"""The wrapper that keeps an optimizer's moments in 8 bits."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from fstep.core import Flow, factory, listing, nest, tree
from fstep.core.transform import Tensors, Transform, require_transform, update_function, walk
from fstep.transforms.combinators import Entries, chain
from fstep.transforms.optimizers import base
from fstep.transforms.quantized import Quantized, dequantize, dither, is_worth_quantizing, quantize

Path = tuple[Any, ...]

# What torch, Optax and fstep call the averages of gradients. Optimizers also keep copies of the
# weights, which 8 bits would ruin, so nothing else is touched unasked.
_MOMENTS = (
    *(
        "*exp_avg*",
        "exp_inf",
        "momentum*",
        "velocity",
        "trace",
        "square_avg",
    ),
    *("sum", "acc_delta", "m", "v", "mu", "nu"),
)


@factory
def quantize_state(inner: Transform, *, moments: str | Sequence[str] = _MOMENTS) -> Transform:
    """Keep the moments of the optimizers in `inner` in 8 bits, by blocks (Dettmers et al., 2022).

        scale = max(|m|), over a block of up to 256 entries of one row
        code = round(127 * sign(m) * (|m| / scale)**0.25)

    Each update works on full-precision moments and rounds them afterwards, up or down so as to be
    right on average. Moments of vectors, and those of under 4096 entries, stay as they are. So do
    averages, copies of the weights, and the two whose difference centered RMSprop takes.

    fstep's own optimizers expand one parameter's moments at a time. Any other gets all at once.

    Args:
        inner: An optimizer, or a transform with optimizers in it.
        moments: Globs for the names of the entries to quantize in an optimizer's state. By
            default the usual ones, such as "exp_avg", "exp_avg_sq" and "momentum_buffer".

    Returns:
        The transform. In `inner`'s state, each such moment is a pair of `codes` and `scales`.

    Raises:
        TypeError: `inner` is not a transform.
        ValueError: `inner` has no optimizer. From `make_step`, if `moments` selects none of the
            large tensors that one keeps.

    >>> import fstep, torch
    >>> model = {"w": torch.ones(64, 512)}
    >>> step = fstep.make_step(model, lambda m, _: m["w"].sum(), quantize_state(fstep.adam()))
    >>> moment = step.init().opt_state["adam"]["exp_avg"]["w"]
    >>> moment.codes.dtype, moment.scales.shape
    (torch.int8, torch.Size([64, 2]))
    """
    require_transform(inner, "quantize_state: inner")
    globs = [moments] if isinstance(moments, str) else list(moments)
    wrapped = chain(inner)
    optimizers = [part for part in walk(inner) if part.stage == "optimizer" and not part.parts]
    if not optimizers:
        raise ValueError(
            f"quantize_state: {inner!r} has no optimizer. Wrap one, as in "
            'quantize_state(fstep.adamw()), and give one of your own stage="optimizer".'
        )
    owners = {part.name for part in optimizers}
    foreign = {part.name for part in optimizers if not base.takes_quantized(update_function(part))}

    def init(params: Tensors, buffers: Tensors) -> Entries:
        passed_over: dict[str, set[str]] = {}
        served, entries = set(), wrapped.init(params, buffers)
        # Centered RMSprop divides by the difference of two moments, which rounding can take to 0.
        centered = {key for path in tree.paths(entries) if "grad_avg" in path for key in path}

        def quantized(path: Path, leaf: Any) -> Any:
            owner = next((key for key in path if key in owners), None)
            name = next((key for key in reversed(path) if key in params), None)
            if owner is None or name is None or "params" in path or not isinstance(leaf, Tensor):
                return leaf
            if leaf.shape != params[name].shape or not is_worth_quantizing(leaf):
                return leaf
            keys = list(path[path.index(owner) :])
            keys.remove(name)
            if owner in centered and {"square_avg", "grad_avg"} & set(keys):
                return leaf
            if not any(fnmatchcase(str(key), glob) for key in keys for glob in globs):
                passed_over.setdefault(owner, set()).add(str(keys[-1]))
                return leaf
            served.add(owner)
            return quantize(leaf)

        entries = _map(quantized, entries)
        for owner in passed_over.keys() - served:
            raise ValueError(
                f"quantize_state: {owner} keeps {listing(map(repr, sorted(passed_over[owner])))}, "
                "and none is known as a moment. Name those that average gradients with moments=."
            )
        return entries

    def update(flow: Flow, opt_state: Entries) -> tuple[Flow, Entries]:
        if not foreign:
            return wrapped.update(flow, opt_state)
        before: dict[Path, tuple[Quantized, Tensor]] = {}

        def expanded(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Quantized) or foreign.isdisjoint(path):
                return leaf
            before[path] = leaf, dequantize(leaf)
            return before[path][1]

        def quantized(path: Path, leaf: Any) -> Any:
            if path not in before:
                return leaf
            old, given = before.pop(path)
            return old if leaf is given else quantize(leaf, offset)

        offset = dither(flow)
        flow, entries = wrapped.update(flow, _map(expanded, opt_state))
        return flow, _map(quantized, entries)

    return Transform(None, init, update, parts=[inner])


def _map(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """`function` of each leaf, of which a `Quantized` is one."""
    if isinstance(node, Quantized) or not isinstance(node, Mapping | list | tuple):
        return function(path, node)
    keys = getattr(node, "_fields", None)  # A named tuple's moments have names.
    items = (nest.children(node) or {}).items()
    mapped = {k: _map(function, x, (*path, keys[k] if keys else k)) for k, x in items}
    return nest.rebuild(node, mapped)
