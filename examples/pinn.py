"""A physics-informed network solves the heat equation: Adam first, and then L-BFGS.

    python examples/pinn.py [--soap]

The network is told the equation u_t = DIFFUSIVITY * u_xx, and the values of u at t = 0 and at both
ends of the rod. The known solution is used for nothing else but to score it.
"""

import argparse
import math

import torch
from torch import Tensor, nn

import fstep

DIFFUSIVITY, WIDTH = 0.2, 32

Batch = dict[str, Tensor]


def make_model() -> nn.Module:
    """From a place and a time, both between 0 and 1, to the temperature there."""
    hidden = [part for size in (2, WIDTH, WIDTH) for part in (nn.Linear(size, WIDTH), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 1))


def solution(points: Tensor) -> Tensor:
    x, t = points.split(1, dim=1)
    return torch.sin(math.pi * x) * torch.exp(-DIFFUSIVITY * math.pi**2 * t)


def make_batch(inside: int = 256, on_each_edge: int = 32) -> Batch:
    along = torch.linspace(0, 1, on_each_edge)
    zeros, ones = torch.zeros_like(along), torch.ones_like(along)
    edge = torch.stack([torch.cat([along, zeros, ones]), torch.cat([zeros, along, along])], dim=1)
    points = torch.quasirandom.SobolEngine(2).draw(inside)
    return {"inside": points, "edge": edge, "edge_values": solution(edge)}


def loss_fn(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    points = batch["inside"].detach().requires_grad_()

    def slopes(values: Tensor) -> tuple[Tensor, ...]:
        """Each value depends on its own point only, so one backward pass serves all."""
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)

    u_x, u_t = slopes(model(points))
    u_xx, _ = slopes(u_x)
    return {
        "equation": (u_t - DIFFUSIVITY * u_xx).square().mean(),
        "edge": (model(batch["edge"]) - batch["edge_values"]).square().mean(),
    }


def count_points(batch: Batch) -> int:
    return len(batch["inside"])


def relative_error(model: nn.Module, state: fstep.TrainState) -> float:
    """The distance from the known solution on a fine grid, as a share of that solution's norm."""
    ticks = torch.linspace(0, 1, 101, device=state.applied.device)
    grid = torch.cartesian_prod(ticks, ticks)
    with fstep.bind(model, state), torch.no_grad():
        return float((model(grid) - solution(grid)).norm() / solution(grid).norm())


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="of each optimizer")
    parser.add_argument("--soap", action="store_true", help="begin with SOAP instead of Adam")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = make_model().to(device)
    batch = {name: tensor.to(device) for name, tensor in make_batch().items()}

    state, errors = None, {}
    first = fstep.soap(3e-3, weight_decay=0.0) if options.soap else fstep.adam(3e-3)
    for optimizer in (first, fstep.lbfgs()):
        step = fstep.make_step(model, loss_fn, optimizer, examples=count_points)
        state = step.init(state=state)
        if not options.eager:
            step = fstep.compile(step, donate=True, fullgraph=True)
        for _ in range(options.steps):
            state, metrics = step(state, batch)
        errors[optimizer.name] = error = relative_error(model, state)
        loss = metrics.get("lbfgs/loss", metrics["loss"])
        print(f"After {optimizer.name}: loss {float(loss):.1e}, error {error:.1e}")
    return errors


if __name__ == "__main__":
    main()
