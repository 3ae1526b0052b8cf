"""What torch does only in eager code, and a graph must do too."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

import fstep
from tests.compiler.operators.cases import compile_unchecked
from tests.support import assert_close

pytestmark = [
    pytest.mark.usefixtures("without_inductor"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]

# A loss of a weight and a number, and a number that it refuses. All take 0.5.
VALIDATED = {
    "argument": (lambda w, x: D.Normal(w, x).log_prob(-w), -1.0),
    "sample": (lambda w, x: D.Exponential(w).log_prob(x), -1.0),
    "logits": (lambda w, x: D.Categorical(logits=w * x).entropy(), torch.nan),
    "own_test": (lambda w, x: D.Geometric(w * x).entropy(), 0.0),
    "asymmetric": (lambda w, x: D.MultivariateNormal(w, covariance(x)).log_prob(-w), 0.25),
    "variances": (lambda w, x: F.gaussian_nll_loss(w, -w, x * w), -1.0),
    "probabilities": (lambda w, x: F.binary_cross_entropy(w / 2, x.expand(2)), 1.5),
}


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """An earlier test's `torch.compile` may have turned it off."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def covariance(corner):
    return torch.tensor([[2, 0.5], [0, 2]]) + corner * torch.tensor([[0, 0], [1, 0]])


def step_of(function):
    return fstep.make_step(
        {"w": torch.ones(2)}, lambda m, x: function(m["w"], x[0]).sum(), fstep.sgd(0.1)
    )


@pytest.mark.parametrize(("function", "invalid"), VALIDATED.values(), ids=VALIDATED)
def test_an_invalid_argument_raises_eager_codes_error_and_leaves_the_state(function, invalid):
    eager, sound, unsound = step_of(function), torch.tensor([0.5]), torch.tensor([invalid])
    compiled, state = compile_unchecked(eager, donate=True), eager.init()
    with pytest.raises((ValueError, RuntimeError)) as expected:
        eager(state, unsound)
    with pytest.raises(expected.type) as actual:
        compiled(state, unsound)
    assert str(actual.value) == str(expected.value)
    assert_close(compiled(state, sound)[0], eager(eager.init(), sound)[0], 1e-6)


def test_a_distribution_that_does_not_validate_takes_anything():
    step = step_of(lambda w, x: D.Normal(w, x, validate_args=False).log_prob(-w))
    assert compile_unchecked(step)(step.init(), -torch.ones(1))[1]["loss"].isnan()


def test_a_distribution_validates_under_vmap():
    step = step_of(lambda w, x: torch.vmap(lambda m: D.Normal(m, m * x).entropy())(w))
    compiled = compile_unchecked(step)
    assert compiled(step.init(), torch.ones(1))[1]["loss"].isfinite()
    with pytest.raises((ValueError, RuntimeError)):  # Under vmap, torch cannot print the values.
        compiled(step.init(), -torch.ones(1))


def test_a_distribution_validates_on_the_dynamo_rung(monkeypatch):
    def as_at_first(*args, compile=torch.compile, **options):
        D.Distribution.set_default_validate_args(False)
        return compile(*args, **options)

    def loss(weights, x):
        mean = weights["0"] if x[0] > 2 else -weights["0"]
        return D.Normal(mean, x).log_prob(weights["1"]).sum()

    monkeypatch.setattr(torch, "compile", as_at_first)
    step = fstep.make_step({str(i): torch.ones(1) for i in range(24)}, loss, fstep.sgd(0.1))
    compiled = compile_unchecked(step, fullgraph=False, without="branches")
    torch.compiler.reset()
    with pytest.warns(fstep.FallbackWarning):
        compiled(step.init(), torch.ones(1))
    assert "Dynamo" in [row.rung for row in compiled.report().rows]
    with pytest.raises(ValueError, match="scale"):
        compiled(step.init(), -torch.ones(1))


AT_THE_END = torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]]).bool()


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4), **options)
    nn.init.normal_(model.norm.bias)
    return model


def encode(model, batch):
    encoded = model(batch[0], src_key_padding_mask=batch[1])
    return encoded.sum(), {"encoded": fstep.Output(encoded)}


@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
def test_an_encoder_pads_its_result_as_in_eager_code(options):
    model, x = encoder(**options), torch.randn(3, 4, 4)
    evaluate = fstep.make_eval_step(model, encode)
    state = fstep.make_step(model, encode, fstep.sgd(0.1)).init()
    compiled = compile_unchecked(evaluate)
    for padding in (AT_THE_END, AT_THE_END.flip(1)):
        actual, expected = (f(state, (x, padding))["encoded"].tree for f in (compiled, evaluate))
        torch.testing.assert_close(actual, expected)


def test_an_encoder_with_a_mask_is_one_graph():
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    step = fstep.make_step(encoder(), lambda model, x: model(x, mask).sin().sum(), fstep.sgd(0.1))
    x = torch.randn(3, 4, 4)
    assert_close(compile_unchecked(step)(step.init(), x)[0], step(step.init(), x)[0], 1e-5)


def test_an_encoder_pads_its_result_on_the_dynamo_rung():
    def branching(model, batch):
        return encode(model, batch if batch[0][0, 0, 0] > 0 else (-batch[0], batch[1]))

    model, batch = encoder(), (torch.randn(3, 4, 4), AT_THE_END)
    evaluate = fstep.make_eval_step(model, branching)
    state = fstep.make_step(model, encode, fstep.sgd(0.1)).init()
    compiled = compile_unchecked(evaluate, fullgraph=False, without="branches")
    torch.compiler.reset()
    with pytest.warns(fstep.FallbackWarning):
        actual = compiled(state, batch)["encoded"].tree
    assert compiled.report().rows[0].rung == "Dynamo"
    torch.testing.assert_close(actual, evaluate(state, batch)["encoded"].tree)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_an_interpolation_to_the_same_size_has_second_derivatives_and_maps(mode):
    def resize(x):
        return F.interpolate(x, scale_factor=(1.15, 1.5), mode=mode)

    def loss(model, x):
        y = model["w"] * x
        (slope,) = torch.autograd.grad(resize(y).sin().sum(), y, create_graph=True)
        return slope.square().mean() + torch.vmap(resize)(y[None]).square().mean()

    step, x = fstep.make_step({"w": torch.randn(6)}, loss, fstep.sgd(1.0)), torch.randn(2, 2, 6, 6)
    assert_close(compile_unchecked(step)(step.init(), x)[0], step(step.init(), x)[0], 1e-5)


def test_resizing_a_transposed_tensor_is_not_compiled():
    step = step_of(lambda w, x: w * (x + torch.arange(4).view(2, 2).T).resize_(2))
    with pytest.raises(fstep.CompileError, match="resize_"):
        compile_unchecked(step)(step.init(), torch.ones(1))
