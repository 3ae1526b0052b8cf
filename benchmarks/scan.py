"""Time a scanned step and a compiled forward pass on a tiny MLP: `python -m benchmarks.scan`.

The step is that of `benchmarks.speed`. It runs as compiled calls, as one compiled scan, and in JAX
as a jitted `lax.scan`. All must reach the same losses.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fstep
from benchmarks.loops import DECAY, MAX_NORM, WEIGHT_DECAY, make_step
from benchmarks.sweeps import mlp

WIDTHS, BATCH_SIZE, LENGTH, RATE = (16, 32, 32, 4), 32, 1000, 1e-3

Run = Callable[[], Any]


def interleaved(runs: Mapping[str, Run], rounds: int) -> dict[str, np.ndarray]:
    """The seconds of each run in each round."""
    times = {name: np.zeros(rounds) for name in runs}
    for turn in range(rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            runs[name]()
            times[name][turn] = time.perf_counter() - start
    return times


def show(times: Mapping[str, np.ndarray], ours: str, unit: str, scale: float) -> None:
    print(f"| loop | {unit} | speed-up of {ours} (quartiles) |\n| --- | --- | --- |")
    for name, seconds in times.items():
        ratios = np.quantile(seconds / times[ours], [0.25, 0.5, 0.75])
        speed_up = "{1:.3g} ({0:.3g}, {2:.3g})".format(*ratios) if name != ours else ""
        print(f"| {name} | {np.median(seconds) * scale:.3g} | {speed_up} |")
    print(flush=True)


def with_fstep(model: nn.Module, x: Tensor, y: Tensor, *, scans: bool) -> Run:
    step = fstep.compile(make_step(model, RATE), donate=True, fullgraph=True)
    state, scan, batches = step.init(), fstep.scan(step), list(zip(x, y, strict=True))

    def run() -> Tensor:
        nonlocal state
        if scans:
            state, metrics = scan(state, (x, y))
            return metrics["loss"][-1]
        for batch in batches:
            state, metrics = step(state, batch)
        return metrics["loss"]

    return run


def with_jax(model: nn.Module, x: Tensor, y: Tensor) -> Run:
    import jax
    import jax.numpy as jnp
    import optax

    from benchmarks.jax_models import Forward, to_jax, weights_of

    adamw = optax.adamw(RATE, weight_decay=WEIGHT_DECAY)
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw)

    def objective(params, inputs, targets):
        logits = Forward(model, params, {}, jnp.float32)(model, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    def step(state, batch):
        params, own, average = state
        loss, grads = jax.value_and_grad(objective)(params, *batch)
        updates, own = optimizer.update(grads, own, params)
        params = optax.apply_updates(params, updates)
        new = params, own, optax.incremental_update(params, average, 1 - DECAY)
        return optax.tree.where(jnp.isfinite(optax.tree.norm(grads)), new, state), loss

    scan = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches), donate_argnums=0)
    params, batches = weights_of(model)[0], (to_jax(x), to_jax(y))
    state = params, optimizer.init(params), jax.tree.map(jnp.copy, params)

    def run() -> float:
        nonlocal state
        state, losses = scan(state, batches)
        return np.asarray(losses)[-1]

    return run


def compare_steps(model: nn.Module, rounds: int) -> None:
    x, y = torch.randn(LENGTH, BATCH_SIZE, WIDTHS[0]), torch.randint(4, (LENGTH, BATCH_SIZE))
    runs = {
        "compiled calls": with_fstep(model, x, y, scans=False),
        "fstep.scan": with_fstep(model, x, y, scans=True),
        "jax.lax.scan": with_jax(model, x, y),
    }
    if np.ptp(losses := [float(run()) for run in runs.values()]) > 1e-2:
        raise SystemExit(f"The loops reached different losses: {losses}.")
    show(interleaved(runs, rounds), "fstep.scan", "µs a step", 1e6 / LENGTH)


def compare_forward_passes(model: nn.Module, rounds: int) -> None:
    state, x = make_step(model).init(), torch.randn(4, WIDTHS[0])
    apply = fstep.compile(fstep.make_apply(model), fullgraph=True)
    torch.testing.assert_close(apply(state, x), model(x))

    @torch.inference_mode()
    def plain() -> None:
        for _ in range(LENGTH):
            model(x)

    def compiled() -> None:
        for _ in range(LENGTH):
            apply(state, x)

    times = interleaved({"the module": plain, "make_apply": compiled}, rounds)
    show(times, "make_apply", "µs a call", 1e6 / LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    compare_steps(mlp(WIDTHS), rounds)
    compare_forward_passes(mlp(WIDTHS), rounds)


if __name__ == "__main__":
    main()
