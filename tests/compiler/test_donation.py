import pytest
import torch
from torch import nn

import fstep
from tests.support import (
    assert_close,
    assert_refused,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    poisoned,
    snapshot,
    train,
)

FAILS = []


@torch.library.custom_op("fstep_tests::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    if FAILS:
        raise FAILS.pop()
    return x.clone()


fragile.register_fake(torch.empty_like)


def loss(model, batch, *, state):
    hidden = model[0](batch["x"])
    hidden.register_hook(fragile)  # The last thing that the backward pass does.
    value = nn.functional.cross_entropy(model[1:](hidden), batch["y"])
    aux = {
        "step": state.step,
        "bias": fstep.Output(state.params["0.bias"]),
        "y": fstep.Output(batch["y"]),
    }
    return value, aux | {"carry": {"a": state.carry["b"], "b": state.carry["a"], "loss": value}}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.2))
    model[1].weight.requires_grad_(False)
    return model


@pytest.fixture(scope="module")
def eager(model):
    optimizer = fstep.sgd(fstep.hyper("lr", 0.1), momentum=0.9)
    transform = fstep.chain(fstep.skip_nonfinite(), optimizer, fstep.ema(0.5))
    return fstep.make_step(model, loss, transform, carry={"a": 1.0, "b": 2.0, "loss": 0.0})


@pytest.fixture(scope="module")
def step(eager):
    return fstep.compile(eager, donate=True, fullgraph=True)


def test_the_new_state_is_in_the_old_ones_memory(step):
    state = step.init()
    addresses = [leaf.data_ptr() for leaf in fstep.tree.leaves(state)]
    assert [
        leaf.data_ptr() for leaf in fstep.tree.leaves(train(step, batches(), state))
    ] == addresses


def test_it_equals_eager_and_metrics_stay_valid(step, eager):
    runs = []
    data = [*batches(2), poisoned(batch_of()), *batches(2)]
    for function in (step, eager):
        state, history = function.init(), []
        for batch in data:
            state, metrics = function(state, batch)
            history.append(metrics)
        runs.append((state, history))
    assert_close(*runs)


def test_a_compiled_call_is_pure_and_all_or_nothing(step, model):
    batch, state = batch_of(), train(step, batches(1))
    before = snapshot((batch, dict(model.state_dict()), torch.get_rng_state()))
    first = step(snapshot(state), batch)
    assert_same((batch, dict(model.state_dict()), torch.get_rng_state()), before)
    torch.rand(1)
    assert_same(step(snapshot(state), batch), first)
    assert_refused(step(snapshot(state), poisoned(batch))[0], state)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_donated_state_and_all_that_shares_its_leaves_raise(step, eager, model, steps_before):
    state = train(step, batches(steps_before))
    sibling, weight = state.replace(hypers={"lr": 0.5}), state.params["0.weight"]
    step(state, batch_of())
    uses = [lambda: state.params, lambda: weight + 1, lambda: fstep.state_dict(model, sibling)]
    uses += [lambda f=f, s=s: f(s, batch_of()) for f in (step, eager) for s in (state, sibling)]
    for use in uses:
        with pytest.raises(fstep.DonatedError, match=r"donated.*torch\.clone"):
            use()
    assert repr(state) == "TrainState(donated)"


def test_memory_that_others_refer_to_is_not_overwritten(step, model):
    state = train(step, batches(1))
    kept = [
        state.params["0.weight"].detach(),
        state.params["0.bias"].numpy(),
        state.params["4.weight"][0],
    ]
    kept += fstep.state_dict(model, state).values()
    before = [torch.as_tensor(value).clone() for value in kept]
    train(step, batches(), state)
    assert_same([torch.as_tensor(value) for value in kept], before)


def test_a_modules_parameters_in_the_state_survive(step, model):
    own = {name: p for name, p in model.named_parameters() if p.requires_grad}
    before = snapshot(dict(model.state_dict()))
    train(step, batches(), step.init().replace(params=own))
    assert_same(dict(model.state_dict()), before)


def test_one_tensor_in_two_slots(step, eager):
    def aliased():
        state = eager.init()
        average = state.opt_state["ema"] | {"params": state.params}
        return state.replace(opt_state=state.opt_state | {"ema": average})

    data = batches()
    assert_close(train(step, data, aliased()), train(eager, data, aliased()))


def test_a_changed_hyper_compiles_nothing(step):
    state = train(step, batches(1))
    compilations = step.compilations
    assert step(state.replace(hypers={"lr": 0.7}), batch_of())[1]["lr"] == 0.7
    assert step.compilations == compilations


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_nothing_is_written_before_the_gradients_exist(error):
    step = fstep.make_step(mlp(), loss, fstep.sgd(0.1), carry={"a": 1.0, "b": 2.0, "loss": 0.0})
    step = fstep.compile(step, donate=True, fullgraph=True)
    state = train(step, batches(1))
    before = snapshot(state)
    FAILS.append(error)
    with pytest.raises(error):
        step(state, batch_of())
    assert_same(state, before)


def test_without_donation_the_old_state_stays(eager):
    step, data = fstep.compile(eager, fullgraph=True), batches()
    first = step.init()
    assert_close(train(step, data, first), train(eager, data))
    assert_same(first, eager.init())
    assert step.compilations == 1


def test_evaluation_donates_nothing(step, model, without_inductor):
    state = train(step, batches(1))
    fstep.compile(fstep.make_eval_step(model, classify), donate=True)(state, batch_of())
    assert train(step, batches(1), state).step == 2
