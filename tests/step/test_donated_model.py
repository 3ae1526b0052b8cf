import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fstep
from tests.support import assert_matches, assert_same, batches, classify, mlp, torch_train, train


def tied():
    model = mlp(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model


def test_a_donated_model_trains_as_in_torch(route):
    model, data = tied(), batches()
    reference = torch_train(model, classify, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    step = route(fstep.make_step(model, classify, fstep.sgd(0.1)))
    state = train(step, data, step.init(donate=True))
    assert_matches(model, state, reference)
    assert all(p.is_meta and isinstance(p, nn.Parameter) for p in model.parameters())
    assert model[3].weight is model[2].weight
    with fstep.bind(model, state):
        torch.testing.assert_close(model.eval()(data[0]["x"]), reference.eval()(data[0]["x"]))
    later = step.replace(microbatches=2)
    assert_same(later.init(state=state), state)


def test_the_state_is_the_only_owner_of_the_memory():
    model = tied()
    step = fstep.make_step(model, classify, fstep.sgd(0.1))
    eval_step = fstep.make_eval_step(model, classify)
    memory = {k: StorageWeakRef(p.untyped_storage()) for k, p in model.named_parameters()}
    state = step.init(donate=True)
    held = state.params | state.frozen
    assert {k: StorageWeakRef(p.untyped_storage()) for k, p in held.items()} == memory
    assert eval_step(state, batches()[0])["loss"].isfinite()
    del state, held
    assert all(storage.expired() for storage in memory.values())


def test_a_recurrent_layer_keeps_its_hooks():
    model, data = nn.LSTM(4, 4), [torch.randn(3, 2, 4)] * 2
    model.weight_ih_l0.register_hook(lambda grad: 2 * grad)
    step = fstep.make_step(model, lambda m, x: m(x)[0].sum(), fstep.sgd(0.1))
    expected = train(step, data)
    assert_same(train(step, data, step.init(donate=True)), expected)


def test_a_model_is_donated_once():
    step = fstep.make_step(mlp(), classify, fstep.sgd(0.1))
    step.init(donate=True)
    with pytest.raises(ValueError, match=r"no values for 0\.weight"):
        step.init()


def test_a_weight_that_a_teacher_shares_is_not_taken_from_it():
    model, teacher = mlp(), mlp()
    teacher[0].weight = model[0].weight
    with pytest.raises(ValueError, match=r"0\.weight cannot be donated, since a module outside"):
        fstep.make_step(model, classify, fstep.sgd(0.1)).init(donate=True)
    assert not teacher[0].weight.is_meta


def test_a_model_in_use_is_left_whole():
    model = mlp()
    view = model[2].weight[0]
    with pytest.raises(ValueError, match=r"2\.weight cannot be donated"):
        fstep.make_step(model, classify, fstep.sgd(0.1)).init(donate=True)
    assert not any(p.is_meta for p in (view, *model.parameters()))
