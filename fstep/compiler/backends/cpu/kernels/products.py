"""Matrix products. A library call takes longer than a small product itself, and MKL leaves much
of an AMD core idle on narrow ones, or on any where the core has AVX-512."""

from collections.abc import Sequence

from fstep.compiler.backends.cpu.processor import processor
from fstep.compiler.backends.cpu.sizes import hint
from fstep.compiler.backends.cpu.steps import Invoke, Step

from .common import CallSite, float_dtype, has_rows, launch, stack_of

NAMES = ("mm", "addmm", "bmm", "baddbmm")

SMALL = 2**20  # Multiplications.
_LEAST_FOR_A_THREAD = 2**19


def product(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    *added, a, b = call.args
    start, out = added[0] if added else None, call.kwargs.get("out")
    options = {name: value for name, value in call.kwargs.items() if name != "out"}
    if out is None or not options.items() <= {"alpha": 1, "beta": 1}.items():
        return None
    if (dtype := float_dtype(a, b, start, out)) is None or not has_rows(out):
        return None
    *batches, m, n = out.shape
    batch, k = batches[0] if batches else 1, a.shape[-1]
    if start is not None and not (start.shape[-1:] == (n,) and has_rows(start)):
        return None
    if hint(m * n * k) > SMALL and not _beats_mkl(hint(m), hint(n), hint(k)):
        return None
    threads = place.threads_for(batch * m * n * k, _LEAST_FOR_A_THREAD)
    operands = [word for value in (a, b, start, out) for word in stack_of(value)]
    return [launch("product", dtype, threads, batch, m, n, k, *operands)]


def _beats_mkl(m: int, n: int, k: int) -> bool:
    cpu = processor()
    return cpu.is_amd and min(m, n) >= 4 and (cpu.vectors == "AVX512" or min(m, n, k) <= 512)
