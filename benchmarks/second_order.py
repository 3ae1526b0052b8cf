"""Time steps whose loss holds a derivative, in torch, fstep and JAX.

    python -m benchmarks.second_order

The workloads are the network of `examples/pinn.py` with Adam and with L-BFGS, and a WGAN's critic
with a gradient penalty. L-BFGS is timed for each evaluation of the loss.
"""

import argparse
import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, grad_and_value

import fstep
from benchmarks.comparison import ratios, same_loss
from examples import pinn

RATE, PENALTY, HISTORY = 1e-3, 10.0, 100
# Each turn starts anew: a converged L-BFGS has nothing to do, and rounding makes long runs part.
CHECKED_STEPS, STEPS_A_TURN = 20, 300

Batch = dict[str, Tensor]
Loop = Callable[[int], tuple[int, float]]  # Steps asked for, to those taken and the last loss.


@dataclass(frozen=True)
class Problem:
    """`functional_loss` is `loss` in `torch.func`'s terms, which `torch.compile` can follow."""

    model: nn.Module
    batch: Batch
    loss: Callable[[nn.Module, Batch], Tensor]
    functional_loss: Callable[[Callable[[Tensor], Tensor], Batch], Tensor]
    is_lbfgs: bool = False


def heat_loss(model: nn.Module, batch: Batch) -> Tensor:
    return sum(pinn.loss_fn(model, batch).values())


def heat_functional(model: Any, batch: Batch, grad: Any = grad) -> Any:
    slopes = grad(lambda points: model(points).sum())

    def summed_u_x(points: Any) -> Any:
        first = slopes(points)
        return first[:, 0].sum(), first

    second, first = grad(summed_u_x, has_aux=True)(batch["inside"])
    residual = first[:, 1] - pinn.DIFFUSIVITY * second[:, 0]
    return (residual**2).mean() + ((model(batch["edge"]) - batch["edge_values"]) ** 2).mean()


