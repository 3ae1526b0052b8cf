"""fstep's own Triton kernels, in Triton's interpreter."""

import math

import pytest
import torch
from hypothesis import given, settings, strategies as st

from fstep.compiler.backends.cuda.multi_tensor import kernels
from tests.compiler import multi_tensor_cases as cases
from tests.compiler.as_if_cuda import interpret_kernels, needs_interpreter

pytestmark = needs_interpreter


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    interpret_kernels(monkeypatch)


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_elementwise_operations(dtype):
    cases.check_elementwise(dtype, "cpu")


@pytest.mark.parametrize("special", [0.0, -7.0, math.inf, math.nan])
@pytest.mark.parametrize("size", [1, 4097])
def test_reductions(size, special):
    cases.check_reductions(size, special, "cpu")


@pytest.mark.parametrize("function", cases.DEPENDENCIES)
def test_what_one_task_writes_and_another_reads(function):
    cases.check_dependencies(function, "cpu")


@given(st.integers(1, 2**40))
def test_the_partial_results_of_any_leaf_fit_one_block(size):
    assert 1 <= kernels.programs_for(size) <= kernels.BLOCK


STEPS = [
    *(torch.add, torch.mul, torch.maximum),
    lambda a, b: a * b.mean(),
    lambda a, b: a - b.flatten()[0],
    lambda a, b: a.clone(),
    lambda a, b: torch.stack([a.sum(), b.amax()]).norm(),
    lambda a, b: torch.cat([a[1:], a[:1]]) if a.ndim else a + 1,
]
_INDEX = st.integers(0, 99)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(STEPS), _INDEX, _INDEX), min_size=1, max_size=9), _INDEX)
def test_random_programs_that_overwrite_their_inputs(steps, pick):
    def program(*inputs):
        values = list(inputs)
        for function, first, second in steps:
            values.append(function(values[first % len(values)], values[second % len(values)]))
        alike = [[x for x in values if x.shape == old.shape] for old in inputs]
        news = [own[-1 - (pick + i) % len(own)].clone() for i, own in enumerate(alike)]
        result = values[-1].clone()
        for old, new in zip(inputs, news, strict=True):
            old.copy_(new)
        return [result]

    shapes = [(2100,), (2100,), (), ()]
    cases.check(program, *(torch.randn(shape, dtype=torch.float64) for shape in shapes))
