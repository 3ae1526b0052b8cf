"""The physics-informed example, and the checks of its benchmark."""

import dataclasses

import pytest

from benchmarks import second_order
from examples import pinn


def test_lbfgs_takes_the_network_to_the_known_solution():
    errors = pinn.main(["--steps", "150", "--eager"])
    assert errors["lbfgs"] < min(0.01, errors["adam"] / 5)


@pytest.mark.parametrize("workload", ["pinn", "penalty"])
def test_the_benchmark_passes_equal_training_only(workload, without_inductor):
    problem = second_order.WORKLOADS[workload]()
    reference = second_order.torch_loop(problem)

    def agrees(make_loop, **changes):
        loop = make_loop(dataclasses.replace(problem, **changes))
        return second_order.learns_alike(problem, loop, reference)

    assert agrees(second_order.fstep_loop)
    assert agrees(second_order.torch_loop, loss=problem.functional_loss)
    assert not agrees(second_order.torch_loop, loss=lambda *args: 1.1 * problem.loss(*args))