def critic_loss(model: nn.Module, batch: Batch) -> Tensor:
    between = torch.lerp(batch["real"], batch["fake"], batch["share"]).requires_grad_()
    (slopes,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    penalty = (slopes.norm(dim=1) - 1).square().mean()
    return model(batch["fake"]).mean() - model(batch["real"]).mean() + PENALTY * penalty


def critic_functional(model: Any, batch: Batch, grad: Any = grad) -> Any:
    between = batch["real"] + batch["share"] * (batch["fake"] - batch["real"])
    slopes = grad(lambda x: model(x).sum())(between)
    penalty = (((slopes**2).sum(1) ** 0.5 - 1) ** 2).mean()
    return model(batch["fake"]).mean() - model(batch["real"]).mean() + PENALTY * penalty


def heat(*, is_lbfgs: bool) -> Problem:
    return Problem(pinn.make_model(), pinn.make_batch(), heat_loss, heat_functional, is_lbfgs)


def critic() -> Problem:
    hidden = [part for size in (8, 64) for part in (nn.Linear(size, 64), nn.LeakyReLU(0.2))]
    batch = {"real": torch.randn(64, 8) + 1, "fake": torch.randn(64, 8), "share": torch.rand(64, 1)}
    return Problem(nn.Sequential(*hidden, nn.Linear(64, 1)), batch, critic_loss, critic_functional)


WORKLOADS = {
    "pinn": partial(heat, is_lbfgs=False),
    "pinn-lbfgs": partial(heat, is_lbfgs=True),
    "penalty": critic,
}


def torch_loop(problem: Problem, backward: Callable[[nn.Module], Tensor] | None = None) -> Loop:
    model = copy.deepcopy(problem.model)

    def plain_backward(model: nn.Module) -> Tensor:
        loss = problem.loss(model, problem.batch)
        loss.backward(inputs=list(model.parameters()))
        return loss.detach()

    def train(steps: int) -> tuple[int, float]:
        model.load_state_dict(problem.model.state_dict())
        losses = []

        def closure() -> Tensor:
            optimizer.zero_grad()
            losses.append((backward or plain_backward)(model))
            return losses[-1]

        if problem.is_lbfgs:
            options = {"history_size": HISTORY, "line_search_fn": "strong_wolfe"}
            options |= {"max_iter": steps, "max_eval": steps, "tolerance_change": 0}
            optimizer = torch.optim.LBFGS(model.parameters(), **options)
            optimizer.step(closure)
            return len(losses), float(min(losses))
        optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
        for _ in range(steps):
            closure()
            optimizer.step()
        return steps, float(losses[-1])

    return train


def compiled_as_written(problem: Problem) -> Loop:
    return torch_loop(Problem(**vars(problem) | {"loss": torch.compile(problem.loss)}))


def compiled_functional(problem: Problem) -> Loop:
    """The loss and its gradients as one graph. The optimizer stays torch's own."""

    def loss(params: dict[str, Tensor], batch: Batch) -> Tensor:
        return problem.functional_loss(lambda x: functional_call(problem.model, params, x), batch)

    gradients = torch.compile(grad_and_value(loss), fullgraph=True, dynamic=False)

    def backward(model: nn.Module) -> Tensor:
        params = dict(model.named_parameters())
        with torch.no_grad():
            grads, value = gradients(params, problem.batch)
        for name, p in params.items():
            p.grad = grads[name].contiguous()
        return value

    return torch_loop(problem, backward)


def fstep_loop(problem: Problem) -> Loop:
    optimizer = fstep.lbfgs(history_size=HISTORY) if problem.is_lbfgs else fstep.adam(RATE)
    step = fstep.make_step(problem.model, problem.loss, optimizer, examples=lambda batch: 1)
    compiled = fstep.compile(step, donate=True, fullgraph=True)

    def train(steps: int) -> tuple[int, float]:
        state = step.init()
        for _ in range(steps):
            state, metrics = compiled(state, problem.batch)
        return steps, float(metrics["lbfgs/loss" if problem.is_lbfgs else "loss"])

    return train


def jax_loop(problem: Problem) -> Loop:
    """One jitted and donated call a step. Optax's L-BFGS has a strong Wolfe search of its own."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_platforms", "cpu")
    linear, activation = problem.model[::2], problem.model[1]
    layers = [(x.weight.detach().numpy().T, x.bias.detach().numpy()) for x in linear]
    batch = {name: jnp.array(tensor.numpy()) for name, tensor in problem.batch.items()}
    optimizer = optax.lbfgs(memory_size=HISTORY) if problem.is_lbfgs else optax.adam(RATE)

    def forward(params: Any, x: Any) -> Any:
        for weight, bias in params[:-1]:
            x = x @ weight + bias
            is_tanh = isinstance(activation, nn.Tanh)
            x = jnp.tanh(x) if is_tanh else jax.nn.leaky_relu(x, activation.negative_slope)
        return x @ params[-1][0] + params[-1][1]

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        def loss_fn(params: Any) -> Any:
            return problem.functional_loss(partial(forward, params), batch, jax.grad)

        params, own, evaluations = state
        if problem.is_lbfgs:
            loss, grads = optax.value_and_grad_from_state(loss_fn)(params, state=own)
            updates, own = optimizer.update(
                grads, own, params, value=loss, grad=grads, value_fn=loss_fn
            )
            evaluations += own[-1].info.num_linesearch_steps
        else:
            loss, grads = jax.value_and_grad(loss_fn)(params)
            updates, own = optimizer.update(grads, own, params)
            evaluations += 1
        return (optax.apply_updates(params, updates), own, evaluations), loss

    @jax.jit
    def init(params: Any) -> Any:
        state = params, optimizer.init(params), 0
        return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), state)

    def train(steps: int) -> tuple[int, float]:
        state = init(layers)
        for _ in range(steps):
            state, loss = step(state, batch)
        return int(state[2]), float(loss)

    return train


LOOPS = {
    "torch": torch_loop,
    "torch.compile": compiled_as_written,
    "torch.compile of torch.func": compiled_functional,
    "jax": jax_loop,
    "fstep": fstep_loop,
}


def learns_alike(problem: Problem, loop: Loop, reference: Loop) -> bool:
    """Adam's losses must agree. L-BFGS's searches differ, so it must be within a factor of 10."""
    if problem.is_lbfgs:
        evaluations, loss = loop(STEPS_A_TURN)
        return loss > 0 and abs(math.log10(loss / reference(evaluations)[1])) < 1
    found, wanted = ([each(steps)[1] for steps in (1, CHECKED_STEPS)] for each in (loop, reference))
    return same_loss(found, wanted, 1e-3)


def compare(name: str, chosen: list[str], rounds: int, clock: Callable[[], float]) -> Iterator[str]:
    """The rows of the table. The first loop is the reference."""
    torch.manual_seed(0)
    problem, loops, first_calls = WORKLOADS[name](), dict[str, Loop](), {}
    for kind in chosen:
        start = clock()
        try:
            (loop := LOOPS[kind](problem))(3)
        except Exception as error:
            if not kind.startswith("torch.compile"):
                raise
            yield f"| {name} | {kind} | fails: {str(error).splitlines()[0][:90]} | | | |"
            continue
        loops[kind], first_calls[kind] = loop, clock() - start
        if kind != chosen[0] and not learns_alike(problem, loop, loops[chosen[0]]):
            raise SystemExit(f"{name}: {kind} does not reach the losses of {chosen[0]}.")

    times, losses = {kind: list[float]() for kind in loops}, {}
    for turn in range(rounds):
        for kind in itertools.islice(itertools.cycle(loops), turn, turn + len(loops)):
            start = clock()
            steps, losses[kind] = loops[kind](STEPS_A_TURN)
            times[kind].append((clock() - start) / steps)
    for kind, own in times.items():
        low, median, high = ratios(own, times["fstep"])
        yield (
            f"| {name} | {kind} | {np.median(own) * 1e3:.3f} | {median:.1f} ({low:.1f} to "
            f"{high:.1f}) | {losses[kind]:.2e} | {first_calls[kind]:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=list(LOOPS)[1:-1], default=list(LOOPS)[1:-1])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload called {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| workload | loop | ms | fstep's lead (quartiles) | last loss | first calls, s |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in arguments.workloads:
        for row in compare(name, ["torch", *arguments.peers, "fstep"], arguments.rounds, clock):
            print(row, flush=True)


if __name__ == "__main__":
    main()
