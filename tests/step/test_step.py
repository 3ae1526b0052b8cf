import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests import zoo
from tests.support import (
    assert_close,
    assert_matches,
    assert_same,
    batch_of,
    batches,
    classify,
    full_chain,
    mlp,
    torch_train,
    train,
)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_metrics_are_flat_and_a_mean_stays_a_mean():
    def loss(model, batch):
        total = F.cross_entropy(model(batch["x"]), batch["y"], reduction="sum")
        return fstep.Mean(total=total, count=6), {"number": 3, "out": fstep.Output(batch["y"])}

    model, batch = mlp(), batch_of()
    step = fstep.make_step(model, loss, full_chain())
    metrics = step(step.init(), batch)[1]
    reported = {"skipped/skip_nonfinite", "grad_norm", "lr"}
    assert set(metrics) == {"loss", "examples", "skipped", "number", "out"} | reported
    assert isinstance(metrics["loss"], fstep.Mean)
    assert float(metrics["loss"]) == pytest.approx(classify(model, batch).item())
    assert (metrics["examples"], metrics["skipped"], metrics["number"]) == (6, False, 3)


@pytest.mark.parametrize("name", ["first", "loss"])
def test_named_losses_are_summed_unless_one_is_called_loss(name):
    def losses(model, batch):
        return {name: classify(model, batch), "size": model(batch["x"]).square().mean()}

    model, data = mlp(), batches()
    plain = classify if name == "loss" else lambda m, b: sum(losses(m, b).values())
    step = fstep.make_step(model, losses, fstep.sgd(0.1))
    assert_matches(model, train(step, data), torch_train(model, plain, data, sgd))
    metrics = step(step.init(), data[0])[1]
    assert_close(metrics["loss"], plain(model, data[0]).detach())
    assert {f"loss/{name}", "loss/size"} < set(metrics)


def test_the_loss_gets_the_state_with_differentiable_weights():
    def loss(model, batch, *, state):
        return state.params["w"].square().sum() * (state.step + 1)

    step = fstep.make_step({"w": torch.ones(1)}, loss, fstep.sgd(0.125))
    assert train(step, [None] * 2).params["w"] == 0.75 * 0.5


def test_a_carry_is_truncated_backpropagation():
    def loss(model, batch, *, state):
        outputs, carry = model(batch, state.carry)
        return outputs.square().mean(), {"carry": carry}

    model, data, held = nn.LSTM(2, 3).double(), torch.randn(4, 5, 6, 2).double(), [None]

    def plain(m, batch):
        outputs, carry = m(batch, held[0])
        held[0] = tuple(part.detach() for part in carry)
        return outputs.square().mean()

    state = train(fstep.make_step(model, loss, fstep.sgd(0.1)), data)
    assert_matches(model, state, torch_train(model, plain, data, sgd))
    assert_close(state.carry, held[0])


def test_a_frozen_parameter_has_no_gradient_decay_state_or_share_of_the_norm():
    model, data = mlp(), batches()
    state = train(fstep.make_step(model, classify, full_chain(), freeze="0.*"), data)
    model[0].requires_grad_(False)
    expected = train(fstep.make_step(model, classify, full_chain()), data)
    assert_same(
        (dict(state.params), state.opt_state),
        ({**expected.params, **expected.frozen}, expected.opt_state),
    )


@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda old, new: setattr(old, "data", new)])
def test_a_momentum_encoder_works_with_freeze_and_is_refused_without(write):
    def forward(m, x):
        with torch.no_grad():
            write(m.key.weight, m.key.weight.lerp(m.a.weight, 0.5))
        return m.b(m.a(x) * m.key(x).detach())

    (model, loss, _), data = zoo.two_layers(forward, key=nn.Linear(4, 8)), batches()
    state = train(fstep.make_step(model, loss, fstep.sgd(0.1), freeze="key.*"), data)
    assert_matches(model, state, torch_train(model, loss, data, sgd))
    model.key.requires_grad_(False)
    with pytest.raises(ValueError, match=r"wrote into key\.weight.*freeze="):
        train(fstep.make_step(model, loss, fstep.sgd(0.1)), data)


