import pytest
import torch

import fstep
from tests.compiler.operators.cases import compile_unchecked
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import interpreted


@on_ranks(2)
def test_a_distribution_validates_in_a_graph_with_collectives():
    def loss(model, scale):
        return torch.distributions.Normal(model["w"], scale, True).log_prob(scale).sum()

    weights = {"w": torch.zeros(4)}
    step = fstep.make_step(weights, loss, fstep.sgd(0.5), mesh=mesh_of(), shard="params")
    compiled = compile_unchecked(step)
    with interpreted():
        state, _ = compiled(step.init(), torch.ones(4))
        assert fstep.state_dict(weights, state)["w"].tolist() == [-0.5] * 4
        with pytest.raises(IndexError, match="distribution has an invalid argument"):
            compiled(state, -torch.ones(4))
