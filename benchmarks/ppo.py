"""Time the PPO of `examples/ppo.py` beside torch scripts and JAX: `python -m benchmarks.ppo`.

All have the same networks, sizes and rates, and draw a rollout's noise ahead of it. They draw other
numbers, so the check is that each learns. A torch script runs its seeds one after another, so its
time for many is that for one, times their number.
"""

import argparse
import math
import time

import numpy as np
import torch
from torch import Tensor, nn

import fstep
from benchmarks.scan import Run, interleaved, show
from examples import ppo
from examples.ppo import CLIP, ENTROPY, ENVS, EPOCHS, GAMMA, LAMBDA, MINIBATCHES, STEPS

UPDATES, ALL_UPDATES = 5, 300  # In a turn, and in the schedule of the rate.
FIRST_TURNS, LEAST_RETURN = 6, 100  # A random policy gets about 22.


def with_fstep(seeds: int) -> Run:
    update, state = ppo.make_run(seeds, ALL_UPDATES)
    train = fstep.compile(fstep.scan(update, length=UPDATES), donate=True, fullgraph=True)

    def run() -> float:
        nonlocal state
        state, metrics = train(state, None)
        return float(metrics["return"].total.sum() / metrics["return"].count.sum())

    return run


def with_torch(*, compiles: bool) -> Run:
    """With `compiles`, a step of the rollout and the loss each go through `torch.compile`."""
    torch.manual_seed(0)
    agent = ppo.Agent()
    optimizer = torch.optim.Adam(agent.parameters(), ppo.RATE, eps=1e-5, fused=True)
    steps = ALL_UPDATES * EPOCHS * MINIBATCHES
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    x, age = torch.rand(ENVS, 4) * 0.1 - 0.05, torch.zeros(ENVS)

    def play(x: Tensor, age: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        log_probs = agent.actor(x).log_softmax(-1)
        action = (noise[:, 0] < log_probs[:, 1].exp()).float()
        after = ppo.env_step(x, age, action, noise[:, 1:] * 0.1 - 0.05)
        return *after, action, ppo.chosen(log_probs, action)

    play, loss_fn = (torch.compile(f) if compiles else f for f in (play, ppo.loss_fn))

    @torch.no_grad()
    def rollout() -> tuple[dict[str, Tensor], Tensor]:
        nonlocal x, age
        rows = []
        for noise in torch.rand(STEPS, ENVS, 5):
            before = x, age + 1
            x, age, *rest = play(x, age, noise)
            rows.append((*before, *rest))
        seen, ages, done, action, log_prob = map(torch.stack, zip(*rows, strict=True))
        values, goes_on = agent.critic(torch.cat([seen, x[None]]))[..., 0], 1 - done.float()
        advantages = 1 + GAMMA * goes_on * values[1:] - values[:-1]
        for t in reversed(range(STEPS - 1)):
            advantages[t] += GAMMA * LAMBDA * goes_on[t] * advantages[t + 1]
        data = {"x": seen, "action": action, "log_prob": log_prob, "advantage": advantages}
        data["target"] = advantages + values[:-1]
        return {name: column.flatten(0, 1) for name, column in data.items()}, ages[done]

    def run() -> float:
        returns = []
        for _ in range(UPDATES):
            data, ended = rollout()
            returns.append(ended)
            for rows in torch.rand(EPOCHS, STEPS * ENVS).argsort().view(EPOCHS * MINIBATCHES, -1):
                optimizer.zero_grad()
                loss_fn(agent, {name: column[rows] for name, column in data.items()}).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), ppo.MAX_NORM, foreach=True)
                optimizer.step()
                schedule.step()
        return float(torch.cat(returns).mean())

    return run


