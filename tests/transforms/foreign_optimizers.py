"""Optimizers in the styles that are found outside torch."""

import collections
import math

import torch
from torch.optim import Optimizer


def reached(optimizer):
    groups = optimizer.param_groups
    return [(g, p) for g in groups for p in g["params"] if p.requires_grad and p.grad is not None]


class ThroughData(Optimizer):
    """Traceable. It counts in a Python int, writes through `.data`, and ruins the gradient."""

    def __init__(self, params, lr=0.05, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    def step(self, closure=None):
        for group, p in reached(self):
            state, g = self.state[p], p.grad.data
            if not state:
                state.update(step=0, squares=[g.square()])
            state["step"] += 1
            state["squares"][0].mul_(group["beta"]).add_(g * g, alpha=1 - group["beta"])
            g.div_(state["squares"][0].sqrt() + 0.01)
            p.data = p.data.add(g, alpha=-group["lr"] / state["step"] ** 0.5)


class Bookkeeper(Optimizer):
    """It branches on values, and remembers in its group, an attribute and a shared entry."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "boost": 1})
        self.calls, self.is_warm = 0, False

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        norm = math.sqrt(sum(p.grad.square().sum().item() for _, p in reached(self)))
        self.state["largest"] = max(self.state.get("largest", 0), norm)
        if self.calls == 6:
            self.param_groups[0]["boost"], self.is_warm = 2.5, True
        for group, p in reached(self):
            p -= group["lr"] * group["boost"] * (1 + self.is_warm) * p.grad / self.state["largest"]


class Wrapper(Optimizer):
    """It holds another optimizer, and a copy of the weights that its first updates do not use."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "calls": 0})
        self.inner = torch.optim.Adam(params, lr=lr)
        self.anchors = [p.detach().clone() for p in params]

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        group = self.param_groups[0]
        group["calls"] += 1
        if group["calls"] % 6 == 0:
            for p, anchor in zip(group["params"], self.anchors, strict=True):
                p.copy_(anchor.lerp_(p, 0.5))


class Aliasing(ThroughData):
    """`rate *= ...` leaves a float in the group alone, but would change a tensor there."""

    def step(self, closure=None):
        for group, p in reached(self):
            rate = group["lr"]
            rate *= 0.5
            p.data.sub_(rate * p.grad)


class Noisy(ThroughData):
    def step(self, closure=None):
        for group, p in reached(self):
            p.data.sub_(group["lr"] * (p.grad + torch.randn_like(p)))


class Growing(ThroughData):
    def step(self, closure=None):
        for _, p in reached(self):
            self.state[p].setdefault("history", []).append(p.grad)


class Windowed(ThroughData):
    def step(self, closure=None):
        for _, p in reached(self):
            self.state[p].setdefault("window", collections.deque(maxlen=3)).append(p.grad)


class LateState(ThroughData):
    def step(self, closure=None):
        super().step()
        for _, p in reached(self):
            if self.state[p]["step"] == 6:
                self.state[p]["average"] = p.detach().clone()


class Secretive(ThroughData):
    def __init__(self, params):
        super().__init__(params)
        self.next_rate = iter([0.1, 0.2, 0.3, 0.4]).__next__

    def step(self, closure=None):
        rate = self.next_rate()
        for _, p in reached(self):
            p.data.sub_(rate * p.grad)


class OwnRate(ThroughData):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.lr = lr

    def step(self, closure=None):
        for _, p in reached(self):
            p.data.sub_(self.lr * p.grad)


class SelfDecaying(ThroughData):
    def step(self, closure=None):
        for group, p in reached(self):
            p.data.sub_(group["lr"] * p.grad)
        self.param_groups[0]["lr"] *= 0.5


class Subclass(torch.optim.Adam):
    def __init__(self, params, lr=0.05):
        super().__init__(params, lr, betas=(0.5, 0.9))


class LineSearch(ThroughData):
    def step(self, closure=None):
        closure()
