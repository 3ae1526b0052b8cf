"""The loops that are compared, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import loops
from benchmarks.workloads import CONVOLUTIONAL, Workload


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

# The first is the reference for the loss, and the fastest of them is that for the time.
BASELINES = ("fused", "compiled", "channels-last", "cuda-graphs")
CONTENDERS = {
    "fused": Contender(_fused),
    "compiled": Contender(partial(_fused, mode="default"), True),
    "channels-last": Contender(loops.channels_last_loop, True),
    "cuda-graphs": Contender(partial(_fused, mode="reduce-overhead"), True),
    "fstep-donated": Contender(partial(loops.fstep_loop, compiled=True, donate=True), True),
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
    only = {"channels-last": workload in CONVOLUTIONAL, "cuda-graphs": device.startswith("cuda")}
    return only.get(loop, True)


def cache_name(loop: str, workload: str) -> str:
    """Fabric's compilation is that of `torch.compile(model)`, and is not done a second time."""
    if loop == "fabric":
        return "channels-last" if workload in CONVOLUTIONAL else "compiled"
    return loop
