"""fstep's own kernels as Triton compiles them, and its draws beside torch's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.compiler.rng import philox
from tests.compiler import multi_tensor_cases as cases
from tests.support import assert_close

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_elementwise_operations(dtype):
    cases.check_elementwise(dtype, "cuda")


@pytest.mark.parametrize("special", [0.0, math.inf, math.nan])
@pytest.mark.parametrize("size", [1, 4097, 3_000_001])
def test_reductions(size, special):
    cases.check_reductions(size, special, "cuda")


@pytest.mark.parametrize("function", cases.DEPENDENCIES)
def test_what_one_task_writes_and_another_reads(function):
    cases.check_dependencies(function, "cuda")


@pytest.mark.parametrize("size", [1, 255, 1025, 2**20 + 3, 2**23])
def test_a_draw_moves_the_generator_as_far_as_torchs_does(size):
    x = torch.empty(size, device="cuda")
    generator = torch.cuda.default_generators[0]
    for draw in (F.dropout, torch.rand_like, torch.randn_like, lambda x: x.bernoulli_(0.5)):
        before = generator.get_offset()
        draw(x)
        used = philox.words_used(size, philox.threads_for(size, x.device))
        assert generator.get_offset() - before == used


def test_draws_in_a_graph_are_those_of_torchs_kernels():
    def loss(model, large):
        small = large[:60].view(3, 4, 5)
        draws = {
            "dropout": F.dropout(large, 0.3),
            "in half precision": F.dropout(large.bfloat16(), 0.5).float(),
            "of an odd size": F.dropout(large[:-1], 0.3),
            "transposed": F.dropout(small.mT, 0.3),
            "of channels": F.dropout1d(small, 0.5),
            "by torch's own kernel": torch.randint(9, (5,), device="cuda"),
            "uniform": torch.rand_like(large),
            "normal": torch.randn(large.shape, device="cuda"),
        }
        return None, {"draws": fstep.Output(draws)}

    model, large = nn.Linear(1, 1).cuda(), torch.ones(3_000_000, device="cuda")
    state = fstep.make_step(model, loss, fstep.sgd()).init()
    eager = fstep.make_eval_step(model, loss)
    compiled = fstep.compile(eager, fullgraph=True, cuda_graphs=True)
    for seed in range(3):
        assert_close(compiled(state, large, seed=seed), eager(state, large, seed=seed), 1e-4)
