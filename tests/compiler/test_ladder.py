"""Which rung a step takes, what the report says of it, and that each rung trains as eager code."""

import contextlib
import functools
import logging
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.support import (
    assert_close,
    assert_same,
    batch_of,
    batches,
    classify,
    full_chain,
    mlp,
    poisoned,
    snapshot,
    train,
)


def deep(*middle):
    """Has enough tensors for Dynamo to be tried."""
    return mlp(*middle, *(nn.Linear(8, 8) for _ in range(10)))


def branching(model, batch):
    x = batch["x"]
    if x[0, 0] > 0:
        x = x.flip(1)
    return F.cross_entropy(model(x), batch["y"])


def both_sides(count=4):
    return [poisoned(batch, (-1.0) ** i) for i, batch in enumerate(batches(count))]


def not_following(step, **options):
    """As on a GPU, or for a branch that keeps changing. test_branches.py has the others."""
    return fstep.compile(step, without="branches", **options)


def rungs(step):
    return {row.stage: row.rung for row in step.report().rows}


def falls_back():
    return pytest.warns(fstep.FallbackWarning, match="test_ladder.py")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def raising(x):
    if x.isnan().any():
        raise ValueError("a NaN in the input")


def asserting(x):
    assert x.isfinite().all(), "a NaN in the input"


def raising_unless(x):
    if not x.isfinite().all().item():
        raise ValueError("a NaN in the input")


def raising_for_either(x):
    if x.isinf().any() or x.isnan().any():
        raise ValueError(f"a NaN in the input of shape {x.shape}")


def checked(check):
    def loss(model, batch):
        check(batch["x"])
        return classify(model, batch)

    return loss


class TestWithInductor:
    def test_a_check_stays_in_the_graph_and_its_failure_loses_nothing(self):
        eager, data = fstep.make_step(mlp(), checked(raising), full_chain()), batches(4)
        step = fstep.compile(eager, donate=True, fullgraph=True)
        state = train(step, data[:2])
        with pytest.raises(ValueError, match="a NaN in the input"):
            step(state, poisoned(data[2]))
        assert_close(train(step, data[2:], state), train(eager, data))
        [row] = step.report().rows
        assert (row.stage, row.rung, row.reason) == ("step", "graph", None)
        assert row.backend
        assert row.seconds > 0
        assert "test_ladder.py" in repr(step.report())

    def test_dynamo_draws_and_trains_as_eager_code(self):
        model = deep(nn.Dropout(0.3), nn.BatchNorm1d(8))
        eager, data = fstep.make_step(model, branching, full_chain()), both_sides()
        step = not_following(eager, donate=True)
        with falls_back():
            state = train(step, data)
        assert_close(state, train(eager, data))
        assert rungs(step) == {"step": "stage by stage", "grad": "Dynamo", "update": "graph"}

    def test_a_bad_index_under_dynamo_is_an_error_and_not_a_crash(self):
        def loss(model, batch):
            logits = model(batch["x"]) if batch["x"][0, 0] > 0 else model(-batch["x"])
            return -logits.log_softmax(1).gather(1, batch["y"][:, None]).mean()

        eager, data = fstep.make_step(deep(), loss, full_chain()), batches(2)
        step = not_following(eager, donate=True)
        with falls_back():
            state = train(step, data[:1])
        with pytest.raises(RuntimeError, match="out of bounds"):
            step(state, data[0] | {"y": data[0]["y"] + 3})
        assert_close(train(step, data[1:], state), train(eager, data))
        assert rungs(step)["grad"] == "Dynamo"

    def test_a_second_derivative_goes_on_to_eager_code(self):
        def loss(model, batch):
            x = (batch["x"] if batch["x"][0, 0] > 0 else -batch["x"]).clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return slope.square().sum()

        eager, data = fstep.make_step(deep(), loss, fstep.sgd(0.1)), both_sides(2)
        with falls_back():
            state = train(not_following(eager), data)
        assert_close(state, train(eager, data))


