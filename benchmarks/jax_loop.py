"""The same step in JAX and Optax, jitted and donated."""

import functools
import os
from itertools import cycle

import jax
import jax.numpy as jnp
import optax

from benchmarks.jax_models import Forward, to_jax, weights_of
from benchmarks.loops import DECAY, MAX_NORM, WEIGHT_DECAY, Losses
from benchmarks.workloads import Workload


def jax_loop(work: Workload, *, branch: bool) -> Losses:
    """The finite check is Optax's own, which is a `branch`, or a select over the whole state."""
    jax.config.update("jax_platforms", work.device.type)
    jax.config.update("jax_compilation_cache_dir", os.environ["TORCHINDUCTOR_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_default_matmul_precision", "highest")  # As torch's default: no TF32.
    dtype = jnp.bfloat16 if work.precision else jnp.float32
    params, stats = weights_of(work.model)
    model = work.model.to("meta")
    optimizer = optax.chain(
        optax.clip_by_global_norm(MAX_NORM), optax.adamw(work.lr, weight_decay=WEIGHT_DECAY)
    )
    if branch:
        optimizer = optax.apply_if_finite(optimizer, max_consecutive_errors=2**30)

    def objective(params, stats, inputs, targets):
        forward = Forward(model, params, stats, dtype)
        logits = forward(model, inputs).astype(jnp.float32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
        return loss, forward.stats

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        params, stats, own, average = state
        (loss, stats), grads = jax.value_and_grad(objective, has_aux=True)(params, stats, *batch)
        updates, own = optimizer.update(grads, own, params)
        params = optax.apply_updates(params, updates)
        new = params, stats, own, optax.incremental_update(params, average, 1 - DECAY)
        if not branch:
            new = optax.tree.where(jnp.isfinite(optax.tree.norm(grads)), new, state)
        return new, loss

    # One jitted call, since each shape of leaf would otherwise compile operations of its own.
    state = jax.jit(lambda p: (p, stats, optimizer.init(p), jax.tree.map(jnp.copy, p)))(params)
    del params
    batches = [(to_jax(x.movedim(1, 3) if x.ndim == 4 else x), to_jax(y)) for x, y in work.batches]
    for batch in cycle(batches):
        state, loss = step(state, batch)
        yield loss