def with_jax(seeds: int) -> Run:
    import jax
    import jax.numpy as jnp
    import optax
    from jax import lax, random

    rate = optax.linear_schedule(ppo.RATE, 0.0, ALL_UPDATES * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(ppo.MAX_NORM), optax.adam(rate, eps=1e-5))

    def mlp(layers, x):
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def chosen(log_probs, action):
        return jnp.where(action == 1, log_probs[..., 1], log_probs[..., 0])

    def env_step(x, age, action, fresh):
        _, speed, angle, spin = x.T
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (20.0 * action - 10.0 + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 / 1.1 * cos**2))
        x = x + 0.02 * jnp.stack([speed, push - 0.05 / 1.1 * turn * cos, spin, turn], -1)
        done = (abs(x[:, 0]) > 2.4) | (abs(x[:, 2]) > math.radians(12)) | (age + 1 >= ppo.LONGEST)
        return jnp.where(done[:, None], fresh, x), jnp.where(done, 0, age + 1), done

    def loss_fn(params, x, action, log_prob, advantage, target):
        log_probs, value = jax.nn.log_softmax(mlp(params[0], x)), mlp(params[1], x)[:, 0]
        ratio = jnp.exp(chosen(log_probs, action) - log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (0.25 * (value - target) ** 2 - gain - ENTROPY * entropy).mean()

    def learn(state, batch):
        params, own = state
        updates, own = optimizer.update(jax.grad(loss_fn)(params, *batch), own)
        return (optax.apply_updates(params, updates), own), None

    def discount(later, row):
        advantage = row[0] + GAMMA * LAMBDA * row[1] * later
        return advantage, advantage

    def update(state, _):
        params, own, env, key = state
        key, for_noise, for_order = random.split(key, 3)

        def play(env, noise):
            x, age = env
            log_probs = jax.nn.log_softmax(mlp(params[0], x))
            action = (noise[:, 0] < jnp.exp(log_probs[:, 1])).astype(jnp.float32)
            *after, done = env_step(x, age, action, noise[:, 1:] * 0.1 - 0.05)
            return tuple(after), (x, action, chosen(log_probs, action), done, age + 1)

        env, (*seen, done, ages) = lax.scan(play, env, random.uniform(for_noise, (STEPS, ENVS, 5)))
        values = mlp(params[1], jnp.concatenate([seen[0], env[0][None]]))[..., 0]
        errors = 1 + GAMMA * ~done * values[1:] - values[:-1]
        advantages = lax.scan(discount, jnp.zeros(ENVS), (errors, ~done), reverse=True)[1]
        order = random.uniform(for_order, (EPOCHS, STEPS * ENVS)).argsort()
        rows = order.reshape(EPOCHS * MINIBATCHES, -1)
        columns = *seen, advantages, advantages + values[:-1]
        batches = [column.reshape(-1, *column.shape[2:])[rows] for column in columns]
        (params, own), _ = lax.scan(learn, (params, own), batches)
        return (params, own, env, key), ((ages * done).sum(), done.sum())

    def first_state(seed: int):
        torch.manual_seed(seed)
        agent = ppo.Agent().requires_grad_(False)
        params = [
            [(jnp.array(x.weight.T.numpy()), jnp.array(x.bias.numpy())) for x in network[::2]]
            for network in (agent.actor, agent.critic)
        ]
        env = jnp.array((torch.rand(ENVS, 4) * 0.1 - 0.05).numpy()), jnp.zeros(ENVS)
        return params, optimizer.init(params), env, random.PRNGKey(seed)

    def updates(state):
        return lax.scan(update, state, length=UPDATES)

    states = list(map(first_state, range(seeds)))
    state = states[0] if seeds == 1 else jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    train = jax.jit(updates if seeds == 1 else jax.vmap(updates), donate_argnums=0)

    def run() -> float:
        nonlocal state
        state, (total, count) = train(state)
        return float(np.sum(total) / np.sum(count))

    return run


def compare(seeds: int, rounds: int) -> None:
    scripts = {"torch": with_torch(compiles=False), "torch.compile": with_torch(compiles=True)}
    runs = {"fstep": with_fstep(seeds), "JAX": with_jax(seeds), **scripts}
    print(f"{seeds} seeds")
    for name, run in runs.items():
        start, _ = time.perf_counter(), run()
        first, reached = time.perf_counter() - start, max(run() for _ in range(FIRST_TURNS))
        print(f"{name}: the first call takes {first:.1f} s, and the return reaches {reached:.0f}.")
        if not reached > LEAST_RETURN:
            raise SystemExit(f"{name} has not learnt.")
    times = interleaved(runs, rounds)
    times |= {name: times[name] * seeds for name in scripts}
    show(times, "fstep", "ms an update", 1e3 / UPDATES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 32])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    for seeds in arguments.seeds:
        compare(seeds, arguments.rounds)


if __name__ == "__main__":
    main()
