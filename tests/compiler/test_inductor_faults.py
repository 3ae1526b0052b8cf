"""Lines that stock Inductor compiles wrongly: a case for each row of the table of faults."""

import pytest
import torch
import torch.nn.functional as F

import fstep
from fstep.compiler.passes.inductor_faults import FAULTS
from tests.compiler.operators.cases import (
    Case,
    compile_unchecked,
    differences,
    differences_under_dynamo,
)


def interpolation(w, x):
    y = w * x
    modes = ["nearest", "nearest-exact", "bilinear", "bicubic"]
    near_one = [F.interpolate(y, scale_factor=(1.15, 2), mode=mode) for mode in modes]
    line = F.interpolate(y[0], scale_factor=1.1, mode="linear")
    return near_one, line, F.interpolate(y, scale_factor=2.15)


def sums_by_index(w, x):
    indices = x.long().clamp(max=2)
    return F.embedding(indices, w), w[indices[0]]


def narrow_convolution(w, x):
    return F.conv2d(x.expand(2, 3, 8, 8) * w[0, 0], w[:, :3, None, None], stride=2)


def view_of_a_decomposition(w, x):
    normal = F.layer_norm((w * x).view(2, 3, 4), (4,)).transpose(0, 2)
    return (
        normal,
        F.softmax(w.view(2, 3, 4).transpose(0, 2), 0).view(-1),
        w.view(4, 6).T.tril().view(-1),
    )


def zero_factor(w, x):
    y = torch.where(x > 2, w, torch.inf)
    return y * 0, 0 * (y - y), torch.addcmul(x, y, x, value=0)


def extremes(w, x):
    reductions = [
        lambda y: y.amax(-1),
        lambda y: y.amin(0),
        lambda y: y.max(),
        lambda y: torch.linalg.vector_norm(y, torch.inf, -1),
        lambda y: y.T.amax(0),
    ]
    return [reduce(F.gelu(w * x + i / 8)) for i, reduce in enumerate(reductions)]


def rounded_extremes(w, x):
    return F.gelu(w * x - 1).bfloat16().amax(-1).float()


def sums_with_alpha(w, x):
    product = x.T @ x
    moved = torch.zeros_like(product).mul_(0.9).add_(product, alpha=0.1)
    return moved, torch.add(w @ x.T @ x, w, alpha=3), torch.sub(w, x.T @ (x @ w), alpha=0.5)


def pooling(w, x):
    flat = F.avg_pool2d(w * x, 2, ceil_mode=True)
    deep = F.avg_pool3d((w * x)[None], 2, ceil_mode=True)
    return flat, deep, F.avg_pool1d(w[0, 0], 2, ceil_mode=True), F.avg_pool2d(w, (2,))


def rounding_to_bf16(w, x):
    return 100 * (w - w.detach().bfloat16().float()), 100 * (w * x - (w * x).detach().bfloat16())


def rounding_to_fp16(w, x):
    return 800 * (w - w.detach().half().float())


def transposed_tails(w, x):
    y = F.gelu(w)
    rows, columns = F.pad(y, (0, 0, 0, 0, 0, 16)), F.pad(y.permute(3, 2, 1, 0), (0, 0, 0, 16))
    return (rows @ columns).square().mean() * 1000


def case(function, *shape):
    generator = torch.Generator().manual_seed(0)
    w, x = torch.rand((2, *shape), generator=generator)
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    w = (w + 0.5).contiguous(memory_format=layout).requires_grad_()
    return Case(f"{function.__name__}{shape}", function, [w, x * 4])


CASES = {
    "interpolation": [case(interpolation, 1, 2, 6, 6)],
    "embeddings": [case(sums_by_index, 3, 3)],
    "narrow_convolutions": [case(narrow_convolution, 8, 8)],
    "views": [case(view_of_a_decomposition, 24)],
    "zero_factor": [case(zero_factor, 9)],
    "compared_values": [case(extremes, 67, 3)],
    "joined_casts": [case(rounding_to_fp16, 5)],
    "scatters": [case(sums_by_index, 4, 5)],
    "alpha": [case(sums_with_alpha, 3, 3)],
    "average_pooling": [case(pooling, 1, 3, 3, 3)],
    "rounding": [case(rounding_to_bf16, 5), case(rounded_extremes, 67, 3)],
    "tiled_reductions": [case(transposed_tails, 1, 18, 34, 34)],
}
# A rounding changes how its whole graph is compiled, which might hide another fault.
APART = ["rounding", "joined_casts"]
GRAPHS = [[row for row in CASES if row not in APART], *([row] for row in APART)]


def test_every_fault_has_a_case():
    assert CASES.keys() == FAULTS.keys()


def wrong(cases, messages):
    return {case.name: message for case, message in zip(cases, messages, strict=True) if message}


@pytest.mark.parametrize("rows", GRAPHS, ids=["most", *APART])
def test_a_graph_gives_what_autograd_does(rows):
    cases = [case for row in rows for case in CASES[row]]
    messages, backend = differences(cases)
    assert wrong(cases, messages) == {}
    assert backend == "CPU replay"


def test_the_dynamo_rung_gives_what_autograd_does():
    cases = [case for cases in CASES.values() for case in cases]
    assert wrong(cases, differences_under_dynamo(cases)) == {}


def gradients(weights, loss_fn, batch, **options):
    """The gradients by name, and the state after a step."""
    step = fstep.make_step(weights, loss_fn, fstep.sgd(1.0))
    start = step.init()
    state, _ = compile_unchecked(step, **options)(start, batch)
    return {name: start.params[name] - new for name, new in state.params.items()}, state


def test_a_moving_average_a_maximum_and_a_pooling_have_their_known_values():
    model = torch.nn.ParameterDict({"max": torch.ones(2, 3), "pool": torch.ones(1, 1, 3, 3)})
    model.register_buffer("a", torch.zeros(2, 2))

    def loss(model, batch):
        ones, x = batch
        model.a.mul_(0.9).add_(ones.T @ ones, alpha=0.1)
        pooled = F.avg_pool2d(model["pool"], 2, ceil_mode=True)
        return F.gelu(model["max"] * x).amax(-1).sum() + pooled.sum()

    batch = torch.ones(3, 2), torch.tensor([[0.9, 4, 1.4], [2.9, 3, 1.2]])
    grads, state = gradients(model, loss, batch)
    torch.testing.assert_close(state.buffers["a"], torch.full((2, 2), 0.3))
    assert grads["max"].flatten().tolist() == pytest.approx([0, 4.002, 0, 0, 3.036, 0], abs=1e-3)
    assert grads["pool"][0, 0].tolist() == [[0.25, 0.25, 0.5], [0.25, 0.25, 0.5], [0.5, 0.5, 1]]


def test_a_rounding_error_has_its_known_gradient():
    def loss(model, _):
        return (((model["w"] - model["w"].detach().bfloat16().float()) * 100) ** 2).sum()

    grads, _ = gradients({"w": torch.tensor([1.003])}, loss, torch.ones(1))
    assert grads["w"].item() == pytest.approx(60, abs=0.01)


@pytest.mark.parametrize(("side", "without"), [(18, ()), (34, "replay")])
def test_a_transposed_tail_stays_inside_its_buffer(side, without):
    cases = [case(transposed_tails, 1, side - 16, side, side)]
    assert differences(cases, without=without)[0] == [None]
