"""`scan`, against the Python loop that it stands for."""

import gc
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.compiler.backends.cpu.backend import ReplayBackend
from tests.support import (
    assert_close,
    assert_same,
    batches,
    classify,
    full_chain,
    interpret,
    interpreted,
    mlp,
    poisoned,
    snapshot,
)


def stacked(data):
    return fstep.tree.map(lambda *leaves: torch.stack([*map(torch.as_tensor, leaves)]), *data)


def looped(fn, state, data):
    rows = []
    for batch in data:
        state, outputs = fn(state, batch)
        rows.append(outputs)
    return state, stacked(rows)


def make_step(*middle):
    return fstep.make_step(mlp(*middle), classify, full_chain())


@pytest.fixture(params=["eager", "compiled"])
def route(request):
    with interpreted():
        yield lambda fn: fn if request.param == "eager" else fstep.compile(fn, fullgraph=True)


def noise(state, _):
    return state, torch.rand(3)


def test_it_is_the_loop_over_the_batches(route):
    step, data = make_step(nn.Dropout(0.3)), batches(5)
    data[2] = poisoned(data[2])
    state = step.init()
    before = snapshot(state)
    actual, expected = route(fstep.scan(step))(state, stacked(data)), looped(step, state, data)
    assert actual[1]["skipped"].tolist() == [False, False, True, False, False]
    assert_close(actual[0], expected[0])
    torch.testing.assert_close(actual[1]["loss"], expected[1]["loss"], equal_nan=True)
    assert_same(state, before)


@pytest.fixture(scope="module")
def compiled():
    torch.manual_seed(0)
    return fstep.compile(make_step(), donate=True, fullgraph=True)


def test_it_has_the_bits_of_single_calls_and_runs_outside_python(compiled, monkeypatch):
    data, scan = batches(7), fstep.scan(compiled)
    expected = looped(compiled, compiled.init(), data)
    monkeypatch.setattr(type(compiled), "__call__", None)
    state, first = scan(compiled.init(), stacked(data[:3]))
    state, rest = scan(state, stacked(data[3:]))
    assert_same((state, fstep.tree.map(lambda *x: torch.cat(x), first, rest)), expected)
    assert scan.compilations == 1


def test_a_donating_scan_that_raises_leaves_the_last_state(compiled):
    data = batches(5)
    data[3] = data[3] | {"y": data[3]["y"] + 100}
    with pytest.raises(IndexError) as raised:
        fstep.scan(compiled)(compiled.init(), stacked(data))
    assert_same(raised.value.state, looped(compiled, compiled.init(), data[:3])[0])


def test_with_a_length_each_call_gets_the_same_batch(route):
    step, (batch,) = make_step(), batches(1)
    actual = route(fstep.scan(step, length=3))(step.init(), batch)
    assert_close(actual, looped(step, step.init(), [batch] * 3))


def test_each_iteration_of_each_scan_draws_other_numbers(route):
    def nested(state, _):
        _, first = fstep.scan(noise, length=2)(state, None)
        _, second = fstep.scan(fstep.scan(noise, length=2), length=2)(state, None)
        return state, (torch.rand(3), first, second)

    state, generator = make_step().init(), torch.get_rng_state()
    scan = route(fstep.scan(nested, length=3))
    _, draws = scan(state, None)
    values = torch.cat([each.flatten() for each in draws])
    assert len(values.unique()) == len(values) == 3 * 7 * 3
    assert_same(draws, fstep.scan(nested, length=3)(state, None)[1])
    assert torch.equal(generator, torch.get_rng_state())


def test_a_function_that_moves_on_draws_what_single_compiled_calls_do(route):
    def moving(state, _):
        return state.replace(step=state.step + 1), torch.rand(3)

    state = make_step().init()
    expected = looped(fstep.compile(moving), state, [None] * 4)
    assert_same(route(fstep.scan(moving, length=4))(state, None), expected)
    _, twice = route(fstep.scan(fstep.scan(moving, length=2), length=2))(state, None)
    assert_same(twice.flatten(0, 1), expected[1])


