"""L-BFGS against torch's, and with all that can go wrong in the middle of a search."""

import copy
import math

import pytest
import torch
from torch import nn

import fstep
from examples import pinn
from fstep.testing import check_transform
from fstep.testing.trial import default_problem
from tests.compiler.graphs import interpreted_graphs
from tests.support import assert_close, assert_same, batch_of, batches, classify, mlp, train


def rosenbrock(model, _):
    w = model["w"]
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def valley(*start):
    return nn.ParameterDict({"w": torch.tensor(start or (-1.2, 1.0, 0.3, -2.0)).double()})


def flat(params):
    return torch.cat([p.detach().flatten() for p in params])


def torch_lbfgs(model, loss_fn, batch, **options):
    """A function that takes one `step` of torch's optimizer, and returns the last loss."""
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe", **options)

    def closure():
        optimizer.zero_grad()
        (loss := loss_fn(model, batch)).backward()
        return loss

    return lambda: optimizer.step(closure)


@pytest.mark.parametrize(
    ("make_model", "loss_fn", "options"),
    [
        (valley, rosenbrock, {}),
        (valley, rosenbrock, {"lr": 30.0, "history_size": 3}),  # Searches narrow a bracket.
        (valley, rosenbrock, {"lr": 0.003, "history_size": 1}),  # Searches look for one.
        (mlp, classify, {"history_size": 5}),
    ],
)
def test_the_iterates_are_torchs(make_model, loss_fn, options):
    model, batch = make_model(), batch_of(40)
    step = fstep.make_step(model, loss_fn, fstep.lbfgs(**options))
    state = step.init()
    iterate = torch_lbfgs(model, loss_fn, batch, max_iter=1, max_eval=26, **options)
    for _ in range(25):
        iterate()
        before = flat(state.params.values())
        for _ in range(27):
            state, metrics = step(state, batch)
            if not torch.equal(flat(state.params.values()), before):
                break
        assert_close(flat(state.params.values()), flat(model.parameters()), 1e-7)
        assert_close(metrics["lbfgs/loss"], loss_fn(model, batch).detach(), 1e-7)


def test_it_finishes_a_physics_informed_network_as_well_as_torchs():
    def total(model, batch):
        return sum(pinn.loss_fn(model, batch).values())

    model = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 1))
    batch, theirs = pinn.make_batch(32, 8), copy.deepcopy(model)
    step = fstep.make_step(model, total, fstep.lbfgs(history_size=20), examples=pinn.count_points)
    state = train(step, [batch] * 200)
    torch_lbfgs(theirs, total, batch, max_iter=200, max_eval=200, history_size=20)()
    assert step(state, batch)[1]["lbfgs/loss"] < min(3 * total(theirs, batch), 2e-3)


def test_the_contract(without_inductor):
    check_transform(fstep.lbfgs(history_size=2), batches=default_problem()[2][:1] * 6)


def test_inductor_takes_the_same_path_and_refuses_a_changing_loss():
    def loss_fn(model, scale):
        return scale * rosenbrock(model, None)

    step = fstep.make_step(valley(), loss_fn, fstep.lbfgs(4.0, history_size=3))
    compiled = fstep.compile(step, donate=True, fullgraph=True)
    data = [torch.tensor(1.0)] * 30
    assert_close(train(compiled, data), train(step, data), 1e-6)
    with pytest.raises(ValueError, match="same loss in each call"):
        train(compiled, torch.arange(1.0, 3.0).clone().unbind())
    assert compiled.compilations == 1


@pytest.mark.parametrize("guards", [[], [fstep.skip_nonfinite()]])
def test_a_trial_that_is_not_finite_leaves_no_trace(guards):
    class Barrier(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.tensor(2.0).double())
            self.last = nn.Buffer(torch.tensor(0.0).double())

        def forward(self):
            self.last.copy_(self.w.detach().log())
            return 10 * self.w - self.w.log()

    step = fstep.make_step(Barrier(), lambda m, _: m(), fstep.chain(*guards, fstep.lbfgs()))
    state, tried, best = step.init(), [], math.inf
    for _ in range(80):
        state, metrics = step(state, None)
        tried.append(float(metrics["loss"]))
        assert all(leaf.isfinite().all() for leaf in fstep.tree.leaves(state))
        assert best >= (best := float(10 * state.params["w"] - state.params["w"].log()))
    assert any(map(math.isnan, tried))
    assert_close(state.params["w"], torch.tensor(0.1).double(), 1e-7)
    assert step(state, None)[1]["lbfgs/converged"]


