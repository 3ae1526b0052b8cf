"""SOAP against the paper's equations, and against the `pytorch-optimizer` package."""

from unittest import mock

import pytest
import torch
from torch import nn

import fstep
from fstep.testing import check_transform
from tests.support import assert_close, assert_matches, batches, classify, mlp, torch_train, train


def linear(model, grads):
    return sum((model[name] * grad).sum() for name, grad in grads.items())


def problem(*shapes, steps=8):
    """Each matrix is square, so that its first gradient decides all its eigenvectors."""
    model = nn.ParameterDict({f"w{i}": torch.randn(s).double() for i, s in enumerate(shapes)})
    return model, [{k: torch.randn_like(p) for k, p in model.items()} for _ in range(steps)]


def test_the_papers_equations():
    model, data = problem((3, 3))
    w, first, *grads = model["w0"].detach(), *(batch["w0"] for batch in data)
    m = v = torch.zeros_like(w)
    left, right = 0.2 * first @ first.T, 0.2 * first.T @ first
    ql, qr = (torch.linalg.eigh(x).eigenvectors.flip(1) for x in (left, right))
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.8 * v + 0.2 * (ql.T @ g @ qr) ** 2
        n = (ql.T @ m @ qr) / (1 - 0.9**t) / (v / (1 - 0.8**t)).sqrt()
        w = w - 0.1 * ql @ n @ qr.T
        left, right = 0.8 * left + 0.2 * g @ g.T, 0.8 * right + 0.2 * g.T @ g
        if t % 3 == 0:  # The authors' code sorts by the eigenvalues, and v with them.
            i, j = (
                (q.T @ x @ q).diag().argsort(descending=True) for q, x in [(ql, left), (qr, right)]
            )
            ql, qr = torch.linalg.qr(left @ ql[:, i]).Q, torch.linalg.qr(right @ qr[:, j]).Q
            v = v[i][:, j]
    optimizer = fstep.soap(0.1, betas=(0.9, 0.8), eps=0, weight_decay=0, precondition_frequency=3)
    assert_close(train(fstep.make_step(model, linear, optimizer), data).params["w0"], w, 1e-4)


@pytest.mark.parametrize("options", [{}, {"shampoo_beta": 0.7, "weight_decay": 0.3}])
def test_a_published_package(options):
    from pytorch_optimizer import SOAP

    model, data = problem((4, 4), (5,), (2, 3, 4), (9, 3), (1, 1), steps=12)
    options = options | {"lr": 0.1, "precondition_frequency": 3}
    reference = torch_train(
        model, linear, data, lambda m: SOAP(m.parameters(), max_precondition_dim=8, **options)
    )
    state = train(fstep.make_step(model, linear, fstep.soap(max_precond_dim=8, **options)), data)
    assert_matches(model, state, reference, 1e-4)


def test_the_contract(without_inductor):
    check_transform(fstep.soap(fstep.hyper("lr", 0.01), precondition_frequency=2))


def test_one_graph_decomposes_only_when_it_is_due():
    optimizer = fstep.soap(0.01, precondition_frequency=4)
    step, data = fstep.make_step(mlp(), classify, optimizer, freeze="2.*"), batches(10)
    compiled = fstep.compile(step, donate=True, fullgraph=True)
    assert_close(train(compiled, data), train(step, data), 1e-6)
    with mock.patch("torch.linalg.qr", wraps=torch.linalg.qr) as qr:
        train(compiled, data)
    assert (qr.call_count, compiled.compilations) == (2 * 2, 1)


def test_the_route_of_an_accelerator_differs_only_in_its_first_basis():
    model, data = problem((4, 3), (2, 3, 4))
    step = fstep.make_step(model, linear, fstep.soap(0.1, precondition_frequency=3))
    started = train(step, data[:1])
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        first, later = train(step, data[:1]), train(step, data[1:], started)
    assert_close(later, train(step, data[1:], started))
    basis = first.opt_state["soap"]["basis_0"]["w0"]
    assert_close(basis.T @ basis, torch.eye(4).double())
    assert (basis.T @ data[0]["w0"])[-1].abs().max() < 1e-4  # It has found the gradient's range.


def test_a_gradient_through_it_is_refused():
    step = fstep.make_step(mlp(), classify, fstep.soap(fstep.hyper("lr", 0.01)))
    data, state = batches(3), step.init()

    def outcome(hypers):
        return train(step, data, state.replace(hypers=hypers)).params["0.weight"].sum()

    with pytest.raises(ValueError, match="No gradient goes through soap"):
        torch.func.grad(outcome)(state.hypers)
