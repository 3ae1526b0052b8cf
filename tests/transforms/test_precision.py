"""Half-precision weights keep their small updates, or the user is told."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

import fstep
from fstep.testing import check_transform
from tests.support import assert_close, assert_refused, assert_same, train

HALVES = [torch.bfloat16, torch.float16]
WRAPPERS = [fstep.master_weights, fstep.stochastic_rounding]

pytestmark = pytest.mark.filterwarnings("error:Weights in half precision")


def slope(model, x):
    """The gradient of each weight is `x`, wherever the weights are."""
    return sum((p.float() * x).sum() for p in model.values())


def step_of(transform, start):
    return fstep.make_step({"w": start}, slope, transform)


def routed(step, route):
    return step if route == "eager" else fstep.compile(step, donate=True, fullgraph=True)


def with_torch(start, grads, optimizer=torch.optim.AdamW, **options):
    """An fp32 copy after these gradients."""
    master = start.float().requires_grad_()
    optimizer = optimizer([master], **options)
    for g in grads:
        master.grad = g.float().expand_as(master).clone()
        optimizer.step()
    return master.detach()


@pytest.fixture(params=["eager", "compiled"])
def route(request, without_inductor):
    return request.param


@pytest.mark.parametrize("compiles", [False, True])
def test_small_updates_add_up(compiles):
    """One graph for Inductor has both wrappers and both dtypes. It must keep every rounding."""
    model = {f"{k}{t}": torch.ones(4099, dtype=t) for k in ("copied", "drawn") for t in HALVES}
    transform = fstep.partition(
        copied=("copied*", fstep.master_weights(fstep.adamw(1e-3))),
        drawn=("drawn*", fstep.stochastic_rounding(fstep.adamw(1e-3))),
    )
    step, data = fstep.make_step(model, slope, transform), [torch.ones(())] * 200
    state = train(fstep.compile(step, donate=True, fullgraph=True) if compiles else step, data)
    expected = with_torch(torch.ones(()), data, lr=1e-3)
    assert round(expected.item(), 3) == 0.798
    for dtype in HALVES:
        master = state.opt_state["copied"]["master_weights"][f"copied{dtype}"]
        assert_close(master, expected.expand(4099), 1e-5)
        assert_same(state.params[f"copied{dtype}"], master.to(dtype))
        drawn = state.params[f"drawn{dtype}"]
        assert drawn.dtype == dtype
        assert drawn.float().mean().item() == pytest.approx(expected.item(), abs=1.5e-3)
        assert drawn.float().std() > 0


def test_plain_torch_compile_skips_no_rounding():
    groups = {wrap.__name__: (wrap.__name__, wrap(fstep.sgd(1e-3))) for wrap in WRAPPERS}
    model = {name: torch.ones(4096).bfloat16() for name in groups}
    step = fstep.make_step(model, slope, fstep.partition(**groups))
    for p in train(torch.compile(step), [torch.ones(())] * 50, step.init()).params.values():
        assert p.float().mean().item() == pytest.approx(0.95, abs=2e-3)


@pytest.mark.parametrize("dtype", HALVES)
def test_master_weights_equal_a_torch_loop_with_fp32_copies(dtype, route):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)
    data = list(torch.randn(8, 6, 4).to(dtype))

    def loss_fn(model, x):
        return model(x).float().square().mean()

    inner = fstep.chain(fstep.clip_by_global_norm(0.1), fstep.adamw(1e-3), fstep.ema(0.5))
    step = fstep.make_step(model, loss_fn, fstep.master_weights(inner))
    state = train(routed(step, route), data)

    half, full = copy.deepcopy(model), copy.deepcopy(model).float()
    optimizer, average = (
        torch.optim.AdamW(full.parameters(), 1e-3),
        copy.deepcopy(full).state_dict(),
    )
    for x in data:
        grads = torch.autograd.grad(loss_fn(half, x), list(half.parameters()))
        for p, g in zip(full.parameters(), grads, strict=True):
            p.grad = g.float()
        nn.utils.clip_grad_norm_(full.parameters(), 0.1)
        optimizer.step()
        half.load_state_dict(full.state_dict())
        average = {key: (average[key] + p) / 2 for key, p in full.state_dict().items()}
    assert_close(dict(state.opt_state["master_weights"]), dict(full.state_dict()), 1e-5)
    assert_close(dict(state.opt_state["ema"]["params"]), average, 1e-5)
    assert_same(dict(state.params), dict(half.state_dict()))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("towards", [-math.inf, math.inf])
def test_every_value_goes_to_its_neighbour_as_often_as_it_should(dtype, towards):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    neighbours = torch.nextafter(values, torch.full_like(values, towards))
    finite = values.isfinite() & neighbours.isfinite()
    values, neighbours = values[finite], neighbours[finite]
    for share in (0.0, 0.25, 0.75):
        target = (values.double() + share * (neighbours.double() - values.double())).float()
        move = fstep.Transform(
            "move", lambda *_: None, lambda flow, _, w=target: (flow.replace(params={"w": w}), None)
        )
        step = step_of(fstep.stochastic_rounding(move), values)
        found = step(step.init(), 0.0)[0].params["w"]
        moved = found == neighbours
        assert (moved | (found == values)).all()
        assert moved.float().mean().item() == pytest.approx(share, abs=0.01 if share else 0)
        # The gap changes at a power of two, and is constant below the least normal value.
        is_power = values.float().frexp().mantissa.abs() == 0.5
        for part in (is_power, values.abs() < torch.finfo(dtype).tiny):
            assert moved[part].float().mean().item() == pytest.approx(share, abs=0.16)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_edges_of_the_range(wrapper, route):
    start = torch.tensor([math.inf, -math.inf, math.nan, 65504.0, 0.0], dtype=torch.float16)
    step = routed(step_of(wrapper(fstep.sgd(1.0)), start), route)
    state = train(step, [torch.tensor([0.0, 0, 0, -100, 0])] * 2)
    assert_same(state.params["w"], start)


def test_a_replaced_entry_restarts_its_copy_and_the_others_keep_theirs(route):
    step = routed(step_of(fstep.master_weights(fstep.sgd(1e-3)), torch.ones(2).bfloat16()), route)
    state, _ = step(step.init(), torch.ones(()))
    pruned = state.params["w"] * torch.tensor([1, 0])
    state, _ = step(state.replace(params={"w": pruned}), torch.ones(()))
    assert_close(state.opt_state["master_weights"]["w"], torch.tensor([0.998, -0.001]), 1e-6)
    assert_same(state.params["w"], torch.tensor([0.998, -0.001]).bfloat16())


def test_a_weight_that_the_forward_pass_changes(route):
    model = nn.Embedding(2, 1, max_norm=2.0).bfloat16()
    model.weight.data = torch.tensor([[1.0], [8.0]]).bfloat16()
    transform = fstep.master_weights(fstep.sgd(1e-3))
    step = fstep.make_step(model, lambda model, rows: model(rows).sum(), transform)
    state = train(routed(step, route), [torch.arange(2)] * 3)
    masters = state.opt_state["master_weights"]["weight"]
    assert_close(masters, torch.tensor([[0.997], [1.997]]), 1e-6)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("is_outside", [False, True])
def test_with_accumulate_a_guard_and_an_average(wrapper, is_outside, route):
    inner = fstep.adamw(1e-3)
    both = (
        wrapper(fstep.accumulate(2, inner)) if is_outside else fstep.accumulate(2, wrapper(inner))
    )
    transform = fstep.chain(fstep.skip_nonfinite(), both, fstep.ema(0.0))
    step = step_of(transform, torch.ones(5000).bfloat16())
    run = step if route == "eager" else fstep.compile(step, fullgraph=True)
    state = train(run, [torch.tensor(1.0), torch.tensor(3.0)] * 10)
    assert_refused(run(state, torch.tensor(math.nan))[0], state)
    assert_same(run(state, torch.tensor(1.0))[0].params, state.params)
    assert_same(state.opt_state["ema"]["params"]["w"], state.params["w"].float())
    found = state.opt_state.get("master_weights", state.params)["w"].float().mean()
    assert_close(found, with_torch(torch.ones(()), [torch.tensor(2.0)] * 10, lr=1e-3), 2e-4)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_monitor_inside_sees_the_update_before_rounding(wrapper):
    inner = fstep.chain(fstep.sgd(1e-3), fstep.monitor("updates"))
    step = step_of(wrapper(inner), torch.ones(1).bfloat16())
    _, metrics = step(train(step, [1.0]), 1.0)
    assert metrics["updates/norm"].item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_sweep(wrapper, route):
    step = step_of(wrapper(fstep.sgd(fstep.hyper("lr", 0.0))), torch.ones(5000).bfloat16())
    states = fstep.stack(step.init().replace(hypers={"lr": lr}) for lr in (1e-3, 1e-4))
    states = train(routed(fstep.sweep(step), route), [torch.ones(())] * 20, states)
    found = states.opt_state.get("master_weights", states.params)["w"].float().mean(1)
    assert_close(found, torch.tensor([0.98, 0.998]), 2e-4)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gradients_through_training_reach_the_first_weights_and_the_rate(wrapper):
    step = step_of(wrapper(fstep.sgd(fstep.hyper("lr", 1e-3))), torch.ones(()).bfloat16())
    first = step.init()

    def last(w, lr):
        state = first.replace(params={"w": w}, hypers={"lr": lr})
        return train(step, [2.0] * 3, state).params["w"].float()

    by_weight, by_rate = torch.func.grad(last, (0, 1))(first.params["w"], first.hypers["lr"])
    assert (by_weight.item(), by_rate.item()) == (1, -6)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_in_full_precision_pass_through(wrapper):
    start, data = torch.randn(3), list(torch.randn(3, 3))
    plain, wrapped = (step_of(t, start) for t in (fstep.adamw(), wrapper(fstep.adamw())))
    assert_same(train(wrapped, data), train(plain, data))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_contract_with_half_precision_weights(wrapper, without_inductor):
    # No matrix product: in bf16, one under vmap rounds differently.
    model = {name: torch.randn(6, 4).bfloat16() for name in "ab"}
    check_transform(
        wrapper(fstep.lookahead(fstep.from_torch(torch.optim.Adamax, lr=0.01), every=2)),
        model=model,
        loss_fn=lambda model, x: (model["a"] * x + model["b"]).float().square().mean(),
        batches=list(torch.randn(4, 6, 4).bfloat16()),
    )


def test_master_weights_join_a_run():
    step = step_of(fstep.stochastic_rounding(fstep.adamw(0.1)), torch.ones(3).bfloat16())
    state = train(step, [1.0] * 2)
    joined = step.replace(transform=fstep.master_weights(fstep.adamw(0.1))).init(state=state)
    assert_same(joined.opt_state["master_weights"]["w"], state.params["w"].float())
    assert_same(joined.opt_state["adamw"], state.opt_state["adamw"])


def without_a_stage():
    return fstep.Transform("own", lambda *_: None, fstep.sgd().update)


@pytest.mark.parametrize(
    ("transform", "named"),
    [
        (fstep.adamw(), "a (bfloat16[1]), b (float16[1])"),
        (without_a_stage(), "a (bfloat16[1]), b (float16[1])"),
        (fstep.lookahead(fstep.master_weights(fstep.sgd())), "a (bfloat16[1]), b (float16[1])"),
        (
            fstep.partition(x=("a", fstep.master_weights(fstep.sgd())), y=("*", fstep.sgd())),
            "b (float16[1])",
        ),
    ],
)
def test_the_warning_names_the_weights_once(transform, named):
    dtypes = {"a": torch.bfloat16, "b": torch.float16, "c": torch.float32, "d": torch.bfloat16}
    model = {name: torch.ones(1, dtype=dtype) for name, dtype in dtypes.items()}
    with pytest.warns(UserWarning, match="master_weights.*stochastic_rounding") as caught:
        step = fstep.make_step(model, slope, transform, freeze="d")
    [warning] = caught
    assert f"trains {named} in" in str(warning.message)
    assert warning.filename == __file__
    with warnings.catch_warnings(action="error"):
        step.replace(microbatches=2).init()


def test_taking_the_wrapper_away_warns():
    step = step_of(fstep.master_weights(fstep.sgd()), torch.ones(1).bfloat16())
    with pytest.warns(UserWarning, match="half precision"):
        step.replace(transform=fstep.sgd())


def test_the_contract_does_not_warn_of_its_own_half_precision_weights():
    check_transform(fstep.sgd(), only="half")
