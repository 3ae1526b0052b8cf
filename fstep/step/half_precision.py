"""The warning for half-precision weights whose updates are rounded away."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from fstep.core import Tensors, Transform, describe, listing
from fstep.core.contexts import set_variable
from fstep.core.numerics import wide_dtype
from fstep.core.transform import init_calls
from fstep.step.model.binding import Binding

# `step.replace` keeps the binding, and should not repeat the warning.
_named: WeakKeyDictionary[Binding, set[str]] = WeakKeyDictionary()


@contextmanager
def warning_of_lost_updates(binding: Binding, trained: Sequence[str]) -> Iterator[None]:
    """A context for a transform's `init`, which shows in what dtype each part gets each weight.

    A weight is safe if some part gets it in fp32, and no optimizer gets it as it is.
    """
    calls: list[tuple[Transform, Tensors]] = []
    with set_variable(init_calls, calls):
        yield
    params = binding.weights.params
    halves = [name for name in trained if wide_dtype(params[name].dtype) != params[name].dtype]
    widened, rounded = set(), set()
    for part, given in calls:
        for name in given.keys() & halves:
            if given[name].dtype != params[name].dtype:
                widened.add(name)
            elif part.stage == "optimizer" and not part.parts:
                rounded.add(name)
    unsafe = [name for name in halves if name in rounded or name not in widened]
    if not _named.setdefault(binding, set()).issuperset(unsafe):
        warnings.warn(
            "Weights in half precision lose every update that is small beside them: in bf16, "
            "1.0 - 0.001 is 1.0. This step trains "
            f"{listing(f'{name} ({describe(params[name])})' for name in unsafe)} in that way. "
            "Wrap the whole optimizer in fstep.master_weights(...) or "
            'fstep.stochastic_rounding(...), or keep the model in fp32 and pass precision="bf16".',
            stacklevel=6,
        )
        _named[binding].update(unsafe)
