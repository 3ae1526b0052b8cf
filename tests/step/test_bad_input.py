"""A mistake gets the same error eager and compiled, and costs nothing."""

import pytest
import torch
from torch import nn

import fstep
from tests import zoo
from tests.support import assert_same, batch_of, batches, classify, mlp, train


@pytest.fixture(params=["eager", "compiled"])
def route(request, without_inductor):
    return (lambda s: s) if request.param == "eager" else lambda s: fstep.compile(s, donate=True)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, b: m(b["x"]), r"loss must be a scalar, but is float64\[6, 3\].*\.mean\(\)"),
        (lambda m, b: None, "returned no loss"),
        (lambda m, b: (None, {}), "returned no loss"),
        (lambda m, b: {"a": classify(m, b), "b": m(b["x"])}, "loss/b must be a scalar"),
        (lambda m, b: classify(m, b).item(), r"\.item\(\)` cuts off the gradient"),
        (lambda m, b: (classify(m, b), m(b["x"])), "with a dict as aux"),
        (lambda m, b: (classify(m, b), {"logits": m(b["x"])}), r"aux\['logits'\].*fstep.Output"),
        (lambda m, b: (classify(m, b), {"loss": 1.0}), "cannot have an entry 'loss'"),
        (lambda m, b: fstep.Mean(m(b["x"]), 6), "total of loss must be a scalar"),
        (lambda m, b: (classify(m, b), {"carry": b["x"]}), r"state.carry was None.*carry="),
    ],
)
def test_a_bad_loss(route, loss_fn, message):
    step = fstep.make_step(mlp(), loss_fn, fstep.chain(fstep.skip_nonfinite(), fstep.sgd()))
    state = step.init()
    with pytest.raises((TypeError, ValueError), match=message):
        route(step)(state, batch_of())
    assert_same(state, step.init())


@pytest.mark.parametrize(
    ("model", "transform", "message"),
    [
        (lambda: mlp(nn.Linear(8, 8)), fstep.adam(), r"another model.*it lacks 2\.weight"),
        (
            lambda: mlp().insert(0, nn.Linear(2, 2))[:1],
            fstep.adam(),
            r"0\.weight is \[2, 2\] and not \[8, 4\]",
        ),
        (mlp, fstep.sgd(), r"no entry 'adam'.*step.init\(state=state\)"),
        (mlp, fstep.adam(amsgrad=True), r"extra opt_state\['adam'\]\['max_exp_avg_sq'\]"),
    ],
)
def test_another_steps_state(route, model, transform, message):
    other = fstep.make_step(model(), classify, transform)
    state = other.init()
    with pytest.raises(ValueError, match=message):
        route(fstep.make_step(mlp(), classify, fstep.adam()))(state, batch_of())
    assert_same(state, other.init())


def test_a_forgotten_unpacking(route):
    step = route(fstep.make_step(mlp(), classify, fstep.sgd()))
    with pytest.raises(TypeError, match=r"state, metrics = step\(state, batch\)"):
        step(step(step.init(), batch_of()), batch_of())


@pytest.mark.parametrize(("model_on", "batch_on"), [("cpu", "meta"), ("meta", "cpu")])
def test_a_batch_on_the_wrong_device(route, model_on, batch_on):
    step = route(fstep.make_step(mlp().to(model_on), classify, fstep.sgd()))
    batch = {"y": batch_of()["y"].to(model_on), "x": batch_of()["x"].to(batch_on)}
    with pytest.raises(ValueError, match=rf"batch\['x'\] is on {batch_on}.*\.to\('{model_on}'\)"):
        step(step.init(), batch)


def test_bad_batches_do_not_cost_later_ones_their_graph(without_inductor):
    step = fstep.compile(fstep.make_step(mlp(), classify, fstep.sgd()), donate=True, fullgraph=True)
    state = step.init()
    for width in range(5, 15):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            step(state, batch_of() | {"x": torch.ones(6, width, dtype=torch.float64)})
    assert train(step, batches(), state).applied == 4


def test_a_loss_that_holds_on_to_the_models_own_parameter(route):
    model = mlp()
    weight = model[0].weight
    step = route(fstep.make_step(model, lambda m, b: classify(m, b) + weight.sum(), fstep.sgd()))
    with pytest.raises(ValueError, match=r"model's own 0\.weight"):
        step(step.init(), batch_of())


def test_a_loss_that_trains_nothing_warns_and_does_no_harm(route):
    step = route(fstep.make_step(mlp(), lambda m, b: classify(m, b).detach(), fstep.adamw(1.0)))
    with pytest.warns(UserWarning, match="does not depend on any trainable parameter"):
        assert_same(train(step, batches(1)).params, step.init().params)


@pytest.mark.parametrize("start", [0, False])
def test_a_counter_or_flag_in_the_module_is_undone_with_a_warning(route, start):
    def forward(m, x):
        m.calls += 1
        return m.b(m.a(x))

    model, loss, _ = zoo.two_layers(forward, calls=start)
    with pytest.warns(UserWarning, match="attribute calls.*buffer"):
        train(route(fstep.make_step(model, loss, fstep.sgd())), batches(1))
    assert model.calls is start


def test_a_tensor_that_the_module_keeps_is_reported_once(route, caplog):
    def forward(m, x):
        m.last, m.needed_by_the_loss = x, m.a(x)
        return m.b(m.needed_by_the_loss)

    model, loss, _ = zoo.two_layers(forward)
    train(route(fstep.make_step(model, loss, fstep.sgd())), batches())
    assert caplog.text.count("its attribute last during") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": mlp().eval()}, r"model\.train\(\).*allow_eval_mode"),
        ({"model": mlp().requires_grad_(False)}, "nothing to train"),
        ({"model": {"net": mlp()}}, "nn.ModuleDict"),
        ({"model": nn.LazyLinear(3)}, "lazy module"),
        ({"loss_fn": nn.MSELoss()}, r"takes \(input, target\)"),
        ({"loss_fn": lambda m, x, y: 0}, r"must take \(model, batch\)"),
        ({"transform": torch.optim.SGD(mlp().parameters())}, "fstep's own optimizer"),
        ({"freeze": ["0.*", "encoder.*"]}, r"freeze: 'encoder\.\*' matches no.*0\.weight"),
        ({"freeze": "*"}, "nothing to train"),
        ({"precision": "fp8"}, "precision must be"),
        ({"microbatches": 0}, "microbatches must be"),
    ],
)
def test_a_bad_argument_to_make_step(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fstep.make_step(**{"model": mlp(), "loss_fn": classify, "transform": fstep.sgd()} | changes)


def test_weights_that_the_state_does_not_have():
    model = mlp()
    state = fstep.make_step(
        model, classify, fstep.chain(fstep.sgd(), fstep.ema(name="slow"))
    ).init()
    with pytest.raises(ValueError, match="no weights called 'ema', only 'params', 'slow'"):
        fstep.state_dict(model, state, weights="ema")
