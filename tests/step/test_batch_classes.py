"""Batches in classes of the user's own."""

import optree
import pytest
import torch
import torch.utils._pytree as pytree

import fstep
from tests.support import assert_matches, batches, classify, mlp, torch_train, train


class Pair:
    def __init__(self, x, y, options):
        self.x, self.y, self.options = x, y, options


class ForTorch(Pair):
    pass


class ForOptree(Pair):
    pass


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


def flatten(pair):
    return [pair.x, pair.y], pair.options


pytree.register_pytree_node(ForTorch, flatten, lambda leaves, options: ForTorch(*leaves, options))
optree.register_pytree_node(
    ForOptree, flatten, lambda options, leaves: ForOptree(*leaves, options), namespace="fstep"
)


def scaled(model, pair):
    pair.x *= pair.options["scale"]
    return classify(model, vars(pair))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


@pytest.mark.parametrize("kind", [ForTorch, ForOptree])
def test_a_registered_class_is_counted_split_copied_and_moved(route, kind):
    model, scales = mlp(), [2.0, 2.0, 3.0]
    data = [kind(**b, options={"scale": s}) for b, s in zip(batches(3, 5), scales, strict=True)]
    before = data[0].x.clone()
    step = route(fstep.make_step(model, scaled, fstep.sgd(0.5), microbatches=2))
    assert_matches(model, train(step, data), torch_train(model, scaled, data, sgd))
    assert step(step.init(), data[0])[1]["examples"] == 5
    assert torch.equal(data[0].x, before)
    assert fstep.to_device(data[0], "meta").x.is_meta


@pytest.mark.parametrize(
    "hidden", [Pair(torch.ones(2), None, None), Slotted({"deep": [Slotted(torch.ones(2))]})]
)
def test_an_object_that_hides_tensors_gets_a_warning(route, hidden):
    step = route(fstep.make_step(mlp(), classify, fstep.sgd()))
    name = type(hidden).__name__
    with pytest.warns(UserWarning, match=rf"holds a {name},.*register_pytree_node\({name}"):
        step(step.init(), batches(1)[0] | {"more": hidden})


def test_other_objects_get_none(route):
    step = route(fstep.make_step(mlp(), classify, fstep.sgd()))
    others = {"options": Pair(1, "a", {}), "function": classify, "module": mlp()}
    assert step(step.init(), batches(1)[0] | others)[1]["examples"] == 6
