import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import fstep
from fstep.transforms.quantized import Quantized, dequantize, quantize
from tests.support import (
    assert_close,
    assert_refused,
    assert_same,
    batches,
    classify,
    poisoned,
    torch_train,
    train,
)
from tests.transforms.library import OPTIMIZERS, sign_momentum


def wide():
    layers = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 64)]
    return nn.Sequential(*layers, nn.Linear(64, 3)).double()


def step_of(model, inner, **options):
    return fstep.make_step(model, classify, fstep.quantize_state(inner, **options))


def error(actual, expected, start):
    """Relative to how far the weights have moved."""
    return (actual - expected).norm() / (expected - start).norm()


@pytest.mark.parametrize("shape", [(5, 1024), (5, 509), (5, 7, 3, 3), (0, 32)])
def test_each_entry_keeps_its_sign_and_its_leading_digit(shape):
    x = torch.randn(shape) * torch.logspace(-20, 20, shape[0]).view(-1, *[1] * (len(shape) - 1))
    x[:1], x[1:, 0] = 0, 0
    x[2:, 1] *= 1e-12
    back = dequantize(quantize(x))
    assert torch.equal(back.sign(), x.sign())
    largest = x.flatten(1).abs().amax(1, keepdim=True)
    assert ((back - x).flatten(1).abs() <= 0.016 * largest).all()
    is_visible = x.flatten(1).abs() > 1e-3 * largest
    assert ((back / x - 1).flatten(1)[is_visible].abs() < 0.1).all()


def test_it_follows_torchs_adamw_in_a_quarter_of_the_bytes():
    model, data = wide().float(), [b | {"x": b["x"].float()} for b in batches(30)]
    state = train(step_of(model, fstep.adamw(0.001)), data)
    reference = torch_train(model, classify, data, lambda m: torch.optim.AdamW(m.parameters()))
    assert error(state.params["2.weight"], reference[2].weight, model[2].weight) < 0.05
    moment = state.opt_state["adamw"]["exp_avg_sq"]["2.weight"]
    assert sum(x.nbytes for x in moment) < 0.27 * model[2].weight.nbytes


def test_changes_below_one_code_add_up():
    """With rounding to the nearest, a second moment would keep its first shape for good."""
    model, rising = {"w": torch.zeros(16, 256)}, torch.linspace(0.2, 1, 256).expand(16, 256)
    transform = fstep.quantize_state(fstep.rmsprop(0.0, alpha=0.995))
    step = fstep.make_step(model, lambda m, g: (m["w"] * g).sum(), transform)
    state = train(step, [rising] * 300 + [rising.flip(1)] * 300)
    weight = 1 - 0.995**300
    expected = weight * ((1 - weight) * rising**2 + rising.flip(1) ** 2)
    found = dequantize(state.opt_state["rmsprop"]["square_avg"]["w"])
    assert (found / expected - 1).abs().mean() < 0.06


MORE = [
    fstep.partition(a=("2.weight", fstep.muon(0.01)), b=("*", fstep.from_torch(torch.optim.Adam))),
    fstep.accumulate(2, fstep.chain(fstep.clip_by_global_norm(0.5), fstep.adam(), fstep.ema())),
    fstep.when(lambda flow: flow.state.step % 2 == 0, fstep.adamw()),
]


@pytest.mark.parametrize("inner", [*OPTIMIZERS, *MORE], ids=lambda t: repr(t)[:20])
def test_every_optimizer_goes_nearly_where_it_would(inner):
    """The gradients are noise. Muon would blow up the rounding of one with a low rank."""
    model = {name: torch.randn(67, 64).double() for name in ("0.weight", "2.weight")}
    data = [fstep.tree.map(torch.randn_like, model) for _ in range(6)]
    step = fstep.make_step(model, lambda m, g: sum((m[k] * g[k]).sum() for k in m), inner)
    exact, state = (
        train(step, data),
        train(step.replace(transform=fstep.quantize_state(inner)), data),
    )
    limit = 0.15 if inner.name == "lion" else 0.06  # A sign that flips is a whole step.
    for name, start in model.items():
        assert error(state.params[name], exact.params[name], start) < limit
    for path, leaf in zip(
        *(f(state.opt_state) for f in (fstep.tree.paths, fstep.tree.leaves)), strict=True
    ):
        if "2.weight" in path and {"exp_avg", "exp_avg_sq", "momentum_buffer"} & set(path):
            assert leaf.dtype == torch.int8 or leaf.shape == (67, 1)
        elif {"z", "params"} & set(path):
            assert leaf.dtype == torch.float64


