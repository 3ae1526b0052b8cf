import copy
import pickle

import pytest
import torch
import torch.utils._pytree as torch_pytree
from torch import nn

import fstep
from tests.support import assert_close, assert_same, batch_of, classify, full_chain, mlp


@pytest.fixture
def step():
    return fstep.make_step(mlp(nn.BatchNorm1d(8)), classify, full_chain())


def test_a_state_and_its_mappings_are_immutable(step):
    state = step(step.init(), batch_of())[0]
    with pytest.raises(AttributeError, match="replace"):
        state.params = {}
    for mapping in (
        state.params,
        state.buffers,
        state.opt_state,
        state.opt_state["adamw"]["exp_avg"],
    ):
        with pytest.raises(TypeError, match="immutable"):
            mapping["new"] = torch.zeros(1)


def test_replace_takes_plain_dicts_in_any_order_and_numbers(step):
    state = step.init()
    doubled = {name: 2 * p for name, p in reversed(state.params.items())}
    new = state.replace(params=doubled, step=7, carry={"total": 1.5})
    doubled.clear()
    assert list(new.params) == list(state.params)
    assert_same(new.params, fstep.tree.map(lambda p: 2 * p, state.params))
    assert (new.step.item(), new.step.dtype, state.step.item()) == (7, torch.int64, 0)
    assert new.carry["total"].item() == 1.5


def test_replace_names_what_it_cannot_take(step):
    with pytest.raises(TypeError, match=r"no field 'parameters'.*params"):
        step.init().replace(parameters={})
    with pytest.raises(TypeError, match=r"state.carry\['name'\] is a str"):
        step.init().replace(carry={"name": "x"})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"step": 1.5}, ValueError, r"state.step must be a whole number, not 1.5.*//"),
        ({"rng": float("nan")}, ValueError, "state.rng must be a whole number"),
        ({"applied": torch.tensor(1.5)}, TypeError, r"state.applied .* not float32\[\]"),
        ({"skip_streak": None}, TypeError, "state.skip_streak must be a whole number, not None"),
        ({"step": True}, TypeError, "state.step must be a whole number"),
        ({"step": [1]}, TypeError, "state.step must be a whole number"),
        ({"step": torch.tensor([1])}, ValueError, r"one shape.*state.step int64\[1\]"),
        ({"opt_state": {"adamw": {"count": 0.5}}}, ValueError, r"\['adamw'\]\['count'\] must be"),
        ({"opt_state": None}, TypeError, "state.opt_state must be a dict"),
        ({"hypers": 0.1}, TypeError, r"state.hypers must be a dict.*state.hypers \| "),
        ({"hypers": {"lr": None}}, TypeError, "state.hypers must be a dict"),
        ({"params": [torch.ones(1)]}, TypeError, "state.params must be a dict"),
    ],
)
def test_replace_refuses_what_a_field_cannot_hold(step, changes, error, message):
    with pytest.raises(error, match=message):
        step.init().replace(**changes)


def test_replace_takes_whole_floats_and_a_carry_of_any_form(step):
    state = step.init().replace(step=6 / 2, carry=0).replace(carry=1.5)
    assert (state.step.item(), state.step.dtype, state.carry.item()) == (3, torch.int64, 1.5)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_misspelt_hyper_warns_at_the_users_line(compiles, without_inductor):
    state = fstep.make_step(mlp(), classify, fstep.sgd(fstep.hyper("lr", 0.1))).init()

    def change(state, rate):
        return state.replace(hypers=state.hypers | {"lrr": rate})

    with pytest.warns(UserWarning, match="no 'lrr', only 'lr'.*Did you mean 'lr'") as caught:
        new = (fstep.compile(change) if compiles else change)(state, torch.tensor(1.0))
    assert caught[0].filename == __file__
    assert new.hypers["lrr"] == 1


def test_replace_keeps_no_autograd_history():
    model = mlp()
    state = fstep.make_step(model, classify, fstep.sgd()).init()
    state = state.replace(params=dict(model.named_parameters()))
    assert not any(leaf.requires_grad for leaf in fstep.tree.leaves(state))


def test_init_copies_params_and_shares_frozen_ones():
    model = mlp()
    model[0].weight.requires_grad_(False)
    state = fstep.make_step(model, classify, fstep.sgd()).init()
    assert list(state.params) == ["0.bias", "2.weight", "2.bias"]
    assert state.frozen["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert state.params["0.bias"].data_ptr() != model[0].bias.data_ptr()


def test_optree_and_torch_see_the_same_leaves(step):
    state = step.init()
    leaves = fstep.tree.leaves(state)
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    assert list(map(id, leaves)) == list(map(id, torch_pytree.tree_leaves(state)))
    assert ("opt_state", "adamw", "exp_avg", "0.weight") in fstep.tree.paths(state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_goes_on_like_the_original(step, duplicate):
    state, batch = step(step.init(), batch_of())[0], batch_of()
    twin = duplicate(state)
    assert twin.params["0.bias"].data_ptr() != state.params["0.bias"].data_ptr()
    assert_same(step(twin, batch), step(state, batch))


def test_repr_is_a_short_table(step):
    lines = repr(step.init()).splitlines()
    assert len(lines) < 12
    assert lines[1].split() == "params 6 tensors, 83 values, float64 on cpu".split()  # noqa: SIM905


def test_vmap_takes_a_state_as_it_is(step):
    states, batch = [step.init(), step(step.init(), batch_of())[0]], batch_of()
    stacked = fstep.tree.map(lambda *leaves: torch.stack(leaves), *states)
    after = torch.func.vmap(step, in_dims=(0, None))(stacked, batch)
    for member, state in enumerate(states):
        own = fstep.tree.map(lambda leaf, i=member: leaf[i], after)
        assert_close(own, step(state, batch), 1e-7)


def test_grad_through_steps_matches_finite_differences():
    transform = fstep.chain(fstep.clip_by_global_norm(0.1), fstep.adam(fstep.hyper("lr", 0.1)))
    step = fstep.make_step(mlp(), classify, transform)
    state, batch = step.init(), batch_of()
    batch["x"][:, 0] = 0  # Some gradient entries are then exactly 0.

    def final_loss(lr):
        current = state.replace(hypers={"lr": lr})
        for _ in range(3):
            current, metrics = step(current, batch)
        return metrics["loss"]

    lr = state.hypers["lr"]
    expected = (final_loss(lr + 1e-6) - final_loss(lr - 1e-6)) / 2e-6
    assert_close(torch.func.grad(final_loss)(lr), expected, 1e-6)
