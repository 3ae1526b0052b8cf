"""The operations of `passes/stacks.py`."""

from collections.abc import Sequence

from fstep.compiler.backends.cpu.kernels.common import (
    CallSite,
    float_dtype,
    is_dense,
    launch,
    provide,
)
from fstep.compiler.backends.cpu.steps import Invoke, Kernel, Launch, Step

_LEAST_FOR_A_THREAD = 2**15


def norms(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    tensors, out = call.args[0], call.result
    if (dtype := float_dtype(tensors, out)) is None or not all(map(is_dense, tensors)):
        return None
    provide(out, dtype)
    return [
        launch(
            "norm",
            dtype,
            place.threads_for(x.size, _LEAST_FOR_A_THREAD),
            x.size,
            x,
            out.view((), (), i),
        )
        for i, x in enumerate(tensors)
    ]


def stack(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    scalars, out = call.args[0], call.result
    dtypes = {scalar.root.dtype for scalar in scalars}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) is None or not out.has_form:
        return None
    provide(out, dtype)
    return [Launch(Kernel("stack"), [len(scalars), dtype.itemsize, out, *scalars])]