def test_centered_rmsprop_keeps_the_moments_that_cancel():
    model, data = wide(), batches(1) * 5
    inner = fstep.rmsprop(0.001, alpha=0.5, centered=True)
    exact = train(fstep.make_step(model, classify, inner), data)
    assert_same(train(step_of(model, inner), data), exact)


def test_unknown_moments_must_be_named():
    model, data = wide(), batches()
    with pytest.raises(ValueError, match="keeps 'prev', 'step_size', and none is known"):
        step_of(model, fstep.from_torch(torch.optim.Rprop))
    with pytest.raises(ValueError, match="has no optimizer"):
        fstep.quantize_state(fstep.ema())
    state = train(step_of(model, sign_momentum(), moments="*"), data)
    exact = train(fstep.make_step(model, classify, sign_momentum()), data)
    assert isinstance(state.opt_state["sign_momentum"]["2.weight"], Quantized)
    assert error(state.params["2.weight"], exact.params["2.weight"], model[2].weight) < 0.15


@pytest.mark.parametrize("inner", [fstep.adamw(), fstep.from_torch(torch.optim.Adam)], ids=repr)
def test_it_compiles_rolls_back_and_resumes(inner, tmp_path, without_inductor):
    step, data = step_of(wide(), fstep.chain(fstep.skip_nonfinite(), inner)), batches()
    compiled = fstep.compile(step, fullgraph=True)
    half = train(compiled, data[:2])
    assert_close(half.params, train(step, data[:2]).params, 1e-6)
    for function in (step, compiled):
        assert_refused(function(half, poisoned(data[2]))[0], half)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(half)
        checkpoints.wait()
        restored = checkpoints.restore(like=step.init())
    assert_same(train(compiled, data[2:], restored), train(compiled, data))


def test_a_run_goes_to_torch_and_back():
    model = wide()
    step, other = step_of(model, fstep.adamw()), copy.deepcopy(model)
    state, optimizer = train(step, batches()), torch.optim.AdamW(other.parameters())
    fstep.export_run(state, other, optimizer)
    assert optimizer.state[other[2].weight]["exp_avg"].shape == (67, 64)
    assert_close(fstep.import_run(other, optimizer, like=step.init()), state)


def test_gradients_through_it_are_refused():
    step, batch = step_of(wide(), fstep.adam()), batches(1)[0]
    state = step.init()
    with pytest.raises(RuntimeError, match="cannot pass through quantize_state"):
        torch.func.grad(lambda x: step(state, batch | {"x": x})[1]["loss"])(batch["x"])


def test_a_compiled_update_stores_nothing_beside_the_gradients():
    model = {str(n): torch.ones(64, 1024) for n in range(3)}
    transform = fstep.quantize_state(fstep.adam())
    step = fstep.make_step(
        model, lambda m, x: sum((x @ w).sin().sum() for w in m.values()), transform
    )
    compiled = fstep.compile(step, donate=True, fullgraph=True)
    compiled(step.init(), torch.randn(2, 64))
    (row,) = compiled.report().rows
    assert row.peak - row.inputs < 1.2 * 3 * model["0"].nbytes


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in fstep.tree.leaves(result) if not op.is_view else ():
            if isinstance(x, torch.Tensor):
                self.live[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_an_eager_update_never_expands_all_moments():
    model = {str(n): torch.ones(64, 256) for n in range(24)}
    peaks = []
    for transform in (fstep.adam(), fstep.quantize_state(fstep.adam())):
        step = fstep.make_step(
            model, lambda m, _: sum(w.square().sum() for w in m.values()), transform
        )
        state = step.init()
        with PeakBytes() as memory:
            step(state, None)
        peaks.append(memory.peak / (24 * model["0"].nbytes))
    assert peaks[1] < peaks[0] - 1  # Of the two moments' worth that could be saved.