def agent(step, scan):
    """A rollout that keeps its own carry, then epochs of minibatches over what it has seen."""

    def act(state, push):
        x = (state.carry + push).tanh()
        return state.replace(carry=x), {"x": x, "y": (x.sum(-1) > 0).long(), "n": 1}

    def epoch(state, seen):
        state, metrics = scan(step, None)(state, {"x": seen["x"], "y": seen["y"]})
        return state, metrics["loss"].mean()

    def update(state, pushes):
        state, seen = scan(act, None)(state, pushes)
        state, losses = scan(epoch, 2)(state, seen)
        return state, {"losses": losses, "n": seen["n"].sum()}

    return update


def plain_scan(fn, length):
    def run(state, data):
        columns = {name: x.unbind() for name, x in data.items()} if type(data) is dict else None
        if length:
            return looped(fn, state, [data] * length)
        if columns is None:
            return looped(fn, state, data)
        rows = zip(*columns.values(), strict=True)
        return looped(fn, state, [dict(zip(columns, row, strict=True)) for row in rows])

    return run


def real_scan(fn, length):
    return fstep.scan(fn, length=length)


def first_state(step, seed=0):
    return step.init(seed).replace(carry=torch.randn_like(batches(1)[0]["x"]))


def test_scans_nest_in_one_graph_whatever_their_lengths():
    step = make_step()
    state, pushes = first_state(step), torch.randn(2, 3, *batches(1)[0]["x"].shape).double()
    scan = fstep.compile(fstep.scan(agent(step, real_scan)), fullgraph=True)
    assert_close(scan(state, pushes), looped(agent(step, plain_scan), state, pushes))


def test_the_graphs_do_not_grow_with_the_length(monkeypatch):
    sizes = []

    def measuring(backend, module, context):
        sizes.append(len(module.graph.nodes))
        return interpret(backend, module, context)

    monkeypatch.setattr(ReplayBackend, "compile", measuring)
    for length in (2, 500):
        count = fstep.scan(lambda s, _: (s.replace(carry=s.carry + 1), s.carry), length=length)
        compiled = fstep.compile(lambda s, b, count=count: count(s, b), fullgraph=True)
        state, seen = compiled(make_step().init().replace(carry=0), None)
        assert (int(state.carry), seen.tolist()) == (length, list(range(length)))
        del compiled
        gc.collect()
    assert sizes[:2] == sizes[2:]


@pytest.mark.parametrize("order", ["sweep of scan", "scan of sweep"])
def test_members_of_a_sweep_equal_their_solo_runs(route, order):
    step = make_step()
    states = [first_state(step, seed) for seed in range(2)]
    pushes, update = torch.randn(2, 3, *states[0].carry.shape).double(), agent(step, real_scan)
    if order == "sweep of scan":
        new, outputs = route(fstep.sweep(fstep.scan(update)))(fstep.stack(states), pushes)
    else:
        new, outputs = route(fstep.scan(fstep.sweep(update)))(fstep.stack(states), pushes)
        outputs = fstep.tree.map(lambda x: x.movedim(1, 0), outputs)
    for index, state in enumerate(states):
        member = fstep.member(new, index), fstep.member(outputs, index)
        assert_close(member, looped(agent(step, plain_scan), state, pushes))


@pytest.mark.filterwarnings("ignore:.*returns no later state")
@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: fstep.scan(fn, length=2)])
def test_a_member_draws_what_its_solo_run_does(route, wrap):
    def function(state, _):
        return state, torch.cat([torch.rand(3), *fstep.scan(noise, length=2)(state, None)[1]])

    states = [make_step().init(seed) for seed in (0, 7)]
    _, draws = route(fstep.sweep(wrap(function)))(fstep.stack(states), None)
    solo = fstep.compile(wrap(function))
    assert_same(draws, torch.stack([solo(state, None)[1] for state in states]))
    assert len(draws.unique()) == draws.numel()


def test_gradients_go_through_it(route):
    step = fstep.make_step(mlp(), classify, fstep.sgd(fstep.hyper("lr", 0.1)))
    state, data = step.init(), stacked(batches(3))

    def last_loss(lr, state, data):
        return fstep.scan(step)(state.replace(hypers={"lr": lr}), data)[1]["loss"][-1]

    def slope(state, data):
        return torch.func.grad(last_loss)(state.hypers["lr"].double(), state, data)

    lr = state.hypers["lr"].double()
    expected = (last_loss(lr + 1e-6, state, data) - last_loss(lr - 1e-6, state, data)) / 2e-6
    assert_close(route(slope)(state, data), expected, 1e-6)


