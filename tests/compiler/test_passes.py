"""Each graph rewrite: the graph before and after it, and a graph that it must leave alone."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fstep.compiler import passes
from fstep.compiler.passes import workarounds
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.comparisons import store_compared_values
from fstep.compiler.passes.convolutions import keep_narrow_convolutions
from fstep.compiler.passes.embeddings import keep_embedding_backward
from fstep.compiler.passes.inductor_faults import remedies
from fstep.compiler.passes.integers import store_overflowing_ranges
from fstep.compiler.passes.leaves import roll_leaves
from fstep.compiler.passes.overlaps import copy_overlapping_operands
from fstep.compiler.passes.scatters import keep_indexing_kernels, order_scatters
from fstep.compiler.passes.views import relax_views
from fstep.core.ordering import OPTIMIZATION_BARRIER

aten = torch.ops.aten

LOWERED = {rewrite for _, rewrite in passes.LOWERED_PASSES} | {*remedies("joint")}
ALL = {rewrite for _, rewrite in (*passes.PASSES, *passes.CUDA_PASSES, *passes.LOWERED_PASSES)}


def traced(function, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    for node in module.graph.nodes:
        node.meta["is_update"] = True
    return module


def operations(module):
    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    return [target.__name__.split(".")[0] for target in targets]


def rewritten(rewrites, function, *inputs):
    """The operations that the rewrites remove, and those that they add. The result must stay."""
    module = traced(function, *inputs)
    before, aliases = Counter(operations(module)), AliasAnalysis(module.graph)
    for rewrite in rewrites:
        rewrite(module.graph) if rewrite in LOWERED else rewrite(module.graph, aliases)
    module.graph.eliminate_dead_code()
    module.recompile()
    expected = function(*copy.deepcopy(inputs))
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-4, atol=1e-4)
    after = Counter(operations(module))
    return " ".join(sorted((before - after).elements())), set(after - before)


def table_gradient(rows, indices):
    return aten.embedding_dense_backward(rows, indices, 5, 1, False)


def convolution_gradients(stride):
    options = [None, [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1, [True, True, False]]
    return lambda grad, x, w: aten.convolution_backward(grad, x, w, *options)[:2]


def cross_entropy_gradient(weights):
    def gradient(logits, labels):
        logs = aten._log_softmax(logits, 1, False)
        options = [labels, weights and logits[0].abs(), 1, -100]
        loss, total = aten.nll_loss_forward(logs, *options)
        table = aten.nll_loss_backward(torch.ones_like(loss), logs, *options, total)
        return aten._log_softmax_backward_data(table, logs, 1, logits.dtype)

    return gradient


def channel_statistics(x, w):
    y = F.conv2d(x, w)
    return y.sum([0, 2, 3]), *torch.var_mean(y, [0, 2, 3], correction=0, keepdim=True)


def read_around_a_write(x):
    y = x * 2
    first = y.sum()
    y.add_(1)
    return first, y.sum()


def twice_around_a_barrier(x):
    first = x.exp()
    OPTIMIZATION_BARRIER()
    return first * x.exp()


def read_through_an_early_view(x):
    y = x * 2
    view = y[0]
    y.add_(1)
    return view + 1


def norms(*tensors, order=2):
    return torch.stack([torch.linalg.vector_norm(x, order) for x in tensors])


def matrix():
    return [torch.randn(4, 3)]


def rows():
    return [torch.randn(4, 3), torch.tensor([0, 1, 4, 4])]


def convolved(stride, dtype=torch.float32):
    shapes = [(2, 8, 8 // stride, 8 // stride), (2, 3, 8, 8), (8, 3, 1, 1)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def images(side):
    return [torch.randn(4, 3, side, side), torch.randn(16, 3, 1, 1) / 100]


def is_greatest(x):
    y = x.exp().T
    return y == y.amax(0)


def attention(x):
    powers = x[None].exp()
    return torch.bmm(powers / powers.sum(1, True), x.T[None])


def scaled_range(factor):
    options = {"start": 0, "step": 1, "dtype": torch.int64, "device": "cpu", "requires_grad": False}
    return lambda x: x + torch.ops.prims.iota(3, **options) * factor


def summed_ones(**dtype):
    return lambda x: x + torch.full([3], True).cumsum(0, **dtype)


def labelled():
    return [torch.randn(4, 3), torch.tensor([0, -100, 2, 2])]


def along_rows(indices, width=3):
    return indices[:, None].expand(-1, width)


# Rewrites, a function and its inputs, then the operations that go and those that come.
CHANGED = [
    ([passes.drop_needless_copies], lambda x: x.clone() * 2, matrix, "clone", set()),
    ([passes.drop_needless_copies], lambda x: x.exp().t().t() * 2, matrix, "t t", set()),
    (
        [passes.index_whole_rows],
        lambda x, i: torch.ones(5, 3).scatter_add_(0, along_rows(i), x).gather(0, along_rows(i)),
        rows,
        "gather scatter_add_",
        {"add_rows", "copy_", "index_select", "select"},
    ),
    (
        [passes.index_whole_rows],
        lambda x, indices: torch.ones(5, 3).index_add(0, indices, x),
        rows,
        "index_add",
        {"add_rows"},
    ),
    ([passes.merge_duplicates], lambda x: x.sum() * x.sum(), matrix, "sum", set()),
    ([passes.merge_duplicates], lambda x: torch.where(x > 0, x, x) + 1, matrix, "gt where", set()),
    (
        [keep_embedding_backward],
        table_gradient,
        rows,
        "embedding_dense_backward",
        {"embedding_backward"},
    ),
    (
        [keep_embedding_backward, passes.add_rows_in_place],
        lambda x, indices: table_gradient(x, indices) + torch.ones(5, 3),
        rows,
        "add embedding_dense_backward",
        {"add_rows"},
    ),
    (
        [keep_narrow_convolutions],
        convolution_gradients(2),
        lambda: convolved(2),
        "convolution_backward getitem",
        {"contiguous_convolution_backward"},
    ),
    (
        [passes.shorten_cross_entropy],
        cross_entropy_gradient(None),
        labelled,
        "_log_softmax_backward_data nll_loss_backward",
        {"div", "eq", "where", "unsqueeze", "_to_copy", "arange", "exp", "sub", "mul"},
    ),
    (
        [passes.gather_stacks],
        norms,
        lambda: matrix() + matrix() + matrix() + matrix(),
        "linalg_vector_norm " * 4 + "stack",
        {"norms"},
    ),
    (
        [passes.merge_duplicates, passes.gather_stacks],
        lambda *xs: norms(*(torch.where(xs[0].sum() > 0, 0, x) for x in xs)),
        lambda: matrix() + matrix() + matrix() + matrix(),
        "gt " * 3
        + "linalg_vector_norm " * 4
        + "scalar_tensor " * 3
        + "stack sum sum sum where where where",
        {"norms"},
    ),
    ([relax_views], lambda x: (x * 2).view(-1), matrix, "view", {"reshape"}),
    (
        [passes.inline_literals],
        lambda x: x * torch.tensor(3.0),
        matrix,
        "lift_fresh_copy",
        {"full"},
    ),
    (
        [passes.undo_in_place],
        lambda x: x.exp().mul_(2).add_(x),
        matrix,
        "add_ mul_",
        {"add", "mul"},
    ),
    (
        [order_scatters],
        lambda x, indices: torch.ones(5, 3).index_put([indices], x, accumulate=True),
        rows,
        "index_put",
        {"add_at"},
    ),
    (
        [passes.differentiate_channels_last],
        convolution_gradients(1),
        lambda: convolved(1),
        "getitem",
        {"inductor_force_stride_order"},
    ),
    (
        [passes.sum_channels_by_line],
        channel_statistics,
        lambda: images(32),
        "getitem getitem var_mean",
        {"sum", "mean", "sub", "mul"},
    ),
    ([workarounds.multiply_by_alpha], lambda x: x.add(x @ x[:3], alpha=0.1), matrix, "", {"mul"}),
    ([store_compared_values], is_greatest, matrix, "", {"copied"}),
    ([workarounds.store_attention_weights], attention, matrix, "", {"stored"}),
    ([workarounds.store_summed_constants], summed_ones(dtype=torch.int8), matrix, "", {"stored"}),
    ([copy_overlapping_operands], lambda x: x.slice_scatter(x[1:], end=3), matrix, "", {"copied"}),
    ([store_overflowing_ranges], scaled_range(2**30), matrix, "", {"copied"}),
    ([passes.store_across_barriers], twice_around_a_barrier, matrix, "", {"stored"}),
    ([passes.hoist_scalars], lambda x: x * x.sum().exp(), matrix, "", {"stored"}),
    ([passes.store_broadcast_lookups], lambda x, i: x[i // 2, :1].exp() * x, rows, "", {"stored"}),
]

UNCHANGED = [
    (passes.drop_needless_copies, lambda x: x.clone().add_(1) * x, matrix),
    (passes.merge_duplicates, lambda x: (x * 0.0, x * -0.0), matrix),
    (passes.drop_needless_copies, lambda x: x[:3].t() * 2, matrix),
    (passes.index_whole_rows, lambda x, i: torch.ones(5, 3).index_add(0, i, x, alpha=2), rows),
    (passes.index_whole_rows, lambda x, i: x.gather(0, along_rows(i[:2], 2)), rows),
    (passes.index_whole_rows, lambda x, i: x.gather(0, (i[:3] % 4).expand(2, 3)), rows),
    (passes.index_whole_rows, lambda x, i: x.scatter_add(0, along_rows(i[:2]), x), rows),
    (passes.merge_duplicates, read_around_a_write, matrix),
    (passes.merge_duplicates, twice_around_a_barrier, matrix),
    (passes.store_across_barriers, lambda x: x.exp() * x, matrix),
    (keep_narrow_convolutions, convolution_gradients(1), lambda: convolved(1)),
    (passes.shorten_cross_entropy, cross_entropy_gradient(True), labelled),
    (passes.gather_stacks, lambda x: norms(x, x, x, x, order=1), matrix),
    (relax_views, lambda x: (x * 2).view(-1).add_(1), matrix),
    (passes.inline_literals, lambda x: x * torch.tensor([1.0, 2.0, 3.0]), matrix),
    (passes.undo_in_place, lambda x: x.add_(1) * 2, matrix),
    (passes.undo_in_place, read_through_an_early_view, matrix),
    (order_scatters, lambda x, i: torch.ones(5, 3).index_put([i[:3]], x[:3]), rows),
    (
        passes.differentiate_channels_last,
        convolution_gradients(1),
        lambda: convolved(1, torch.float64),
    ),
    (passes.sum_channels_by_line, channel_statistics, lambda: images(8)),
    (store_compared_values, lambda x: (x.exp() == x.sin(), x.exp().amax(0) == torch.inf), matrix),
    (workarounds.store_attention_weights, lambda x: (x[None] / 2).bmm(x.T[None]), matrix),
    (workarounds.store_summed_constants, summed_ones(), matrix),
    (copy_overlapping_operands, lambda x: x.slice_scatter(x[1:] * 2, end=3), matrix),
    (store_overflowing_ranges, scaled_range(2**29), matrix),
    (passes.store_broadcast_lookups, lambda x, i: x[i // 2].exp() * x * x[0], rows),
    (passes.hoist_scalars, lambda x: x * x.sum(0), matrix),
    (workarounds.multiply_by_alpha, lambda x: x.add(x.exp(), alpha=0.1), matrix),
]


def pooled(x, _, ceil_mode):
    options = [[2, 2], [2, 2], [0, 0], ceil_mode, True, None]
    return aten.avg_pool2d_backward(aten.avg_pool2d(x[None], *options), x[None], *options)


# A rewrite and a function of `rows()`, then the nodes that are left to torch's kernels.
MARKED = [
    (keep_indexing_kernels, lambda x, indices: x[indices - 1].exp(), ["index"]),
    (
        workarounds.keep_fractional_pooling_kernels,
        lambda x, _: F.fractional_max_pool2d(x[None], 2, output_size=2),
        ["fractional_max_pool2d"],
    ),
    (workarounds.keep_flat_argmax, lambda x, _: (x.argmax(), x.argmin(0)), ["argmax"]),
    (workarounds.keep_pooling_kernels, lambda *x: pooled(*x, True), ["avg_pool2d_backward"]),
    (workarounds.keep_pooling_kernels, lambda *x: pooled(*x, False), []),
]


def name(value):
    return getattr(value[-1] if value and isinstance(value, list) else value, "__name__", "")


@pytest.mark.parametrize(("rewrites", "function", "inputs", "gone", "new"), CHANGED, ids=name)
def test_the_graph_before_and_after(rewrites, function, inputs, gone, new):
    assert rewritten(rewrites, function, *inputs()) == (gone, new)


@pytest.mark.parametrize(("rewrite", "function", "inputs"), UNCHANGED, ids=name)
def test_a_graph_that_must_stay(rewrite, function, inputs):
    assert rewritten([rewrite], function, *inputs()) == rewritten([], function, *inputs())


def test_every_pass_has_a_case():
    assert {rewrites[-1] for rewrites, *_ in CHANGED} | {case[0] for case in MARKED} >= ALL - {
        passes.chunk_logits  # See test_logits.py.
    }


@pytest.mark.parametrize(("rewrite", "function", "expected"), MARKED, ids=name)
def test_what_is_left_to_torchs_kernels(rewrite, function, expected):
    graph = traced(function, *rows()).graph
    rewrite(graph)
    assert [node.name for node in graph.nodes if node.meta.get("should_fallback")] == expected


def test_the_same_arithmetic_on_three_leaves_becomes_one_loop_body():
    def update(*leaves):
        scale = norms(*leaves).sum()
        return [(leaf * scale).tanh() for leaf in leaves]

    module = traced(update, torch.randn(3), torch.randn(2, 4), torch.randn(5))
    rolled = roll_leaves(module, AliasAnalysis(module.graph), 1, enabled=True)
    assert operations(module).count("tanh") == 3
    assert "tanh" not in operations(rolled.main)
    assert [operations(body.module) for body in {loop.body for loop in rolled.loops}] == [
        ["mul", "tanh"]
    ]
    assert [loop.size for loop in rolled.loops] == [3, 8, 5]
