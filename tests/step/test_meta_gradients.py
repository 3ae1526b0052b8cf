"""Gradients through training, against finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.support import assert_close, batch_of, batches, classify, mlp, poisoned, train


def check(function, point):
    """The gradient's slope along a random direction in each leaf."""
    grads, structure = fstep.tree.flatten(torch.func.grad(function)(point))
    leaves = fstep.tree.leaves(point)
    for index, (leaf, grad) in enumerate(zip(leaves, grads, strict=True)):
        nudge = 1e-6 * torch.randn_like(leaf).sign()
        up, down = (
            function(fstep.tree.unflatten(structure, [*leaves[:index], new, *leaves[index + 1 :]]))
            for new in (leaf + nudge, leaf - nudge)
        )
        assert (up - down).abs() > 1e-11, "Nothing depends on this leaf."
        torch.testing.assert_close((grad * nudge).sum(), (up - down) / 2, rtol=1e-5, atol=1e-14)


def chain():
    hyper = fstep.hyper
    betas = hyper("beta1", 0.8), hyper("beta2", 0.9)
    rest = {"eps": hyper("eps", 0.01), "weight_decay": hyper("decay", 0.1)}
    return fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(hyper("clip", 0.4)),
        fstep.adamw(hyper("lr", 0.05), betas=betas, **rest),
        fstep.ema(hyper("ema", 0.5)),
    )


def after_training(model, step, data):
    """A held-out loss as a function of hypers, initial weights and data, and their values."""
    state, held_out = step.init(), batch_of()
    eval_step = fstep.make_eval_step(model, classify, weights="ema")

    def final_loss(point):
        start = state.replace(hypers=point["hypers"], params=state.params | point["params"])
        end = train(step, [data[0] | {"x": point["x"]}, *data[1:]], start)
        return eval_step(end, held_out)["loss"]

    params = {"0.weight": state.params["0.weight"]}
    return final_loss, {"hypers": state.hypers, "params": params, "x": data[0]["x"]}


@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": 2},
        {"gradients": fstep.sam(fstep.hyper("rho", 0.1))},
        {"gradients": fstep.clip_per_example(fstep.hyper("limit", 1.7), noise_multiplier=0.1)},
    ],
    ids=["microbatches", "sam", "per example"],
)
def test_by_hypers_weights_and_data(options):
    model = mlp(nn.Dropout(0.2))
    step = fstep.make_step(model, classify, chain(), **options)
    check(*after_training(model, step, batches(2)))


def test_through_adam_where_a_gradient_is_exactly_zero():
    def blind_to_one_input(model, batch):
        return classify(model, batch | {"x": batch["x"] * torch.tensor([0, 1, 1, 1])})

    model, data = mlp(), batches(2)
    step = fstep.make_step(model, blind_to_one_input, chain())
    assert not train(step, data).opt_state["adamw"]["exp_avg_sq"]["0.weight"][:, 0].any()
    check(*after_training(model, step, data))


def test_through_a_gradient_penalty():
    def penalized(model, batch):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return classify(model, batch) + slope.square().mean()

    model = mlp()
    check(*after_training(model, fstep.make_step(model, penalized, chain()), batches(2)))


def test_through_a_refused_step():
    model, data = mlp(), batches(3)
    data[1] = poisoned(data[1])
    step = fstep.make_step(model, classify, chain())
    assert train(step, data).applied == 2
    check(*after_training(model, step, data))


def test_a_refused_batch_has_no_say_even_for_one_member_of_a_sweep():
    step = fstep.make_step(mlp(), classify, chain())
    batch, sweep = batch_of(), fstep.sweep(step, shared_batch=False)
    states = fstep.stack([step.init()] * 2)

    def solo(x):
        return step(step.init(), batch | {"x": x})[0].params["0.bias"].sum()

    def both(x):
        return sweep(states, {"x": x, "y": batch["y"].expand(2, -1)})[0].params["0.bias"].sum()

    grads = torch.func.grad(both)(torch.stack([poisoned(batch)["x"], batch["x"]]))
    assert not grads[0].any()
    assert_close(grads[1], torch.func.grad(solo)(batch["x"]))


def test_maml_is_an_ordinary_step(route):
    model = mlp()
    inner = fstep.make_step(model, classify, fstep.sgd(0.5))
    eval_step, blank = fstep.make_eval_step(model, classify), inner.init()

    def meta_loss(_, tasks, *, state):
        def adapted_loss(task):
            adapted, _ = inner(blank.replace(params=state.params), task["support"])
            return eval_step(adapted, task["query"])["loss"]

        return torch.func.vmap(adapted_loss)(tasks).mean()

    tasks = [{"support": batch_of(), "query": batch_of()} for _ in range(3)]
    params = dict(model.named_parameters())

    def loss_at(weights, batch):
        return F.cross_entropy(torch.func.functional_call(model, weights, batch["x"]), batch["y"])

    for task in tasks:
        loss = loss_at(params, task["support"])
        grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        adapted = {k: p - 0.5 * g for (k, p), g in zip(params.items(), grads, strict=True)}
        (loss_at(adapted, task["query"]) / 3).backward()

    outer = route(fstep.make_step(model, meta_loss, fstep.sgd(1.0)))
    state, _ = outer(outer.init(), fstep.tree.map(lambda *rows: torch.stack(rows), *tasks))
    assert_close(state.params, {name: p.detach() - p.grad for name, p in params.items()})
