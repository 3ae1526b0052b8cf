"""Python's branches on a tensor: a graph for each path, and plain PyTorch's results on all."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests import zoo
from tests.support import (
    assert_matches,
    assert_same,
    batch_of,
    classify,
    mlp,
    poisoned,
    snapshot,
    torch_train,
    train,
)

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}


def with_corners(*values):
    return [poisoned(batch_of(), value) for value in values]


def compiled(loss_fn, model, **options):
    """Unchecked, so that nothing stands between a fault and the test."""
    step = fstep.make_step(model, loss_fn, fstep.sgd(**SGD))
    return fstep.compile(step, **{"donate": True, "fullgraph": True, "verify": False} | options)


def check(loss_fn, data, model=None, **options):
    model = model or mlp()
    step = compiled(loss_fn, model, **options)
    reference = torch_train(model, loss_fn, data, lambda m: torch.optim.SGD(m.parameters(), **SGD))
    assert_matches(model, train(step, data), reference)
    return step


def scaled_if(condition):
    return lambda model, batch: classify(model, batch) * (2 if condition(batch["x"]) else 1)


def test_real_kernels_survive_the_data_that_a_branch_keeps_from_them():
    def loss(model, batch):
        count = (batch["x"][:1, 0] > 0).sum()
        if count.item() > 0:
            return classify(model, batch) + (batch["y"] // count).sum() * model[0].bias.sum()
        return -classify(model, batch)

    step = check(loss, with_corners(1, -1, 1))
    assert step.compilations == 2
    assert step.report().rows[0].backend in ("CPU replay", "Inductor")


@pytest.mark.usefixtures("without_inductor")
class TestBeforeInductor:
    def test_each_side_has_its_own_draws_buffers_and_unused_weights(self, caplog):
        def forward(m, x):
            x = F.dropout(x, 0.1) + x
            return F.dropout(m.b(m.norm(m.a(x))), 0.2) if x[0, 0] > 0 else m.other(F.dropout(x))

        model, *_ = zoo.two_layers(forward, other=nn.Linear(4, 3), norm=nn.BatchNorm1d(8))
        with caplog.at_level(logging.WARNING, "fstep"):
            step = check(classify, with_corners(1, -1, -1, 1, -1), model, verify=True)
        assert step.compilations == 2
        assert caplog.text.count("has gone another way") == 1
        assert "The graph checks" in repr(step.report())

    @pytest.mark.parametrize(
        "condition",
        [
            lambda x: x[0, :1].relu(),
            lambda x: torch.equal(x[0, 0], x[0, 0].abs()) and torch.allclose(x, x + 1e-9),
            lambda x: not 2 * x[0, 0].item() + 1 > x.shape[0] / 6,  # A NaN is not greater.
            lambda x: x[:1, 0][x[:1, 0] > 0].shape[0] == 1,
        ],
    )
    def test_each_kind_of_condition(self, condition):
        def loss(model, batch):
            value = classify(model, batch | {"x": batch["x"].nan_to_num()})
            return value * (2 if condition(batch["x"]) else 1)

        assert check(loss, with_corners(1, -1, torch.nan, 2)).compilations == 2

    def test_a_condition_sees_writes_through_a_view_up_to_its_time(self):
        def loss(model, batch):
            flags = torch.zeros(2)
            flags[:1].add_(batch["x"][0, 0])
            number = flags[0].item()
            flags.neg_()
            return classify(model, batch) * (2 if number > 0 else 1) * (3 if flags[0] > 0 else 1)

        assert check(loss, with_corners(1, -1, 1)).compilations == 2

    def test_a_wrong_guess_leaves_no_write_and_no_error_behind(self):
        calls = torch.zeros(1)

        def loss(model, batch):
            calls[0].add_(1)
            corner, value = batch["x"][:1, :1], classify(model, batch)
            value = value * torch.linalg.cholesky(corner).sum() if corner > 0 else value
            return value if calls.item() % 3 == batch["call"].item() else -value

        data = [b | {"call": torch.tensor(i % 3)} for i, b in enumerate(with_corners(1, -1, 2), 1)]
        assert check(loss, data).compilations == 2
        assert calls == 2 * 3  # In torch's loop and in fstep's.

    def test_an_error_on_the_right_path_is_eager_codes_and_costs_no_graph(self):
        def loss(model, batch):
            root = torch.linalg.cholesky(batch["x"][:1, :1]).sum()
            return root * scaled_if(lambda x: x.isfinite().all())(model, batch)

        step, (sound, unsound) = compiled(loss, mlp()), with_corners(1, -1)
        before = snapshot(state := train(step, [sound]))
        with pytest.raises(torch.linalg.LinAlgError):
            step(state, unsound)
        with pytest.raises(IndexError, match="out of bounds"):
            step(state, sound | {"y": sound["y"] + 3})
        assert_same(state, before)
        train(step, [sound], state)
        assert step.compilations == 1

    def test_a_branch_on_the_weights_and_on_a_draw(self):
        def loss(model, batch):
            logits = model(batch["x"])
            logits = logits.flip(1) if torch.rand(()) < 0.5 else logits
            assert logits.isfinite().all()
            return F.cross_entropy(logits, batch["y"])

        assert check(loss, with_corners(*range(6))).compilations == 2

    def test_symbolic_sizes(self):
        data = [poisoned(batch_of(n), x) for n, x in [(3, 1), (4, 1), (5, 4.5), (6, 7), (8, 7)]]
        step = check(scaled_if(lambda x: x[0, 0].item() > x.shape[0]), data, dynamic=True)
        assert step.compilations == 2

    def test_constants_need_no_check_and_a_closed_over_number_gets_one(self):
        count = torch.tensor([2])

        def loss(model, batch):
            assert torch.arange(len(batch["x"])).max() < 9
            return sum(classify(model, batch) * i for i in range(count.item()))

        model, data = mlp(), [batch_of()]
        eager, step = fstep.make_step(model, loss, fstep.sgd(**SGD)), compiled(loss, model)
        for number in (2, 3, 2):
            count.fill_(number)
            torch.testing.assert_close(*(dict(train(f, data).params) for f in (step, eager)))
        assert (step.compilations, len(step.report().rows[0].assertions)) == (2, 1)

    def test_a_branch_that_keeps_changing_goes_down_the_ladder(self, caplog):
        def loss(model, batch):
            scale = 1
            while scale < batch["x"][0, 0]:
                scale += 1
            return classify(model, batch) / scale

        with (
            pytest.warns(fstep.FallbackWarning, match="keeps changing.*while scale <") as caught,
            caplog.at_level(logging.WARNING, "fstep"),
        ):
            step = check(loss, with_corners(1, 2, 3, 4, 5, 1, 6), fullgraph=False)
        assert (len(caught), step.compilations) == (1, 4 + 1)  # The last is the update's.
        assert caplog.text.count("resumed run may therefore differ") == 1

    def test_layer_drop_goes_down_the_ladder_before_any_graph(self):
        def loss(model, batch):
            return classify(model, batch) * sum(2**i for i in range(-6, 0) if torch.rand(()) > 0.2)

        with pytest.warns(fstep.FallbackWarning, match="keeps changing.*torch.rand"):
            assert check(loss, with_corners(1, 2), fullgraph=False).compilations == 1

    def test_an_unverified_graph_is_checked_on_a_batch_of_its_own_path(self):
        step, data = compiled(scaled_if(lambda x: x[0, 0] > 0), mlp()), with_corners(1, -1)
        assert all(fstep.verify(step, step.init(), batch) for batch in data)
