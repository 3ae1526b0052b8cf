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
    **dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce"], "a parameter cannot be CSR"),
}

# torch seeds each random operator anew. Here the step seeds them all, and the reference likewise.
operators.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def cases_by_entry(dtype, wanted=lambda name: True):
    """A list of cases for each operator and module, in a seeded order that has small ones last."""
    entries = [(op.full_name, partial(_operator_cases, op)) for op in operators.op_db]
    entries += [(module.name, partial(_module_cases, module)) for module in module_db]
    for name, make in entries:
        if wanted(name) and name not in SKIPPED:
            torch.manual_seed(0)
            random.seed(0)
            cases = [Case(f"{name}[{i}]", *case) for i, case in enumerate(make(dtype))]
            random.Random(0).shuffle(cases)
            yield sorted(cases, key=lambda case: not any(x.numel() > 1 for x in case.tensors))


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
