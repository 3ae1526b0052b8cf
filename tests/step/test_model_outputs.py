"""A model's whole output in place of a loss gets the advice that fits it."""

from collections import namedtuple

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

import fstep

Named = namedtuple("Named", ["loss", "logits"])


def step_returning(wrap):
    return fstep.make_step(
        {"w": torch.ones(3)}, lambda m, _: wrap(m["w"].sum(), m["w"]), fstep.sgd()
    )


@pytest.mark.parametrize(
    ("wrap", "advice"),
    [
        (CausalLMOutput, r"CausalLMOutput with entries 'loss', 'logits'. Return its `\.loss`"),
        (lambda *both: (CausalLMOutput(*both), {}), r"Return its `\.loss`"),
        (lambda *both: {"text": CausalLMOutput(*both)}, r"Return its `\.loss`"),
        (Named, r"Return its `\.loss`"),
        (lambda loss, x: CausalLMOutput(logits=x), "give the model `labels`"),
        (lambda loss, x: BaseModelOutput(x), "compute a loss"),
    ],
)
def test_the_advice(route, wrap, advice):
    step = step_returning(wrap)
    with pytest.raises((TypeError, ValueError), match=advice) as caught:
        route(step)(step.init(), None)
    assert "mean" not in str(caught.value)


def test_an_output_that_holds_only_its_loss_trains():
    step = step_returning(lambda loss, x: CausalLMOutput(loss))
    assert step(step.init(), None)[1]["loss"] == 3
