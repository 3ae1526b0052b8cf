"""Lines that stock Inductor compiles wrongly, against plain autograd."""

import pytest
import torch
import torch.nn.functional as F

import fstep


def sums_with_alpha(w, x):
    product = x.T @ x
    moved = torch.zeros_like(product).mul_(0.9).add_(product, alpha=0.1)
    terms = [moved, torch.add(w @ x.T @ x, w, alpha=3), torch.sub(w, x.T @ (x @ w), alpha=0.5)]
    return sum((term * w).sum() for term in terms)


def extremes(w, x):
    reductions = [
        lambda y: y.amax(-1),
        lambda y: y.amin(0),
        lambda y: y.max(),
        lambda y: torch.linalg.vector_norm(y, torch.inf, -1),
        lambda y: y.T.amax(0),
    ]
    total = sum(reduce(F.gelu(w * x + i / 8)).sum() for i, reduce in enumerate(reductions))
    return total + F.gelu(w * x - 1).bfloat16().amax(-1).float().sum()


def pooling(w, x):
    flat = F.avg_pool2d(w * x, 2, ceil_mode=True)
    deep = F.avg_pool3d((w * x)[None], 2, ceil_mode=True)
    return flat.sum() + deep.sum() + F.avg_pool1d(w[0, 0], 2, ceil_mode=True).sum()


def rounding(w, x):
    errors = [w - w.detach().bfloat16().float(), w * x - (w * x).detach().bfloat16()]
    errors.append(8 * (w - w.detach().half().float()))
    return sum((error * 100).square().sum() for error in errors)


def transposed_tails(w, x):
    y = F.gelu(w)
    rows, columns = F.pad(y, (0, 0, 0, 0, 0, 16)), F.pad(y.permute(3, 2, 1, 0), (0, 0, 0, 16))
    return (rows @ columns).square().mean()


CASES = [
    (sums_with_alpha, (3, 3)),
    (extremes, (67, 3)),
    (pooling, (1, 3, 3, 3)),
    (rounding, (5,)),
    (transposed_tails, (1, 2, 18, 18)),
    (transposed_tails, (1, 18, 34, 34)),
]


@pytest.mark.parametrize(("function", "shape"), CASES)
def test_the_gradient_is_autograds(function, shape):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    w = (torch.rand(shape) + 0.5).contiguous(memory_format=layout).requires_grad_()
    x = torch.rand(shape) * 4
    loss = function(w, x)
    (expected,) = torch.autograd.grad(loss, w)
    step = fstep.make_step({"w": w.detach()}, lambda m, x: function(m["w"], x), fstep.sgd(1.0))
    state, metrics = fstep.compile(step, fullgraph=True)(step.init(), x)
    torch.testing.assert_close(metrics["loss"], loss, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(w - state.params["w"], expected, rtol=1e-4, atol=1e-4)