def test_an_index_out_of_range_in_an_inner_loop_raises_and_costs_no_state():
    def look_up(state, index):
        return state, F.embedding(index, state.params["0.weight"])

    def function(state, indices):
        state = state.replace(step=state.step + 1)
        return fstep.scan(look_up)(state, indices)

    with interpreted():
        compiled = fstep.compile(function, donate=True, fullgraph=True)
        state, _ = compiled(make_step().init(), torch.tensor([0, 1, 2]))
        with pytest.raises(IndexError):
            compiled(state, torch.tensor([0, 1, 200]))
    assert state.step == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda s, x: (s, x * 2 if x > 1 else x), "that a scan computes"),
        (lambda s, x: (s.replace(carry=torch.stack([x, x]).sum(0, True)), x), "changes state"),
    ],
)
def test_what_a_loop_cannot_hold_runs_eagerly(body, cause):
    def function(state, _):
        return fstep.scan(body)(state, torch.arange(4.0))

    state = make_step().init()
    with interpreted(), pytest.warns(fstep.FallbackWarning, match=cause):
        assert_same(fstep.compile(function)(state, None), function(state, None))


@pytest.mark.parametrize("kind", ["tensor", "number", "list"])
def test_python_state_between_iterations_is_not_dropped(kind):
    def function(state, xs):
        last, count, seen = torch.zeros(()), 0, []

        def body(state, x):
            nonlocal last, count
            if kind == "tensor":
                last = last / 2 + x
            elif kind == "number":
                count += 1
            else:
                seen.append(x)
            return state, x + last + count

        return fstep.scan(body)(state, xs)[1], sum(seen, torch.zeros(()))

    state, xs = make_step().init(), torch.arange(4.0)
    with interpreted(), pytest.warns(fstep.FallbackWarning, match="changes a Python variable"):
        assert_same(fstep.compile(function)(state, xs), function(state, xs))


def test_a_graph_does_not_depend_on_the_scan_that_first_called_it():
    def rollout(state, _):
        return fstep.scan(noise, length=2)(state.replace(step=state.step + 1), None)

    state = make_step().init()
    with interpreted():
        compiled = fstep.compile(rollout)
        _, draws = fstep.scan(lambda state, _: compiled(state, None), length=3)(state, None)
        assert_same(draws, looped(fstep.compile(rollout), state, [None] * 3)[1])


def test_autograd_reaches_the_batches(route):
    x = torch.ones(3, requires_grad=True)
    _, squares = route(fstep.scan(lambda state, x: (state, x * x)))(make_step().init(), x)
    assert torch.autograd.grad(squares.sum() + x.sum(), x)[0].tolist() == [3.0] * 3


def test_ctrl_c_ends_a_long_scan_and_leaves_its_state(compiled):
    (batch,), state = batches(1), compiled.init()
    state, _ = compiled(state, batch)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt) as raised:
            fstep.scan(compiled, length=10**8)(state, batch)
    finally:
        signal.signal(signal.SIGALRM, before)
    last = raised.value.state
    expected, _ = fstep.scan(compiled, length=int(last.step))(compiled.init(), batch)
    assert_same(last, expected)


def test_mistakes_are_named():
    step = make_step()
    state = step.init()
    with pytest.raises(ValueError, match=r"batches\['x'\] has 3.*batches\['y'\] has 2"):
        fstep.scan(step)(state, {"x": torch.ones(3, 2), "y": torch.ones(2, 2)})
    with pytest.raises(ValueError, match="there is none"):
        fstep.scan(step)(state, None)
    with pytest.raises(TypeError, match=r"must return \(state, outputs\)"):
        fstep.scan(lambda state, _: state, length=2)(state, None)
    with pytest.raises(TypeError, match="tensors and numbers"):
        fstep.scan(lambda state, _: (state, "text"), length=2)(state, None)
    with pytest.raises(ValueError, match="length"):
        fstep.scan(step, length=0)
    with pytest.raises(TypeError, match="function of"):
        fstep.scan(mlp())
