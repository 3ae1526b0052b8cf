"""Running many functions as one compiled step, and comparing each with plain autograd."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn

import fstep
from fstep.compiler.backends.inductor.compilation import compile_for_dynamo
from fstep.step.rng import seed_for

TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3}


def compile_unchecked(step, donate=True, **options):
    """`fstep.compile` with nothing between a fault of the compiler and the test."""
    return fstep.compile(step, **{"fullgraph": True, "verify": False} | options)


@dataclass
class Case:
    """`function(*tensors)`. Those that require gradients are parameters, and the others buffers."""

    name: str
    function: Callable[..., Any]
    tensors: Sequence[Tensor]


class Cases(nn.Module):
    """A model that runs each of its cases, and gives the tensors that each has returned."""

    def __init__(self, cases):
        super().__init__()
        self.functions = [case.function for case in cases]
        self.names = [[f"{i}_{j}" for j in range(len(c.tensors))] for i, c in enumerate(cases)]
        self.unused = nn.Parameter(torch.zeros(()))  # A step needs something to train.
        for case, names in zip(cases, self.names, strict=True):
            for name, tensor in zip(names, case.tensors, strict=True):
                if tensor.requires_grad:
                    self.register_parameter(name, nn.Parameter(tensor.detach().clone()))
                else:
                    self.register_buffer(name, tensor.clone())

    def forward(self):
        return [
            _tensors_in(function(*(getattr(self, name) for name in names)))
            for function, names in zip(self.functions, self.names, strict=True)
        ]


def _tensors_in(result):
    leaves = [x for x in pytree.tree_leaves(result) if x is not None]
    return [x if isinstance(x, Tensor) else torch.scalar_tensor(x) for x in leaves]


class _WithCotangents(torch.autograd.Function):
    """A loss with the given gradients. A weighted sum would cost a loop for each output."""

    @staticmethod
    def forward(context, cotangents, unused, *outputs):
        context.cotangents = cotangents
        return unused.clone()

    @staticmethod
    def backward(context, grad):
        return None, grad, *context.cotangents


def _differentiable(outputs):
    return [x for x in itertools.chain(*outputs) if x.requires_grad]


def _loss(model, cotangents):
    outputs = model()
    wanted = _differentiable(outputs)
    cotangents = [  # A trace does not know the size of an output that depends on values.
        c if isinstance(x.numel(), int) else c.flatten()[torch.arange(x.numel())].view(x.shape)
        for x, c in zip(wanted, cotangents, strict=True)
    ]
    loss = _WithCotangents.apply(cotangents, model.unused, *wanted)
    return loss, {"outputs": fstep.Output(outputs)}


def _report_gradients(flow, opt_state):
    return flow.replace(metrics=flow.metrics | {"grads": fstep.Output(dict(flow.grads))}), opt_state


def _by_case(model, outputs, grads, buffers):
    results = [{f"output {i}": x.detach() for i, x in enumerate(own)} for own in outputs]
    for result, names in zip(results, model.names, strict=True):
        for position, name in enumerate(names):
            if name in buffers:
                result[f"buffer {position}"] = buffers[name]
            elif (grad := grads.get(name)) is not None:
                result[f"gradient {position}"] = grad.to_dense()
    return results


def with_autograd(cases, wrap=lambda model: model):
    """Each case's outputs, gradients and buffers by name, and the cotangents that were used."""
    model, generator = Cases(cases), torch.Generator()
    torch.manual_seed(seed_for(0, 0, 0))
    outputs = wrap(model)()
    wanted = _differentiable(outputs)
    cotangents = [
        torch.randn(x.shape, generator=generator.manual_seed(x.numel())).bfloat16().to(x.dtype)
        * (1 + 0.5j if x.is_complex() else 1)
        for x in wanted
    ]
    torch.autograd.backward(wanted, copy.deepcopy(cotangents))
    grads = {name: p.grad for name, p in model.named_parameters()}
    return _by_case(model, outputs, grads, dict(model.named_buffers())), cotangents


def differences(cases, **options):
    """What a compiled step gets wrong, as a message or `None` for each case, and its back end."""
    expected, cotangents = with_autograd(cases)
    model = Cases(cases)
    transform = fstep.Transform("report", lambda params, buffers: None, _report_gradients)
    step = fstep.make_step(model, _loss, transform, examples=lambda batch: 1)
    compiled = compile_unchecked(step, **options)
    state, metrics = compiled(step.init(), cotangents)
    actual = _by_case(model, metrics["outputs"].tree, metrics["grads"].tree, state.buffers)
    return list(map(_difference, cases, actual, expected)), compiled.report().rows[0].backend


def differences_under_dynamo(cases):
    """Likewise for the compiler of the Dynamo rung, which splits off the backward pass."""
    torch.compiler.reset()
    wrap = partial(torch.compile, backend=compile_for_dynamo, dynamic=False, fullgraph=True)
    return list(map(_difference, cases, with_autograd(cases, wrap)[0], with_autograd(cases)[0]))


def _difference(case, actual, expected):
    if actual.keys() != expected.keys():
        return f"it gives {list(actual)}, and not {list(expected)}"
    least = max([1e-4, *(TOLERANCES.get(x.dtype, 0) for x in expected.values())])
    for name, right in expected.items():
        tolerance = least if right.is_floating_point() or right.is_complex() else 0
        sizes = _wide(right).abs().nan_to_num(0, 0, 0)
        # A sum that cancels is as uncertain as its terms, which are about as large as the others.
        scale = max(1.0, sizes.quantile(0.9, interpolation="lower").item()) if len(sizes) else 1.0
        try:
            torch.testing.assert_close(
                actual[name], right, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        except AssertionError as error:
            if not _is_as_accurate(case, name, actual[name], right):
                return f"{name}: {' '.join(str(error).split())}"
    return None


def _is_as_accurate(case, name, actual, eager):
    """Whether eager code is about as far from float64, as where rounding breaks a tie."""
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return False
    tensors = [x.double() if x.is_floating_point() else x for x in case.tensors]
    unused = torch.manual_seed(seed_for(0, 0, 0)).get_state()
    try:
        exact = _wide(with_autograd([Case(case.name, case.function, tensors)])[0][0][name])
    except RuntimeError:  # It does not take float64.
        return False
    has_drawn = not torch.equal(torch.get_rng_state(), unused)  # Then float64 has other draws.
    most = _largest_error(eager, exact).nan_to_num(torch.inf, torch.inf)
    return not has_drawn and bool(_largest_error(actual, exact) <= 4 * most)


def _largest_error(tensor, exact):
    x = _wide(tensor)
    return (x - exact).abs().masked_fill((x == exact) | (x.isnan() & exact.isnan()), 0).max()


def _wide(tensor):
    return tensor.to_dense().flatten().to(torch.complex128)
