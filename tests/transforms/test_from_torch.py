"""`from_torch` against the same class in a plain loop."""

import gc

import pytest
import torch
from torch import nn, optim

import fstep
from fstep.testing import check_transform
from fstep.transforms.from_torch import custom_op
from tests.support import (
    assert_close,
    assert_matches,
    assert_same,
    batches,
    classify,
    mlp,
    torch_train,
    train,
)
from tests.transforms import foreign_optimizers as foreign

TRACED = [
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.AdamW, {}),
    (optim.Adadelta, {}),
    (optim.Adagrad, {"initial_accumulator_value": 0.2}),
    (optim.Adamax, {}),
    (optim.NAdam, {}),
    (optim.RMSprop, {"centered": True}),
    (optim.Rprop, {}),
    (foreign.ThroughData, {}),
    (foreign.Subclass, {}),
]
UNTRACED = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.ASGD, {"t0": 3}),
    (optim.RAdam, {}),
    (optim.Adafactor, {}),
    (foreign.Bookkeeper, {}),
    (foreign.Wrapper, {}),
]


def late_problem():
    """A parameter that the loss first reaches in the third call."""
    model = nn.ParameterDict({"w": torch.randn(2, 3).double(), "s": torch.ones(()).double()})
    return model, lambda m, n: (m["w"] * (n + 1) / 4 * (m["s"] if n % 3 == 2 else 1)).sin().sum()


def plain(cls, options, model, loss, data, **hooks):
    return torch_train(model, loss, data, lambda m: cls([*m.parameters()], **options), **hooks)


def twice(state):
    return fstep.tree.map(lambda leaf: torch.stack([leaf, leaf]), state)


@pytest.mark.parametrize(("cls", "options"), [*TRACED, *UNTRACED])
def test_it_equals_the_class_to_the_bit_and_to_rounding_under_vmap(cls, options):
    model, loss = late_problem()
    step = fstep.make_step(model, loss, fstep.from_torch(cls, **options))
    state = train(step, range(8))
    assert_matches(model, state, plain(cls, options, model, loss, range(8)), 0)
    both = train(torch.func.vmap(step, in_dims=(0, None)), range(8), twice(step.init()))
    assert_close(both.params, twice(state.params))


def test_muon_and_sparse_adam():
    model, data = nn.Embedding(5, 3).double(), [torch.tensor([n % 5, 1]) for n in range(6)]

    def loss(m, rows):
        return m(rows).sin().sum()

    def sparsify(m):
        m.weight.grad = m.weight.grad.to_sparse(1)

    for cls, before in [(optim.Muon, None), (optim.SparseAdam, sparsify)]:
        state = train(fstep.make_step(model, loss, fstep.from_torch(cls)), data)
        assert_matches(model, state, plain(cls, {}, model, loss, data, before=before), 0)


def check_briefly(cls):
    transform = fstep.from_torch(cls, lr=fstep.hyper("lr", 0.01))
    check_transform(transform, model=nn.Linear(4, 3).double(), loss_fn=classify, batches=batches(3))


@pytest.mark.parametrize("cls", [optim.Adam, foreign.ThroughData])
def test_the_contract_without_a_warning(cls, without_inductor):
    check_briefly(cls)


@pytest.mark.parametrize("cls", [optim.RAdam, foreign.Bookkeeper, foreign.Aliasing])
def test_the_contract_with_one_warning(cls, without_inductor):
    with pytest.warns(fstep.FallbackWarning, match=f"{cls.__name__} cannot be traced") as caught:
        check_briefly(cls)
    assert len(caught) == 1


def test_real_kernels_around_a_traced_and_an_opaque_class():
    model, data = nn.Linear(4, 3).double(), batches(7)
    transform = fstep.partition(
        weight=("weight", fstep.from_torch(foreign.Bookkeeper)),
        bias=("bias", fstep.from_torch(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3)),
    )
    step = fstep.make_step(model, classify, transform)
    compiled = fstep.compile(step, donate=True, fullgraph=True)
    with pytest.warns(UserWarning, match="Bookkeeper cannot be traced"):
        state = train(compiled, data)
    assert_close(state, train(step, data))
    assert compiled.compilations == 1


def test_plain_torch_compile():
    model, data = nn.Linear(4, 3).double(), batches(3)
    step = fstep.make_step(model, classify, fstep.from_torch(optim.Adam))
    with pytest.warns(UserWarning, match="where fstep.compile can"):
        state = train(torch.compile(step, backend="eager"), data, step.init())
    assert_close(state, train(step, data))


def test_an_optimizers_own_noise_is_new_at_each_call_and_repeats():
    step = fstep.make_step(
        {"w": torch.zeros(3)}, lambda m, _: 0 * m["w"].sum(), fstep.from_torch(foreign.Noisy)
    )
    before = torch.get_rng_state()
    one, two = train(step, [None]), train(step, [None] * 2)
    assert_same(train(step, [None] * 2), two)
    assert not torch.allclose(two.params["w"], 2 * one.params["w"])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("lr", "moved"), [(1.0, 1.75), (lambda count: count + 1.0, 6)])
