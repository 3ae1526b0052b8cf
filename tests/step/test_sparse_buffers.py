"""A sparse buffer, against a plain torch loop with the same matrix as a dense one."""

import copy

import pytest
import torch
from torch import nn

import fstep
from fstep.core import numerics
from tests.support import assert_close, batches, classify, poisoned, torch_train, train

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS. tensor support|invariant checks)")


def uncoalesced(dense):
    half = (dense / 2).to_sparse()
    indices, values = half.indices().repeat(1, 2), half.values().repeat(2)
    return torch.sparse_coo_tensor(indices, values, dense.shape)


LAYOUTS = pytest.mark.parametrize(
    "sparsify", [torch.Tensor.to_sparse, uncoalesced, torch.Tensor.to_sparse_csr]
)


class Net(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.linear = mix, nn.Linear(4, 3).double()
        self.register_buffer("adjacency", torch.randn(5, 6).double().relu())

    def forward(self, x):
        return self.mix(self, self.linear(x))


def there_and_back(model, x):
    return model.adjacency.t() @ torch.sparse.mm(model.adjacency, x).tanh()


def from_the_right(model, x):
    return (torch.mm(model.adjacency.to(x.device), x).T @ model.adjacency).T


def decaying(model, x):
    model.adjacency = model.adjacency * x.detach().mean().cos()
    return there_and_back(model, x)


def both(mix, sparsify):
    dense = Net(mix)
    model = copy.deepcopy(dense)
    model.adjacency = sparsify(dense.adjacency)
    return model, dense


def guarded(model):
    ema = fstep.ema(0.0, buffers="average")
    return fstep.make_step(
        model, classify, fstep.chain(fstep.skip_nonfinite(), fstep.sgd(0.5), ema)
    )


def assert_trained(model, state, dense, data):
    dense = torch_train(dense, classify, data, lambda m: torch.optim.SGD(m.parameters(), 0.5))
    for weights in ("params", "ema"):
        found = fstep.state_dict(model, state, weights=weights)
        assert found["adjacency"].layout == model.adjacency.layout
        assert_close({k: x.to_dense() for k, x in found.items()}, dict(dense.state_dict()))


@LAYOUTS
@pytest.mark.parametrize("mix", [there_and_back, from_the_right])
def test_products_with_it_are_one_graph(route, mix, sparsify):
    (model, dense), data = both(mix, sparsify), batches(2)
    state = train(route(guarded(model)), [data[0], poisoned(data[0]), data[1]])
    assert_trained(model, state, dense, data)
    evaluation = route(fstep.make_eval_step(model, classify))
    with fstep.bind(model, state):
        assert_close(evaluation(state, data[0])["loss"], classify(model, data[0]))


@LAYOUTS
@pytest.mark.parametrize("options", [{"microbatches": 2}, {"gradients": fstep.clip_per_example(1)}])
def test_as_a_dense_one_in_other_kinds_of_step(route, options, sparsify):
    def of_features(model, x):
        return (model.adjacency @ x.repeat(1, 2).t()).t()

    (model, dense), data = both(of_features, sparsify), batches(1, size=2)
    found, expected = (
        fstep.make_step(m, classify, fstep.sgd(0.5), **options) for m in (model, dense)
    )
    assert_close(train(route(found), data).params, train(expected, data).params)


def test_a_sweep_refuses_it_by_name():
    state = guarded(both(there_and_back, torch.Tensor.to_sparse)[0]).init()
    with pytest.raises(ValueError, match=r"sparse state.buffers\['adjacency'\]"):
        fstep.stack([state, state])


def test_through_inductor_and_a_checkpoint(tmp_path):
    (model, dense), data = both(there_and_back, torch.Tensor.to_sparse_csr), batches(3)
    step = fstep.compile(guarded(model), donate=True, fullgraph=True)
    with fstep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(train(step, data[:2]))
    restored = fstep.Checkpointer(tmp_path).restore(like=step.init())
    assert_trained(model, train(step, data[2:], restored), dense, data)
    assert step.compilations == 1


@LAYOUTS
def test_one_that_changes_is_rolled_back_on_a_lower_rung(without_inductor, sparsify):
    (model, dense), data = both(decaying, sparsify), batches(2)
    step = fstep.compile(guarded(model), donate=True)
    with pytest.warns(fstep.FallbackWarning, match="`mul` of this sparse tensor"):
        state = train(step, [data[0], poisoned(data[0]), data[1]])
    assert_trained(model, state, dense, data)


@LAYOUTS
def test_a_nan_in_it_alone_refuses_the_update(sparsify):
    def spoiling(model, x):
        model.adjacency = model.adjacency * torch.nan
        return x

    assert train(guarded(both(spoiling, sparsify)[0]), batches(1)).applied == 0


@LAYOUTS
@pytest.mark.parametrize("accept", [True, False])
@pytest.mark.parametrize("new", [torch.eye(2).flip(0) * 2, torch.ones(2, 2)])
def test_selection_as_on_an_accelerator(monkeypatch, sparsify, accept, new):
    monkeypatch.setattr(numerics, "is_readable", lambda tensor: False)
    chosen = numerics.select(torch.tensor(accept), sparsify(new), sparsify(torch.eye(2)), "buffer")
    assert torch.equal(chosen.to_dense(), new if accept else torch.eye(2))
