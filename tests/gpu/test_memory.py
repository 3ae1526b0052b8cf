"""What the allocator of a device sees of checkpointing, a budget and a large vocabulary."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.compiler.test_memory import Residual, again, plain, squares
from tests.gpu.common import no_wait, steady
from tests.support import train

pytestmark = pytest.mark.gpu

ROWS = 2**16
HIDDEN = ROWS * 32 * 4


def planned_and_measured(step, batch, **options):
    """The bytes of a call beyond its inputs."""
    step = fstep.compile(step, donate=True, fullgraph=True, verify=False, **options)
    state = train(step, [batch] * 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_wait():
        step(state, batch)
    (row,) = step.report().rows
    assert row.backend == "CUDA"
    return row.peak - row.inputs, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(("run", "budget"), [(again, None), (plain, 6 * HIDDEN)])
def test_activations_are_recomputed_as_planned(run, budget):
    step = fstep.make_step(Residual(run).float().cuda(), squares, fstep.adamw(0.01))
    batch = torch.randn(ROWS, 4, device="cuda")
    planned, measured = planned_and_measured(step, batch, memory_budget=budget)
    assert measured < 6 * HIDDEN
    assert planned == pytest.approx(measured, rel=0.1)


def test_the_logits_are_never_whole_and_their_loop_is_captured():
    def loss(model, x):
        return F.cross_entropy(model(x), (x[:, 0] > 0).long())

    step = fstep.make_step(nn.Linear(16, 2**15).cuda(), loss, fstep.adamw(0.01), precision="bf16")
    batch = torch.randn(2**13, 16, device="cuda")
    planned, measured = planned_and_measured(step, batch)
    assert measured < 2**13 * 2**15 * 2
    assert planned == pytest.approx(measured, rel=0.1)
    steady(step, "graph", [batch[:1024]] * 4)
