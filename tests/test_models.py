"""Unmodified modules end on plain PyTorch's weights and buffers, on every route."""

import copy

import pytest
import torch

import fstep
from tests import zoo
from tests.support import assert_matches, assert_same, torch_train, train

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}


def check(case, wrap, transform=None, optimizer=None, steps=6):
    model, loss_fn, make_batch = case()
    data = [make_batch() for _ in range(steps)]
    optimizer = optimizer or (lambda m: torch.optim.SGD(m.parameters(), **SGD))
    reference = torch_train(model, loss_fn, data, optimizer)
    before = copy.deepcopy(dict(model.state_dict()))
    attributes = [dict(vars(module)) for module in model.modules()]

    step = fstep.make_step(model, loss_fn, transform or fstep.sgd(**SGD))
    state = train(wrap(step), data, step.init())

    # transformers takes its losses and norms in fp32, whatever the model's dtype.
    assert_matches(model, state, reference, 1e-5 if hasattr(model, "config") else 1e-9)
    assert_same(dict(model.state_dict()), before)
    assert all(p.grad is None for p in model.parameters())
    for module, own in zip(model.modules(), attributes, strict=True):
        assert {k: id(v) for k, v in vars(module).items()} == {k: id(v) for k, v in own.items()}


def one_graph(step):
    return fstep.compile(step, donate=True, fullgraph=True)


@pytest.mark.parametrize("case", zoo.ONE_GRAPH + zoo.ALSO_ONE_GRAPH + zoo.FALLING_BACK)
def test_eager(case):
    check(case, lambda step: step)


@pytest.mark.parametrize("case", zoo.ONE_GRAPH)
def test_compiled(case):
    check(case, one_graph)


@pytest.mark.parametrize("case", zoo.ALSO_ONE_GRAPH)
def test_traced(case, without_inductor):
    check(case, one_graph)


@pytest.mark.parametrize("case", zoo.FALLING_BACK)
def test_through_the_fallback(case):
    with pytest.warns(fstep.FallbackWarning, match=r"(zoo|support)\.py:\d+") as caught:
        check(case, lambda step: fstep.compile(step, donate=True, without="branches"))
    assert len(caught) == 1


def test_a_branch_that_is_seldom_taken_has_its_own_bias_correction():
    check(
        zoo.branching,
        lambda s: s,
        fstep.adamw(0.1),
        lambda m: torch.optim.AdamW(m.parameters(), 0.1),
    )


def branching_with_a_frozen_layer():
    model, *rest = zoo.branching()
    model.a.requires_grad_(False)
    return model, *rest


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "case",
    [
        *(zoo.batch_norm, zoo.tied_weights, zoo.registered_twice, zoo.unused_and_frozen),
        *(zoo.checkpointing_with_dropout, zoo.gradient_penalty, zoo.branching, zoo.packed_lstm),
        *(zoo.buffer_assigned, zoo.sparse_embedding, branching_with_a_frozen_layer),
    ],
)
def test_plain_torch_compile(case):
    if case is zoo.gradient_penalty and torch.__version__ < "2.13":
        pytest.skip("Dynamo breaks at requires_grad_, and then refuses the double backward.")
    torch.compiler.reset()
    check(case, lambda step: torch.compile(step, backend="aot_eager"))