def test_a_class_may_change_its_own_rate_unless_a_schedule_sets_it(lr, moved):
    transform = fstep.from_torch(foreign.SelfDecaying, lr=lr)
    step = fstep.make_step({"w": torch.zeros(())}, lambda m, _: -m["w"], transform)
    assert train(step, range(3)).params["w"] == moved


def test_a_hyper_reaches_a_wrapped_optimizer():
    model, loss = late_problem()
    step = fstep.make_step(model, loss, fstep.from_torch(foreign.Wrapper, lr=fstep.hyper("lr", 1)))
    state = train(step, range(4), step.init().replace(hypers={"lr": 0.2}))
    assert_matches(model, state, plain(foreign.Wrapper, {"lr": 0.2}, model, loss, range(4)), 0)


def test_schedules_are_written_into_the_groups():
    model, data = mlp(), batches(8)
    rate, beta = fstep.warmup_cosine(0.1, warmup_steps=2, total_steps=9), fstep.hyper("beta", 0.5)
    transform = fstep.from_torch(optim.Adam, lr=rate, betas=(beta, lambda n: 0.9 + n.double() / 99))
    expected = fstep.adam(rate, betas=(0.7, lambda n: 0.9 + n.double() / 99))
    step = fstep.make_step(model, classify, transform)
    state = train(step, data, step.init().replace(hypers={"beta": 0.7}))
    assert_close(state.params, train(step.replace(transform=expected), data).params)
    assert step(state, data[0])[1]["lr"] == rate(8)


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam, optim.RMSprop, foreign.ThroughData])
def test_meta_gradients_match_finite_differences_where_a_gradient_is_zero(cls):
    model = {"w": torch.randn(2, 3).double()}
    transform = fstep.from_torch(cls, lr=fstep.hyper("lr", 0.05))
    step = fstep.make_step(model, lambda m, n: (m["w"][0] * n).sin().sum(), transform)

    def outcome(x):
        state = step.init().replace(hypers={"lr": x / 20}, params={"w": model["w"] * x})
        return train(step, [1, 2, 3], state).params["w"].square().sum()

    one = torch.ones((), dtype=torch.float64)
    expected = (outcome(one + 1e-6) - outcome(one - 1e-6)) / 2e-6
    assert_close(torch.func.grad(outcome)(one), expected, 1e-6)
    assert_close(torch.func.jvp(outcome, (one,), (one,))[1], expected, 1e-6)


def test_differentiating_through_an_untraceable_class_is_refused():
    step = fstep.make_step(
        {"w": torch.ones(())}, lambda m, x: m["w"] * x, fstep.from_torch(optim.RAdam)
    )
    state = step.init()

    def outcome(x):
        return step(state, x)[0].params["w"]

    one = torch.ones(())
    for derive in (
        lambda: torch.func.grad(outcome)(one),
        lambda: torch.func.grad(lambda xs: torch.func.vmap(outcome)(xs).sum())(torch.ones(2)),
        lambda: torch.func.jvp(outcome, (one,), (one,)),
    ):
        with pytest.raises(RuntimeError, match="Cannot differentiate through RAdam"):
            derive()


def test_a_large_model_is_tried_in_small_but_keeps_its_shapes():
    model = {"w": torch.empty(1100, 1000, device="meta")}
    for cls, slot, shape in [
        (optim.Adam, "exp_avg", (1100, 1000)),
        (optim.Adafactor, "row_var", (1100, 1)),
    ]:
        step = fstep.make_step(model, lambda m, _: m["w"].sum(), fstep.from_torch(cls, name="it"))
        assert train(step, [None]).opt_state["it"]["state"]["w"][slot].shape == shape


def test_the_operations_name_depends_on_the_class_and_its_options_only():
    def name(**options):
        gc.collect()
        before = set(custom_op._KNOWN)
        step = fstep.make_step(mlp(), classify, fstep.from_torch(foreign.Bookkeeper, **options))
        (made,) = set(custom_op._KNOWN) - before
        del step
        return made

    assert name(lr=lambda n: 0.1) == name(lr=lambda n: 0.1) != name(lr=0.2)


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (optim.LBFGS, {}, "LBFGS needs a closure"),
        (foreign.LineSearch, {}, "LineSearch needs a closure"),
        (optim.SGD([torch.ones(1)]), {}, "not an instance"),
        (fstep.adam, {}, "takes a subclass"),
        (optim.Adam, {"lr": -1}, "Invalid learning rate"),
        (optim.Adam, {"rate": 1}, "unexpected keyword argument 'rate'"),
        (foreign.OwnRate, {"lr": fstep.hyper("lr", 0.1)}, "ignores the lr in its param_groups"),
        (optim.SGD, {"lr": fstep.layerwise_decay(1, decay=1, layers=["*"])}, "fstep.partition"),
        (foreign.Growing, {}, "history.1.* after some updates only"),
        (foreign.LateState, {}, "average after some updates only"),
        (foreign.Windowed, {}, "window is a deque"),
        (foreign.Secretive, {}, "depend on more than its state"),
    ],
)
def test_what_cannot_be_pure_is_refused(cls, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(fstep.make_step(mlp(), classify, fstep.from_torch(cls, **options)), batches(7))
