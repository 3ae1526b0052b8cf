"""The loops that are compared, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import loops
from benchmarks.workloads import CONVOLUTIONAL, NOT_IN_JAX, STREAMS, Workload


@dataclass(frozen=True)
class Contender:
    """`needs` is imported before time and memory are counted."""

    loop: Callable[[Workload], loops.Losses]
    compiles: bool = False
    needs: str | None = None


def _jax_loop(work: Workload, *, branch: bool) -> loops.Losses:
    from benchmarks.jax_loop import jax_loop

    return jax_loop(work, branch=branch)


_fused = partial(loops.torch_loop, fused=True)
_donated = partial(loops.fstep_loop, compiled=True, donate=True)

# The first is the reference for the loss, and the fastest of them is that for the time.
BASELINES = ("fused", "compiled", "dynamic", "channels-last", "cuda-graphs")
EAGER = ("fused", "fstep-eager", "torchopt", "plain")  # These compile nothing.
CONTENDERS = {
    "fused": Contender(_fused),
    "compiled": Contender(partial(_fused, mode="default"), True),
    "dynamic": Contender(partial(_fused, mode="default", dynamic=True), True),
    "channels-last": Contender(loops.channels_last_loop, True),
    "cuda-graphs": Contender(loops.reduce_overhead_loop, True),
    "fstep-donated": Contender(_donated, True),
    "fstep-cuda-graphs": Contender(partial(_donated, cuda_graphs=True), True),
    "jax": Contender(partial(_jax_loop, branch=True), True, "benchmarks.jax_loop"),
    "jax-select": Contender(partial(_jax_loop, branch=False), True, "benchmarks.jax_loop"),
    "fstep-compiled": Contender(partial(loops.fstep_loop, compiled=True), True),
    "fstep-eager": Contender(partial(loops.fstep_loop, compiled=False)),
    "func-grad": Contender(loops.func_loop, True),
    "fabric": Contender(loops.fabric_loop, needs="lightning_fabric"),
    "torchopt": Contender(loops.torchopt_loop, needs="torchopt"),
    "plain": Contender(partial(loops.torch_loop, fused=False)),
}


def applies(loop: str, workload: str, device: str) -> bool:
    if loop.endswith("cuda-graphs"):
        return device.startswith("cuda")
    if loop.startswith("jax"):
        return workload not in NOT_IN_JAX
    if loop == "dynamic":
        return workload in STREAMS
    return loop != "channels-last" or workload in CONVOLUTIONAL


def cache_name(loop: str, workload: str) -> str:
    """A loop that compiles the same kernels as another shares its cache."""
    if loop == "fabric":
        return "channels-last" if workload in CONVOLUTIONAL else "compiled"
    return "fstep-donated" if loop == "fstep-cuda-graphs" else loop
