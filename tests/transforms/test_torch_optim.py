"""A run that moves between torch.optim and fstep equals one that stayed in torch."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import fstep
from tests.checkpoint.common import assert_same


class Model(nn.Module):
    """With buffers, a frozen weight, a tied one, and two that the loss reaches only at times."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
        self.body[3].weight = self.body[0].weight
        self.body[0].bias.requires_grad_(False)
        self.rare, self.late = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

    def forward(self, index):
        x = torch.randn(8, 3, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
        y = self.body(x) * (self.rare if index % 2 else 1) * (self.late if index > 6 else 1)
        return (y - x).square().mean()


def groups(model):
    body = {"params": model.body.parameters(), "weight_decay": 0.1}
    return [body, {"params": [model.late, model.rare], "lr": 0.03}, {"params": []}]


OPTIMIZERS = {
    "sgd": lambda m: SGD(m.parameters(), 0.1),
    "dampening": lambda m: SGD(m.parameters(), 0.1, momentum=0.9, dampening=0.5),
    "nesterov": lambda m: SGD(groups(m), 0.1, momentum=0.8, nesterov=True),
    "mixed momentum": lambda m: SGD([groups(m)[0], groups(m)[1] | {"momentum": 0.9}], 0.1),
    "adam": lambda m: Adam(groups(m), 0.01, betas=(0.8, 0.9), eps=1e-3, maximize=True),
    "amsgrad": lambda m: Adam(m.parameters(), 0.01, betas=(0.5, 0.5), amsgrad=True),
    "adamw": lambda m: AdamW(groups(m), torch.tensor(0.015625, dtype=torch.float64)),
    "fused": lambda m: AdamW(m.parameters(), 0.01, fused=True),
}


def new_model(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Model().double()


def train_in_torch(model, optimizer, indices, scheduler=None):
    for index in indices:
        optimizer.zero_grad()
        model(index).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def make_step(model, transform, **options):
    return fstep.make_step(model, lambda model, index: model(index), transform, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("moved_at", [0, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_in_and_out_again(kind, moved_at):
    reference, model, last = new_model(), new_model(), new_model(seed=1)
    staying, optimizer, final = (OPTIMIZERS[kind](m) for m in (reference, model, last))
    train_in_torch(model, optimizer, range(moved_at))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    step = make_step(model, fstep.import_optimizer(model, optimizer))
    state = fstep.import_run(model, optimizer, like=step.init(), step=moved_at)
    for index in range(moved_at, 6):
        state, _ = step(state, index)
    train_in_torch(reference, staying, range(6))
    assert_close(fstep.state_dict(model, state), reference.state_dict())
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before)

    train_in_torch(last, final, [7])  # Whatever it held is replaced.
    kept = fstep.tree.map(torch.clone, state)
    fstep.export_run(state, last, final)
    assert_close(final.state_dict()["state"], staying.state_dict()["state"])
    train_in_torch(last, final, range(6, 9))
    train_in_torch(reference, staying, range(6, 9))
    assert_close(last.state_dict(), reference.state_dict())
    assert_same(state, kept)


def test_a_parameter_that_torch_had_not_reached_starts_at_its_first_update():
    for kind in ("dampening", "adamw"):
        model = new_model()
        optimizer = OPTIMIZERS[kind](model)
        train_in_torch(model, optimizer, range(7))
        step = make_step(model, fstep.import_optimizer(model, optimizer))
        state, _ = step(fstep.import_run(model, optimizer, like=step.init(), step=7), 7)
        train_in_torch(model, optimizer, [7])
        assert_close(state.params["late"], model.late.detach())


@pytest.mark.parametrize(("theirs", "ours"), [(Adam, fstep.adam), (SGD, fstep.sgd)])
def test_a_schedule_goes_on_and_an_average_starts_from_the_weights(theirs, ours):
    model = new_model()
    optimizer = theirs(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (1 + count))
    with pytest.warns(UserWarning, match="A scheduler drives"):
        fstep.import_optimizer(model, optimizer)
    step = make_step(model, fstep.chain(ours(lambda n: 0.1 / (1 + n.double())), fstep.ema()))
    like = step.init()
    train_in_torch(model, optimizer, range(3), scheduler)

    state = fstep.import_run(model, optimizer, like=like, step=3 if theirs is SGD else None)
    assert (state.step, state.applied) == (3, 3)
    assert_close(fstep.state_dict(model, state, weights="ema"), model.state_dict())
    train_in_torch(model, optimizer, [3], scheduler)
    assert_close(fstep.state_dict(model, step(state, 3)[0]), model.state_dict())


def test_two_optimizers_over_one_state():
    model = new_model()
    body, gates = Adam(model.body.parameters()), AdamW([model.rare, model.late])
    train_in_torch(model, body, range(2))
    train_in_torch(model, gates, [7, 9, 11])
    first = make_step(model, fstep.adam(), freeze=["rare", "late"])
    state = make_step(model, fstep.adamw(), freeze="body.*").init(state=first.init())
    for optimizer in (body, gates):
        state = fstep.import_run(model, optimizer, like=state)
    assert (state.opt_state["adam"]["count"], state.opt_state["adamw"]["count"]) == (2, 3)
    assert_close(state.opt_state["adamw"]["exp_avg"]["rare"], gates.state[model.rare]["exp_avg"])


def test_half_precision_moments_are_widened_and_narrowed():
    model = nn.Linear(2, 1).bfloat16()
    optimizer = Adam(model.parameters())
    model(torch.ones(2).bfloat16()).backward()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    state = fstep.import_run(model, optimizer, like=make_step(model, fstep.adam()).init())
    assert state.opt_state["adam"]["exp_avg"]["weight"].dtype == torch.float32
    fstep.export_run(state, model, optimizer)
    assert_close(optimizer.state_dict()["state"], before)


@pytest.mark.parametrize(
    ("optimizer", "transform", "message"),
    [
        (lambda m: torch.optim.RMSprop(m.parameters()), fstep.adam(), "not a RMSprop"),
        (lambda m: Adam(new_model().parameters()), fstep.adam(), "that the model does not"),
        (lambda m: Adam(m.body.parameters()), fstep.adam(), "trains rare, and torch's does not"),
        (OPTIMIZERS["amsgrad"], fstep.adam(), "keeps exp_avg, exp_avg_sq, max_exp_avg_sq, but"),
        (OPTIMIZERS["adamw"], fstep.sgd(), r"the state's optimizer keeps \(none\)"),
        (OPTIMIZERS["sgd"], fstep.sgd(momentum=0.9), "optimizer keeps momentum_buffer"),
        (OPTIMIZERS["mixed momentum"], fstep.sgd(), "keeps momentum_buffer, but"),
        (OPTIMIZERS["adamw"], fstep.chain(fstep.adam(), fstep.adamw()), "Two optimizers"),
    ],
)
def test_sides_that_do_not_match_are_refused_untouched(optimizer, transform, message):
    model = new_model()
    state = make_step(new_model(seed=1), transform).init()
    with pytest.raises((TypeError, ValueError), match=message):
        fstep.import_run(model, optimizer(model), like=state, step=0)
    with pytest.raises((TypeError, ValueError), match=message):
        fstep.export_run(state, model, optimizer(model))
    assert_close(model.state_dict(), new_model().state_dict())


def test_other_mistakes():
    model = new_model()
    optimizer, like = Adam(model.parameters()), make_step(model, fstep.adam()).init()
    train_in_torch(model, optimizer, range(2))
    with pytest.raises(ValueError, match="step is 1, but the optimizer has made 2"):
        fstep.import_run(model, optimizer, like=like, step=1)
    with pytest.raises(TypeError, match="SGD does not count"):
        fstep.import_run(model, SGD(model.parameters()), like=like)
    with pytest.raises(ValueError, match="no place for the optimizer's moments of rare"):
        fstep.import_run(model, optimizer, like=make_step(model, fstep.adam(), freeze="r*").init())
    with pytest.raises(ValueError, match=r"rare is float64\[3\] in one and float32\[3\]"):
        fstep.import_run(model, optimizer, like=make_step(Model(), fstep.adam()).init())
    with pytest.raises(ValueError, match="no group selects rare, late"):
        make_step(model, fstep.import_optimizer(model, Adam(model.body.parameters())))