def test_the_graph_does_not_grow_with_the_history():
    with interpreted_graphs() as graphs:
        for size in (2, 50):
            step = fstep.make_step(valley(), rosenbrock, fstep.lbfgs(history_size=size))
            train(fstep.compile(step, fullgraph=True, verify=False), [None])
    short, long = (len(graph.nodes) for graph in graphs)
    assert short == long


def test_a_start_that_is_not_finite_is_refused():
    step = fstep.make_step({"w": -torch.ones(())}, lambda m, _: m["w"].sqrt(), fstep.lbfgs())
    state, metrics = step(step.init(), None)
    assert metrics["skipped/lbfgs"]
    assert_same(state.opt_state, step.init().opt_state)


def test_a_loss_that_keeps_changing_is_an_error():
    step, fixed = fstep.make_step(mlp(), classify, fstep.lbfgs()), batch_of()
    dropping = fstep.make_step(mlp(nn.Dropout()), classify, fstep.lbfgs())
    for run, data in [
        (step, batches(2)),
        (dropping, [fixed] * 2),
        (step, [fixed] * 3 + batches(50)),
    ]:
        with pytest.raises(ValueError, match="same loss in each call"):
            train(run, data)


def test_it_goes_on_from_a_new_batch_and_from_new_weights():
    def loss_fn(model, target):
        return (torch.arange(1, 4) * (model["w"] - target) ** 2).sum() + target

    step, state = fstep.make_step(valley(0.0, 1.0, 2.0), loss_fn, fstep.lbfgs()), None
    for target in torch.tensor([1.0, 5.0, -3.0]).double():
        state = train(step, [target] * 50, state)
        assert_close(state.params["w"], target.expand(3), 1e-6)
    state = train(step, [target] * 50, state.replace(params={"w": torch.ones(3).double()}))
    assert_close(state.params["w"], target.expand(3), 1e-6)


def test_members_of_a_sweep_search_by_themselves(without_inductor):
    optimizer = fstep.chain(fstep.lbfgs(fstep.hyper("lr", 1.0), history_size=3), name="inner")
    step, data = fstep.make_step(valley(), rosenbrock, optimizer), [None] * 12
    members = [step.init().replace(hypers={"lr": lr}) for lr in (0.01, 1.0, 30.0)]
    states = train(fstep.compile(fstep.sweep(step), fullgraph=True), data, fstep.stack(members))
    assert_close(states, fstep.stack(train(step, data, state) for state in members), 1e-7)


def test_a_gradient_through_it_is_refused():
    step = fstep.make_step(valley(), rosenbrock, fstep.lbfgs())
    state = step.init()
    with pytest.raises(ValueError, match="No gradient goes through"):
        torch.func.grad(lambda p: step(state.replace(params=p), None)[1]["loss"])(state.params)


def test_microbatches_and_frozen_parameters():
    step, data = fstep.make_step(mlp(), classify, fstep.lbfgs(), freeze="0.*"), [batch_of()] * 6
    state = train(step.replace(microbatches=2), data)
    assert_close(state, train(step, data), 1e-7)
    assert_same(state.params["0.weight"], step.init().params["0.weight"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (fstep.chain(fstep.clip_by_global_norm(1.0), fstep.lbfgs()), "Take out clip_by"),
        (fstep.partition(a=("0.*", fstep.lbfgs()), b=("*", fstep.sgd())), "Take out sgd"),
        (fstep.accumulate(2, fstep.lbfgs()), "Take out .*accumulate"),
        (fstep.partition(a=("0.*", fstep.lbfgs()), b=("*", fstep.ema())), "needs all"),
        (fstep.Transform("own", (inner := fstep.lbfgs()).init, inner.update), "parts="),
    ],
)
def test_what_would_mislead_the_search_is_refused(transform, message):
    with pytest.raises(ValueError, match=message):
        train(fstep.make_step(mlp(), classify, transform), batches(1))
