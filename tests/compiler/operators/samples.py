"""torch's own samples of its operators and modules, as cases.

Importing them freezes torch's global flags, so only a process of its own may.
"""

import random
from functools import partial

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.testing._internal import common_methods_invocations as operators
from torch.testing._internal.common_modules import module_db

from tests.compiler.operators.cases import Case

_UNINITIALIZED = "its result is uninitialized memory"
SKIPPED = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "empty_permuted"], _UNINITIALIZED),
    **dict.fromkeys(["new_empty", "new_empty_strided"], _UNINITIALIZED),
    **{op.full_name: "it runs only on a GPU" for op in operators.op_db if "jiterator" in op.name},
    **dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce"], "a parameter cannot be CSR"),
}

# torch seeds each random operator anew. Here the step seeds them all, and the reference likewise.
operators.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def cases_of(name, dtype):
    """The cases of an operator or a module, in a seeded order that has the tiny ones last."""
    torch.manual_seed(0)
    random.seed(0)
    cases = [Case(f"{name}[{i}]", *case) for i, case in enumerate(ENTRIES[name](dtype))]
    random.Random(0).shuffle(cases)
    return sorted(cases, key=lambda case: not any(x.numel() > 1 for x in case.tensors))


def awkward(case):
    """The case on inputs that torch's samples avoid, and with which some faults begin.

    They are small whole numbers, with ties and zeros. They are transposed, and so are the
    gradients of the outputs, which are also broadcast along one dimension.
    """

    def changed(x):
        if not x.is_floating_point() or x.layout != torch.strided:
            return x
        y = x.detach()
        y = (y / 3).round() if y.numel() and y.abs().max() > 3 else (y * 2).round() / 2
        return _reversed(_reversed(y).contiguous()).requires_grad_(x.requires_grad)

    def summed(y):
        return (y.detach(), _reversed(y).sum(0)) if y.requires_grad and y.ndim else y

    def run(*tensors):
        return pytree.tree_map_only(Tensor, summed, case.function(*tensors))

    return Case(f"{case.name}, awkward", run, list(map(changed, case.tensors)))


def _reversed(x):
    return x.permute(list(reversed(range(x.ndim))))


def _operator_cases(op, dtype):
    supported = op.supported_dtypes("cpu")
    others = [torch.int64, torch.complex64] if dtype == torch.float32 else []
    for dtype in [d for d in [dtype, *others] if d in supported][:1]:  # noqa: B020
        differentiates = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for sample in op.sample_inputs("cpu", dtype, requires_grad=differentiates):
            run = partial(_run_operator, op, sample.output_process_fn_grad)
            yield _over_tensors(run, ((sample.input, *sample.args), sample.kwargs))


def _run_operator(op, without_ambiguity, args, kwargs):
    return without_ambiguity(op(*args, **kwargs))


def _module_cases(info, dtype):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, **options):
            making, calling = sample.constructor_input, sample.forward_input
            module = info.module_cls(*making.args, **making.kwargs).to(dtype).train(training)
            if info.is_lazy:
                module(*calling.args, **calling.kwargs)
            weights = dict(module.named_parameters()) | dict(module.named_buffers())
            run = partial(torch.func.functional_call, module)
            yield _over_tensors(run, (weights, calling.args, calling.kwargs))


def _over_tensors(function, arguments):
    """`function(*arguments)` as a function of the tensors among them, and those tensors."""
    leaves, structure = pytree.tree_flatten(arguments, lambda x: isinstance(x, torch.Size))

    def run(*tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return function(*pytree.tree_unflatten(filled, structure))

    return run, [leaf for leaf in leaves if isinstance(leaf, Tensor)]


_ALL = {op.full_name: partial(_operator_cases, op) for op in operators.op_db}
_ALL |= {module.name: partial(_module_cases, module) for module in module_db}
ENTRIES = {name: make for name, make in _ALL.items() if name not in SKIPPED}
