"""A graph that is cut where it repeats gives the same results, from fewer operations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.compiler.backends.base import Lowered
from fstep.compiler.backends.cpu import cache, link
from fstep.compiler.backends.cpu.backend import ReplayBackend
from fstep.compiler.passes import blocks
from tests.support import assert_close, train


class Layer(nn.Module):
    def __init__(self, slope=0.1):
        super().__init__()
        self.norm, self.mix, self.slope = nn.LayerNorm(4), nn.Linear(4, 8), slope

    def forward(self, x):
        a, b = self.mix(self.norm(x)).chunk(2, -1)
        return x + F.dropout(F.leaky_relu(a, self.slope) * b.sigmoid(), 0.1)


class Overwriting(Layer):
    def forward(self, x):
        x.add_(super().forward(x.clone()))
        return x


class Counting(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.detach().mean((0, 1))
        return super().forward(x + self.total)


class Scaled(Layer):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return super().forward(x) * torch.tensor([self.scale, 1, 1, 1]) + torch.tensor(self.scale)


class Skipping(nn.ModuleList):
    """Its layers look alike, but each reads another one's result."""

    def forward(self, x):
        results = [x]
        for index, layer in enumerate(self):
            results.append(layer(results[-1] + results[index // 2]))
        return results[-1]


def stack(layer, count=8):
    return nn.Sequential(*(layer() for _ in range(count)))


def step_of(model):
    return fstep.make_step(
        model.double(), lambda m, x: m(x).square().mean(), fstep.sgd(0.1, momentum=0.9)
    )


def inputs(*lengths):
    return [torch.randn(2, length, 4, dtype=torch.float64) for length in lengths]


@pytest.fixture(autouse=True)
def _small_blocks_count(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST", 8)


@pytest.fixture
def splits(monkeypatch):
    """Each graph's calls. They run as they are, one after another, and on copies of each other's
    results, as if Inductor had compiled each."""
    found = []

    def compile(backend, module, context):
        found.append(calls := blocks.split_blocks(module, context.aliases, enabled=True))
        graph = module.graph

        def run(inputs):
            values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
            values |= {x: getattr(module, x.target) for x in graph.find_nodes(op="get_attr")}
            for call in calls:
                results = call.module(*(values[node] for node in call.inputs))
                values |= zip(call.outputs, map(torch.clone, results), strict=True)
            return results

        return Lowered("parts", run)

    monkeypatch.setattr(ReplayBackend, "compile", compile)
    return found


MODELS = {
    "one differs": (lambda: nn.Sequential(stack(Layer, 4), Layer(0.5), stack(Layer, 4)), True),
    "shared weights": (lambda: nn.Sequential(*[Layer()] * 10), True),
    "other literals": (lambda: nn.Sequential(*(Scaled(0.1 * i) for i in range(5))), True),
    "skips": (lambda: Skipping(stack(Layer)), True),
    "in place": (lambda: stack(Overwriting, 5), False),
    "buffers": (lambda: stack(Counting, 5), False),
}


@pytest.mark.parametrize(("make", "is_cut"), MODELS.values(), ids=MODELS)
def test_the_parts_do_what_the_whole_does(make, is_cut, splits):
    eager, data = step_of(make()), inputs(3, 3)
    step = fstep.compile(eager, donate=True, fullgraph=True, verify=False)
    assert_close(train(step, data), train(eager, data))
    assert (len(splits[0]) > 1) == is_cut


def test_more_layers_add_calls_and_no_graphs(splits):
    for count in (4, 7):
        train(fstep.compile(step_of(stack(Layer, count)), verify=False), inputs(3))
    few, many = splits
    assert len(many) == len(few) + 2 * 3
    assert len({call.module for call in many}) == len({call.module for call in few})


def test_the_replay_calls_a_block_with_any_size(monkeypatch):
    counts, real = [], link.split_blocks
    monkeypatch.setattr(cache, "load", lambda key: None)
    monkeypatch.setattr(
        link, "split_blocks", lambda *a, **k: counts.append(len(x := real(*a, **k))) or x
    )
    eager, data = step_of(MODELS["other literals"][0]()), inputs(3, 5, 2)
    step = fstep.compile(eager, donate=True, fullgraph=True, dynamic=True)
    assert_close(train(step, data), train(eager, data))
    assert counts[0] > 6
    assert {row.backend for row in step.report().rows} == {"CPU replay"}
