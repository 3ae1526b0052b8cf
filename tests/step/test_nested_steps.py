"""A step inside another step's loss, against finite differences and plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from tests.support import assert_close, batch_of, batches, classify, mlp, poisoned, train


def gradient(outer, batch):
    """Of a step with `sgd(1.0)`."""
    start = outer.init().params
    return fstep.tree.map(torch.sub, start, outer(outer.init(), batch)[0].params)


def assert_is_the_slope(grads, outer, batch):
    state = outer.init()
    nudge = {name: 1e-6 * torch.randn_like(p) for name, p in state.params.items()}
    up, down = (
        outer(state.replace(params=fstep.tree.map(move, state.params, nudge)), batch)[1]["loss"]
        for move in (torch.add, torch.sub)
    )
    slope = sum((grads[name] * nudge[name]).sum() for name in nudge)
    assert slope.abs() > 1e-10
    torch.testing.assert_close(slope, (up - down) / 2, rtol=1e-5, atol=1e-14)


def maml(model, inner, eval_step, start=None):
    blank = inner.init()

    def meta_loss(own, tasks, *, state):
        adapted = blank.replace(params=state.params) if start is None else start(own)
        adapted = train(inner, tasks["support"], adapted)
        return eval_step(adapted, tasks["query"])["loss"] + 0.1 * classify(own, tasks["query"])

    return fstep.make_step(model, meta_loss, fstep.sgd(1.0))


def tasks():
    return {"support": batches(2), "query": batch_of()}


def by_autograd(model, data):
    def loss_at(weights, batch):
        return F.cross_entropy(torch.func.functional_call(model, weights, batch["x"]), batch["y"])

    weights = params = dict(model.named_parameters())
    for batch in data["support"]:
        grads = torch.autograd.grad(loss_at(weights, batch), [*weights.values()], create_graph=True)
        weights = {k: p - 0.5 * g for (k, p), g in zip(weights.items(), grads, strict=True)}
    loss = loss_at(weights, data["query"]) + 0.1 * classify(model, data["query"])
    return dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))


@pytest.mark.parametrize("inside", ["eager", "compiled", "init"])
def test_maml_in_a_python_loop(route, inside):
    model, data = mlp(), tasks()
    inner = fstep.make_step(model, classify, fstep.sgd(0.5))
    eval_step = fstep.make_eval_step(model, classify)
    if inside == "compiled":
        inner, eval_step = fstep.compile(inner, donate=True), fstep.compile(eval_step)
    outer = maml(model, inner, eval_step, (lambda _: inner.init()) if inside == "init" else None)
    assert_close(gradient(route(outer), data), by_autograd(model, data))


@pytest.mark.filterwarnings("ignore:torch.compile cannot trace a step inside a loss")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own look at it.
def test_under_plain_torch_compile():
    torch.compiler.reset()
    model = {"w": torch.tensor(2.0)}
    inner = fstep.make_step(model, lambda model, _: model["w"] ** 3, fstep.sgd(0.25))
    blank = inner.init()

    def meta_loss(model, _):
        return inner(blank.replace(params=model), None)[0].params["w"] + model["w"]

    outer = fstep.make_step(model, meta_loss, fstep.sgd(1.0))
    state, _ = torch.compile(outer, backend="eager")(outer.init(), None)
    assert 2.0 - state.params["w"] == (1 - 0.25 * 6 * 2.0) + 1


GUARDED = fstep.chain(fstep.skip_nonfinite(), fstep.clip_by_global_norm(0.4), fstep.adam(0.05))


@pytest.mark.parametrize(
    "options",
    [
        {"transform": GUARDED, "microbatches": 2},
        {"transform": fstep.from_torch(torch.optim.Adam, lr=0.05, eps=0.01)},
        {"transform": fstep.accumulate(2, fstep.sgd(0.5, momentum=0.9))},
        {"transform": fstep.sgd(0.5), "gradients": fstep.sam(0.1)},
        {"transform": fstep.sgd(0.5), "gradients": fstep.clip_per_example(1.0)},
    ],
    ids=["guarded", "from_torch", "accumulate", "sam", "per example"],
)
def test_through_any_kind_of_step(options):
    model, data = mlp(nn.Dropout(0.2)), tasks()
    if options["transform"] is GUARDED:
        data["support"].insert(1, poisoned(batch_of()))
    inner = fstep.make_step(model, classify, **options)
    outer = maml(model, inner, fstep.make_eval_step(model, classify))
    assert_is_the_slope(gradient(outer, data), outer, data)


@pytest.mark.parametrize("way", ["hyper", "batch", "closure"])
def test_by_what_is_not_the_inner_weights(route, way):
    model, teacher, data = mlp(), nn.Linear(4, 4).double(), tasks()

    def inner_loss(model, batch):
        return classify(model, batch | {"x": teacher(batch["x"])} if way == "closure" else batch)

    inner = fstep.make_step(model, inner_loss, fstep.adam(fstep.hyper("lr", 0.1), eps=0.01))
    start, eval_step = inner.init(), fstep.make_eval_step(model, classify)

    def meta_loss(teacher, data):
        batch, state = data["support"][0], start
        if way == "hyper":
            state = start.replace(hypers={"lr": teacher.bias.square().sum()})
        if way == "batch":
            batch = batch | {"x": teacher(batch["x"])}
        return eval_step(inner(state, batch)[0], data["query"])["loss"]

    outer = fstep.make_step(teacher, meta_loss, fstep.sgd(1.0))
    assert_is_the_slope(gradient(route(outer), data), outer, data)


def test_no_grad_stops_the_gradient_as_in_reptile(route):
    model, data = mlp(), batches(2)
    inner = route(fstep.make_step(model, classify, fstep.sgd(0.5)))

    def reptile(_, data, *, state):
        start = inner.init()
        with torch.no_grad():
            adapted = train(inner, data, start).params
        assert not any(p.requires_grad for p in adapted.values())
        return sum((p - adapted[name]).square().sum() for name, p in state.params.items()) / 2

    outer = fstep.make_step(model, reptile, fstep.sgd(1.0))
    assert_close(train(outer, [data]).params, train(inner, data).params)


def test_an_ordinary_loop_keeps_no_history(route):
    model, encoder, batch = mlp(), nn.Linear(4, 4).double(), batch_of()
    inner = fstep.make_step(model, classify, fstep.sgd(0.5))
    outer = maml(model, inner, fstep.make_eval_step(model, classify))
    results = [route(outer)(outer.init(), tasks())]
    with pytest.raises(KeyError):
        outer(outer.init(), {})
    results.append(route(inner)(inner.init(), batch | {"x": encoder(batch["x"])}))
    assert not any(leaf.requires_grad for leaf in fstep.tree.leaves(results))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inner", "evaluation"])
def test_a_recomputation_with_the_wrong_weights_is_refused(where, reentrant):
    def recomputed(model, batch):
        x = checkpoint(model[1:], model[0](batch["x"]), use_reentrant=reentrant)
        return F.cross_entropy(x, batch["y"])

    model = mlp()
    inner = fstep.make_step(model, recomputed if where == "inner" else classify, fstep.sgd())
    outer = maml(model, inner, fstep.make_eval_step(model, recomputed))
    with pytest.raises(RuntimeError, match="Turn it off for the inner step"):
        outer(outer.init(), tasks())


def test_plain_autograd_is_told_that_it_does_not_go_through_a_step():
    step = fstep.make_step(mlp(), classify, fstep.sgd(fstep.hyper("lr", 0.1)))
    with pytest.warns(UserWarning, match=r"hypers\['lr'\] requires a gradient.*torch.func.grad"):
        step.init().replace(hypers={"lr": torch.zeros((), requires_grad=True).exp()})
    state = step.init()
    state.params["0.bias"].requires_grad_()
    with pytest.warns(UserWarning, match=r"params\['0.bias'\] requires a gradient"):
        assert not train(step, batches(1), state).params["0.bias"].requires_grad
