"""Balance a pole with PPO, for 32 seeds at once. All of training is one compiled function.

    python examples/ppo.py

The environment is written in torch, so a rollout is a scan like the epochs that follow it. It has
the constants of Gymnasium's CartPole-v1, which counts as solved at a mean return of 475.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fstep

ENVS, STEPS, EPOCHS, MINIBATCHES = 4, 128, 4, 4
GAMMA, LAMBDA, CLIP, ENTROPY, MAX_NORM, RATE = 0.99, 0.95, 0.2, 0.01, 0.5, 2e-3
LONGEST, SOLVED = 500, 475


def env_step(x: Tensor, age: Tensor, action: Tensor, fresh: Tensor) -> tuple[Tensor, ...]:
    """The next observation and age, and whether the episode has ended and begun at `fresh`."""
    _, speed, angle, spin = x.unbind(-1)
    sin, cos = angle.sin(), angle.cos()
    push = (20.0 * action - 10.0 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 / 1.1 * cos**2))
    x = x + 0.02 * torch.stack([speed, push - 0.05 / 1.1 * turn * cos, spin, turn], -1)
    done = (x[..., 0].abs() > 2.4) | (x[..., 2].abs() > math.radians(12)) | (age + 1 >= LONGEST)
    return torch.where(done[..., None], fresh, x), torch.where(done, 0, age + 1), done


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(2, gain=0.01), mlp(1, gain=1.0)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the value."""
        return self.actor(x).log_softmax(-1), self.critic(x)[..., 0]


def mlp(outputs: int, gain: float) -> nn.Module:
    layers = [nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, own in zip(layers, [2**0.5, 2**0.5, gain], strict=True):
        nn.init.orthogonal_(layer.weight, own)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def loss_fn(agent: Agent, batch: dict[str, Tensor]) -> Tensor:
    log_probs, value = agent(batch["x"])
    ratio = (chosen(log_probs, batch["action"]) - batch["log_prob"]).exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return (0.25 * (value - batch["target"]) ** 2 - gain - ENTROPY * entropy).mean()


def chosen(log_probs: Tensor, action: Tensor) -> Tensor:
    return torch.where(action == 1, log_probs[..., 1], log_probs[..., 0])


def make_update(agent: Agent, step: Any) -> Callable[..., Any]:
    """A pure function that plays for a while, and then learns from what it has seen."""
    policy = fstep.make_apply(agent, lambda agent, x: agent.actor(x).log_softmax(-1))
    critic = fstep.make_apply(agent, lambda agent, x: agent.critic(x)[..., 0])

    def play(state: fstep.TrainState, noise: Tensor) -> Any:
        x, age = state.carry
        log_probs = policy(state, x)
        action = (noise[:, 0] < log_probs[:, 1].exp()).float()
        after, older, done = env_step(x, age, action, noise[:, 1:] * 0.1 - 0.05)
        seen = {"x": x, "action": action, "log_prob": chosen(log_probs, action)}
        return state.replace(carry=(after, older)), (seen, done, age + 1)

    def discount(state: fstep.TrainState, row: tuple[Tensor, Tensor]) -> Any:
        error, goes_on = row
        advantage = error + GAMMA * LAMBDA * goes_on * state.carry
        return state.replace(carry=advantage), advantage

    def update(state: fstep.TrainState, _: None) -> Any:
        device = state.applied.device
        noise = torch.rand(STEPS, ENVS, 5, device=device)
        state, (seen, done, ages) = fstep.scan(play)(state, noise)

        values, goes_on = (
            critic(state, torch.cat([seen["x"], state.carry[0][None]])),
            1 - done.float(),
        )
        errors = 1 + GAMMA * goes_on * values[1:] - values[:-1]
        last = state.replace(carry=torch.zeros_like(errors[0]))
        advantages = fstep.scan(discount)(last, (errors.flip(0), goes_on.flip(0)))[1].flip(0)
        seen |= {"advantage": advantages, "target": advantages + values[:-1]}

        order = torch.rand(EPOCHS, STEPS * ENVS, device=device).argsort()
        rows = order.view(EPOCHS * MINIBATCHES, -1)
        state, metrics = fstep.scan(step)(
            state, {k: x.flatten(0, 1)[rows] for k, x in seen.items()}
        )
        returns = fstep.Mean(total=(ages * done).sum(), count=done.sum())
        return state, {"return": returns, "loss": metrics["loss"].mean()}

    return update


def make_run(seeds: int, updates: int, device: str = "cpu") -> tuple[Any, fstep.TrainState]:
    """The update of all seeds, and their first state."""
    rate = fstep.linear_schedule(RATE, total_steps=updates * EPOCHS * MINIBATCHES)
    transform = fstep.chain(fstep.clip_by_global_norm(MAX_NORM), fstep.adam(rate, eps=1e-5))
    states = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        agent = Agent().to(device)
        carry = torch.rand(ENVS, 4, device=device) * 0.1 - 0.05, torch.zeros(ENVS, device=device)
        step = fstep.make_step(agent, loss_fn, transform, carry=carry)
        states.append(step.init(seed))
    update = make_update(agent, step)
    return (update, states[0]) if seeds == 1 else (fstep.sweep(update), fstep.stack(states))


def plot(returns: Tensor, every: int, path: Path) -> None:
    """`returns` has a row for each stretch of updates, and a column for each seed."""
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 3.2), layout="constrained")).subplots()
    steps = torch.arange(1, len(returns) + 1) * every * STEPS * ENVS
    least, low, median, high, most = returns.quantile(torch.linspace(0, 1, 5), dim=1)
    axes.fill_between(steps, least, most, color="C0", alpha=0.15, label="all seeds")
    axes.fill_between(steps, low, high, color="C0", alpha=0.3, label="middle half")
    axes.plot(steps, median, label="median")
    axes.set(xlabel="steps of the environment", ylabel="return")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> Tensor:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/ppo"))
    options = parser.parse_args(arguments)

    device, every = "cuda" if torch.cuda.is_available() else "cpu", min(10, options.updates)
    update, state = make_run(options.seeds, options.updates, device)
    train = fstep.compile(fstep.scan(update, length=options.updates), donate=True)
    state, metrics = train(state, None)

    kept = options.updates // every * every
    total, count = (
        x[-kept:].reshape(-1, every, options.seeds).sum(1).cpu()
        for x in (metrics["return"].total, metrics["return"].count)
    )
    returns = total / count
    plot(returns, every, options.out / "returns.png")
    last = returns[-1]
    print(f"The median return is {last.median():.0f}, and the least {last.min():.0f}.")
    print(f"{int((last >= SOLVED).sum())} of {options.seeds} seeds have solved it.")
    return returns


if __name__ == "__main__":
    main()