def test_two_steps_share_one_state():
    model, data = mlp(), batches(2)
    first = fstep.make_step(model, classify, fstep.adam(0.1, name="first"), freeze="2.*")
    second = fstep.make_step(model, classify, fstep.adam(0.1, name="second"), freeze="0.*")
    state = second.init(state=train(first, data))
    after = train(second, data, state)
    assert_same(after.opt_state["first"], state.opt_state["first"])
    assert_same(after.params["0.weight"], state.params["0.weight"])
    assert after.opt_state["second"]["count"] == 2
    with pytest.raises(ValueError, match=r"opt_state\['first'\].*name of its own"):
        second.replace(transform=fstep.adam(name="first")).init(state=state)


def test_a_second_phase_can_unfreeze():
    model = mlp()
    model[0].requires_grad_(False)
    state = train(fstep.make_step(model, classify, fstep.sgd(0.1)), batches())
    before = model[0].weight.clone()
    second = fstep.make_step(model.requires_grad_(), classify, fstep.adam(0.1))
    state = train(second, batches(), second.init(state=state))
    assert not state.frozen
    assert not torch.equal(state.params["0.weight"], before)
    assert torch.equal(model[0].weight, before)


def test_submodules_keep_the_modes_they_had():
    model = mlp(nn.BatchNorm1d(8).eval(), nn.BatchNorm1d(8))
    step = fstep.make_step(model, classify, fstep.sgd())
    model[1].train(), model[2].eval()
    buffers = train(step, batches()).buffers
    assert (buffers["1.num_batches_tracked"], buffers["2.num_batches_tracked"]) == (0, 4)


def test_a_parameters_gradient_hook_applies():
    model = mlp()
    model[0].weight.register_hook(torch.zeros_like)
    state = train(fstep.make_step(model, classify, fstep.sgd(1)), batches())
    assert torch.equal(state.params["0.weight"], model[0].weight)


def test_a_closed_over_teacher_gets_no_gradient():
    teacher = mlp()
    student, _, _ = zoo.reentrant_checkpointing()
    train(
        fstep.make_step(student, lambda m, b: F.mse_loss(m(b["x"]), teacher(b["x"])), fstep.sgd()),
        batches(),
    )
    assert all(p.grad is None for p in teacher.parameters())


def test_a_pytree_is_a_model():
    model = {"layers": [{"w": torch.ones(2)}], "table": torch.arange(2)}
    step = fstep.make_step(model, lambda m, x: m["layers"][0]["w"][m["table"]] @ x, fstep.sgd(1))
    state = train(step, [torch.tensor([1.0, 2.0])])
    assert state.params["layers.0.w"].tolist() == [0, -1]
    with fstep.bind(model, state) as bound:
        assert bound["layers"][0]["w"].tolist() == [0, -1]


@pytest.mark.parametrize("weights", ["params", "ema"])
def test_evaluation_state_dict_and_bind_agree(weights):
    shared = nn.Linear(8, 8)
    model, batch = mlp(shared, nn.BatchNorm1d(8), nn.Dropout(), shared), batch_of()
    state = train(fstep.make_step(model, classify, full_chain()), batches())
    loaded, own = copy.deepcopy(model).eval(), copy.deepcopy(dict(model.state_dict()))
    loaded.load_state_dict(fstep.state_dict(model, state, weights=weights), strict=True)
    source = state.params if weights == "params" else state.opt_state["ema"]["params"]
    assert_same({k: p.detach() for k, p in loaded.named_parameters()}, source)

    expected = classify(loaded, batch).detach()
    assert_close(
        fstep.make_eval_step(model, classify, weights=weights)(state, batch)["loss"], expected
    )
    with fstep.bind(model, state, weights=weights):
        assert_close(classify(model.eval(), batch), expected)
        classify(model.train(), batch)
    assert_same(dict(model.state_dict()), own)
    assert model.training
    assert state.buffers["2.num_batches_tracked"] == 4


def test_evaluation_needs_no_loss_and_draws_by_its_seed():
    model = mlp()
    eval_step = fstep.make_eval_step(model, lambda m, b: (None, {"draw": torch.rand(())}))
    state = fstep.make_step(model, classify, fstep.sgd()).init()
    first, again, other = (eval_step(state, None, seed=seed) for seed in (0, 0, 1))
    assert set(first) == {"draw", "examples"}
    assert first["draw"] == again["draw"] != other["draw"]


def test_averages_inside_a_partition_are_found():
    model = mlp()
    groups = {
        k: (s, fstep.chain(fstep.sgd(1), fstep.ema(1.0))) for k, s in [("a", "0.*"), ("b", "*")]
    }
    state = train(fstep.make_step(model, classify, fstep.partition(**groups)), batches())
    assert_same(dict(fstep.state_dict(model, state, weights="ema")), dict(model.state_dict()))
