"""Checks of the multi-tensor kernels against eager code, for Triton's interpreter and for a GPU."""

import math

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fstep.compiler.backends.cuda.multi_tensor.launcher import MultiTensor
from fstep.compiler.backends.cuda.multi_tensor.operations import is_view, operation_of
from fstep.compiler.passes.alias_analysis import AliasAnalysis

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 3.0, 1e-3, 300.0, math.inf, -math.inf, math.nan]

OF_ANY_DTYPE = [
    *(torch.add, torch.mul, torch.maximum, torch.minimum, torch.eq, torch.ne, torch.lt, torch.ge),
    *(torch.logical_and, torch.logical_or, lambda a, b: torch.logical_not(a)),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: torch.where(a > b, 1, b),
    lambda a, b: a.bool(),
    lambda a, b: a.double() * 0.1,
    lambda a, b: a.bfloat16(),
    lambda a, b: a * 2.5,
    lambda a, b: a.masked_fill(a > b, 1),
    lambda a, b: torch.full_like(a, 1) * b,
]
OF_NUMBERS = [
    *(torch.sub, torch.true_divide),
    lambda a, b: torch.add(a, b, alpha=3),
    lambda a, b: 1 - a,
    lambda a, b: a.abs() * b.sign(),
    lambda a, b: -a,
    lambda a, b: a**2,
    lambda a, b: a.clamp(-1, 2),
    lambda a, b: a.clamp_min(b),
    lambda a, b: a % 3,
    lambda a, b: a % -3,
    lambda a, b: a // 2,
    lambda a, b: F.relu(a),
]
OF_FLOATS = [
    lambda a, b: torch.lerp(a, b, 0.1),
    lambda a, b: torch.lerp(a, b, b.clamp(0, 1).nan_to_num()),
    lambda a, b: torch.addcmul(a, a, b, value=0.3),
    lambda a, b: torch.addcdiv(a, a, b, value=-0.3),
    lambda a, b: 0.9**a,
    lambda a, b: a.abs() ** 0.3,
    lambda a, b: a.isfinite() & ~b.isnan() | b.isinf(),
    lambda a, b: a.nan_to_num(),
    *(
        lambda a, b, name=name: getattr(torch, name)(a)
        for name in "sqrt rsqrt reciprocal exp log log1p cos tanh sigmoid floor ceil round".split()  # noqa: SIM905
    ),
]
REDUCTIONS = [
    *(torch.sum, torch.mean, torch.max, torch.min, torch.any, torch.all),
    *(
        lambda x, order=order: torch.linalg.vector_norm(x, order)
        for order in (2, 1, 0, 3.5, math.inf, -math.inf)
    ),
    lambda x: (x > 0).sum(),
    lambda x: x.isfinite().all(),
]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool]


def check(function, *inputs):
    """The kernels compute all of `function`, and give eager code's results and writes."""
    device = inputs[0].device
    graph = make_fx(lambda *own: list(function(*own)), tracing_mode="fake")(*inputs).graph
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not torch.ops.aten.copy_.default:
            assert is_view(node) or operation_of(node, device), node.format_node()
    ours, theirs = [x.clone() for x in inputs], [x.clone() for x in inputs]
    results = MultiTensor(graph, AliasAnalysis(graph), device)(ours)
    torch.testing.assert_close([*results, *ours], [*function(*theirs), *theirs], equal_nan=True)


def check_elementwise(dtype, device):
    values = torch.tensor(SPECIAL if dtype.is_floating_point else SPECIAL[:-3]).to(device, dtype)
    a, b = (x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))
    functions = OF_ANY_DTYPE + OF_NUMBERS * (dtype != torch.bool)
    functions += OF_FLOATS * dtype.is_floating_point
    check(lambda a, b: [function(a, b) for function in functions], a, b)


def check_reductions(size, special, device):
    x = torch.rand(size, device=device) + 0.5
    x[size // 2] = special
    check(lambda x: [function(x) for function in REDUCTIONS], x)


def swap(a, b, count):
    new_a, new_b = b.clone(), a.clone()
    a.copy_(new_a), b.copy_(new_b)
    return []


def written_scalar_that_leaves_read(a, b, count):
    news = a * count, b + count, count + 1
    count.copy_(news[2]), a.copy_(news[0]), b.copy_(news[1])
    return []


def shifted(a, b, count):
    new = torch.cat([a[1:], a[:1]]) + b[0]
    other = b + a[-1]
    a.copy_(new), b.copy_(other)
    return []


def one_entry_of_a_result(a, b, count):
    doubled = a * 2
    return [doubled - doubled[3], doubled, doubled[5:9], count.expand(3) + 1]


def norm_of_norms_twice(a, b, count):
    for _ in range(2):
        norm = torch.stack([a.norm(), b.norm()]).norm()
        a, b = a / norm, b * (norm + count)
    return [a, b, norm]


def scalar_beside_a_narrower_leaf(a, b, count):
    return [a.half() * (count / 7).double(), (count / 7).double() * a[0], a.view(-1, 2).t() * 3]


DEPENDENCIES = [
    *(swap, written_scalar_that_leaves_read, shifted, one_entry_of_a_result),
    *(norm_of_norms_twice, scalar_beside_a_narrower_leaf),
]


def check_dependencies(function, device):
    a, b = torch.randn(2, 5000, device=device)
    check(function, a.clone(), b.clone(), torch.tensor(3, device=device))