@pytest.mark.usefixtures("without_inductor")
class TestBeforeInductor:
    @pytest.mark.parametrize("check", [raising, asserting, raising_unless, raising_for_either])
    @pytest.mark.parametrize("microbatches", [1, 2])
    def test_each_spelling_of_a_check(self, check, microbatches):
        eager = fstep.make_step(mlp(), checked(check), full_chain(), microbatches=microbatches)
        step, data = fstep.compile(eager, donate=True, fullgraph=True), batches(2)
        state = train(step, data)
        before = snapshot(state)
        with pytest.raises((ValueError, AssertionError), match="a NaN in the input"):
            step(state, poisoned(data[0]))
        assert_same(state, before)
        assert_close(state, train(eager, data))

    def test_a_check_whose_error_the_loss_catches_takes_the_handlers_way(self):
        def loss(model, batch):
            with contextlib.suppress(ValueError):
                raising(batch["x"])
                return classify(model, batch)
            return classify(model, batch | {"x": batch["x"].nan_to_num()})

        eager = fstep.make_step(mlp(), loss, full_chain())
        data = [batch_of(), poisoned(batch_of()), batch_of()]
        assert_close(train(fstep.compile(eager, donate=True), data), train(eager, data))

    @pytest.mark.parametrize(
        ("model", "without", "reason"), [(mlp, [], "too small"), (deep, ["dynamo"], "is off")]
    )
    def test_eager_gradients_keep_a_compiled_update(self, model, without, reason):
        eager, data = fstep.make_step(model(), branching, full_chain()), both_sides()
        step = fstep.compile(eager, donate=True, without=["branches", *without])
        with falls_back():
            state = train(step, data)
        assert_close(state, train(eager, data))
        assert rungs(step) == {"step": "stage by stage", "grad": "eager", "update": "graph"}
        assert reason in repr(step.report())
        assert "if x[0, 0] > 0" in repr(step.report())

    def test_an_eager_update_keeps_compiled_gradients(self):
        def update(flow, opt_state):
            if flow.loss > 1:
                flow = flow.replace(grads={key: grad / 2 for key, grad in flow.grads.items()})
            return flow, opt_state

        halving = fstep.Transform("halving", lambda params, buffers: {}, update)
        eager = fstep.make_step(mlp(), classify, fstep.chain(halving, fstep.sgd(0.1)))
        step, data = not_following(eager, donate=True), batches()
        with falls_back():
            state = train(step, data)
        assert_close(state, train(eager, data))
        assert rungs(step) == {"step": "stage by stage", "grad": "graph", "update": "eager"}

    def test_each_kind_of_batch_has_a_rung_of_its_own(self):
        def loss(model, batch):
            return (branching if len(batch["x"]) == 5 else classify)(model, batch)

        step = not_following(fstep.make_step(mlp(), loss, full_chain()))
        with falls_back():
            train(step, [batch_of(6), batch_of(5), batch_of(6)])
        whole, broken = (row for row in step.report().rows if row.stage == "step")
        assert ("6, 4" in whole.batch, whole.rung) == (True, "graph")
        assert ("5, 4" in broken.batch, broken.rung) == (True, "stage by stage")

    def test_evaluation_takes_the_same_ladder(self):
        model, data = deep(), both_sides(2)
        state = fstep.make_step(model, branching, full_chain()).init()
        eager = fstep.make_eval_step(model, branching)
        step = not_following(eager)
        with falls_back():
            results = [step(state, batch) for batch in data]
        assert_close(results, [eager(state, batch) for batch in data])
        assert rungs(step) == {"step": "Dynamo"}

    def test_dynamo_gives_up_on_many_shapes_and_says_so(self, caplog):
        eager = fstep.make_step(deep(), branching, fstep.sgd(0.1))
        step, data = not_following(eager), [batch_of(size) for size in range(2, 16)]
        with falls_back(), caplog.at_level(logging.WARNING, "fstep"):
            state = train(step, data)
        assert_close(state, train(eager, data))
        assert caplog.text.count("runs eagerly from now on") == 1

    def test_a_mistake_in_a_transform_is_raised_before_anything_is_compiled(self):
        broken = fstep.Transform("broken", lambda params, buffers: {}, lambda flow, _: 1 / 0)
        eager = fstep.make_step(mlp(), classify, fstep.chain(broken, fstep.sgd(0.1)))
        step = fstep.compile(eager)
        with pytest.raises(ZeroDivisionError):
            train(step, batches(1))
        assert step.compilations == 0

    def test_the_report_before_the_first_call(self):
        step = fstep.compile(fstep.make_step(mlp(), classify, full_chain()))
        assert step.report().rows == []
        assert "not been called" in repr(step.report())


class Reading:
    def __call__(self, model, batch):
        return classify(model, batch) * batch["weights"].sum()


@pytest.mark.parametrize(
    ("loss_fn", "extra", "message"),
    [
        (Reading(), {"weights": np.ones(2)}, r"batch\['weights'\], a ndarray.*Turn it into"),
        (
            functools.partial(Reading()),
            {"weights": torch.ones(2).to_sparse()},
            r"batch\['weights'\] is a sparse.*, in a Reading\. Pass its parts",
        ),
        (lambda m, b: classify(m, b) * len(b["y"].unique()), {}, r"test_ladder\.py.*torch\.where"),
        (
            lambda m, b: (
                torch.cond(b["y"][0] > 0, torch.relu, lambda x: x[:1] * 2, (b["x"],)).sum()
                * classify(m, b)
            ),
            {},
            r"test_ladder\.py",
        ),
    ],
)
def test_a_fallback_says_what_where_and_the_fix(loss_fn, extra, message, without_inductor, capfd):
    step, data = fstep.make_step(mlp(), loss_fn, fstep.sgd()), [b | extra for b in batches(2)]
    with pytest.warns(fstep.FallbackWarning, match=message) as caught:
        state = train(fstep.compile(step), data)
    assert_close(state, train(step, data))
    assert not re.search(r"\n|0x", str(caught[0].message))
    assert not capfd.readouterr().err


def test_a_submodule_under_torch_compile_is_traced_through(without_inductor):
    step = fstep.make_step(
        mlp(torch.compile(nn.Linear(8, 8), backend="eager")), classify, fstep.sgd()
    )
    data = batches(2)
    with torch.compiler.set_stance("force_eager"):
        expected = train(step, data)
    assert_close(train(fstep.compile(step, fullgraph=True), data), expected)
