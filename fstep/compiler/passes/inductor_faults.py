"""What torch's tracer or Inductor gets wrong, each with its remedy.

Every back end and the Dynamo rung read this one table. A remedy is a correct rewrite, or keeps
torch's own kernel. It has no switch, so its condition is narrow.
"""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from fstep.compiler.passes import workarounds
from fstep.compiler.passes.comparisons import store_compared_values
from fstep.compiler.passes.convolutions import keep_narrow_convolutions
from fstep.compiler.passes.embeddings import keep_embedding_backward
from fstep.compiler.passes.integers import store_overflowing_ranges
from fstep.compiler.passes.interpolation import interpolate
from fstep.compiler.passes.margin_losses import multi_margin_loss, multilabel_margin_loss
from fstep.compiler.passes.overlaps import copy_overlapping_operands
from fstep.compiler.passes.scatters import keep_indexing_kernels, order_scatters
from fstep.compiler.passes.views import relax_views
from fstep.core import patches

aten = torch.ops.aten

_SAMPLERS = (torch.normal, torch.poisson, torch.binomial, torch._standard_gamma)
_UNIQUES = [getattr(o, n) for o in (torch, torch.Tensor) for n in ("unique", "unique_consecutive")]

Stage = Literal["function", "captured", "decomposition", "joint", "lowered", "dynamo", "patch"]


class Fault(NamedTuple):
    """A row of the table.

    Attributes:
        stage: When the remedy acts, which says what it is. In their order:
            "function": a mapping from torch's Python functions to those traced in their place.
            "captured": a pass over the captured graph. Dynamo's graphs do not go through these.
            "decomposition": a mapping from operations to functions that come before Inductor's
            decomposition, and return `NotImplemented` to leave a call to it.
            "joint": a pass over the decomposed forward and backward graph, before Inductor's own.
            "lowered": a pass over the graph that Inductor is about to lower.
            "dynamo": likewise, on the Dynamo rung alone.
            "patch": a context for compiling. It is told whether the graph must keep its casts.
    """

    stage: Stage
    remedy: Any
    reason: str


FAULTS = {
    "interpolation": Fault(
        "function",
        {F.interpolate: interpolate},
        "Where a scale rounds to the same size or to twice the size, some of torch's kernels go by "
        "the sizes. Their decompositions always go by the scale.",
    ),
    "hinge": Fault(
        "function",
        {F.multi_margin_loss: multi_margin_loss},
        "Its decomposition has a gradient for a score that is exactly at the margin.",
    ),
    "padded_labels": Fault(
        "function",
        {F.multilabel_margin_loss: multilabel_margin_loss},
        "Its decomposition takes each -1 that pads a target for the label 0: "
        "pytorch/pytorch#185464.",
    ),
    "samplers": Fault(
        "function",
        {f: workarounds.on_contiguous(f) for f in _SAMPLERS},
        "Their results are contiguous, but a trace gives them the layout of their arguments.",
    ),
    "masked_select": Fault(
        "function",
        dict.fromkeys(
            [torch.masked_select, torch.Tensor.masked_select], workarounds.broadcast_masked_select
        ),
        "A trace bounds the result's size by the input's, though the mask may be larger.",
    ),
    "unique": Fault(
        "function",
        {f: workarounds.along_first_dim(f) for f in _UNIQUES},
        "Along any dimension but the first, a trace has other strides than the kernel's result.",
    ),
    "embeddings": Fault(
        "captured",
        keep_embedding_backward,
        "The gradient is summed with atomic additions, in an order that differs from run to run. "
        'Under Dynamo, "scatters" covers it.',
    ),
    "narrow_convolutions": Fault(
        "captured",
        keep_narrow_convolutions,
        "Inductor convolves channels-last, where oneDNN overruns a buffer for strided 1 x 1 "
        "filters with few channels. Under Dynamo, layouts stay as they are.",
    ),
    "views": Fault(
        "captured",
        relax_views,
        "A trace records a reshape as a view, which fails if a decomposition has other strides "
        "than its operation. Dynamo records the reshape itself.",
    ),
    "ignored_input": Fault(
        "decomposition",
        {aten.addmm.default: workarounds.addmm_without_zero_terms},
        "A small `addmm` multiplies by a `beta` or `alpha` of 0, where BLAS leaves out the term "
        "and any NaN in it.",
    ),
    "large_windows": Fault(
        "decomposition",
        {
            aten.max_pool2d_with_indices.default: workarounds.max_pool(2),
            aten.max_pool3d_with_indices.default: workarounds.max_pool(3),
        },
        'A large window has the fault of "flat_indices", and its gradient goes to another entry: '
        "pytorch/pytorch#197434.",
    ),
    "attention": Fault(
        "joint",
        workarounds.store_attention_weights,
        "A softmax between two products is replaced by fused attention, whatever its dimension, "
        "the keys' permutation and the mask's `alpha`: pytorch/pytorch#196468 and #195320.",
    ),
    "zero_factor": Fault(
        "joint",
        workarounds.multiply_by_float_zero,
        "A product with the integer 0 is folded to 0, even if the other factor is NaN or infinite.",
    ),
    "compared_values": Fault(
        "joint",
        store_compared_values,
        "The gradient of a maximum goes to the entries that equal it. Inductor may compute those "
        "twice with different rounding, and then none does. Likewise for a tensor's own entries.",
    ),
    "joined_casts": Fault(
        "joint",
        workarounds.separate_casts,
        "torch 2.11 joins a cast to half precision and the cast back into none at all.",
    ),
    "scatters": Fault(
        "lowered",
        order_scatters,
        "Sums by index use atomic additions, in an order that differs from run to run.",
    ),
    "alpha": Fault(
        "lowered",
        workarounds.multiply_by_alpha,
        "A sum with a matrix product is joined into `addmm`, without the sum's `alpha`.",
    ),
    "overlaps": Fault(
        "lowered",
        copy_overlapping_operands,
        "A scatter is done in place though its values are a view of the same memory, or though a "
        "later write to that input destroys its result: pytorch/pytorch#197829 and #198094.",
    ),
    "ranges": Fault(
        "lowered",
        store_overflowing_ranges,
        "Arithmetic on `arange` is done in 32 bits, so int64 overflows and int8 does not wrap.",
    ),
    "summed_constants": Fault(
        "lowered",
        workarounds.store_summed_constants,
        "A `cumsum` of a constant is replaced by a range, without its `dtype`: "
        "pytorch/pytorch#189518.",
    ),
    "flat_indices": Fault(
        "lowered",
        workarounds.keep_flat_argmax,
        "The loops of an `argmax` over several dimensions are sorted by stride, and the index then "
        "counts in that order: pytorch/pytorch#197739.",
    ),
    "fractional_pooling": Fault(
        "lowered",
        workarounds.keep_fractional_pooling_kernels,
        "Its indices get the layout of its input, and the backward kernel takes them to be "
        'contiguous. It has the fault of "large_windows" too.',
    ),
    "average_pooling": Fault(
        "lowered",
        workarounds.keep_pooling_kernels,
        "With `ceil_mode`, the backward pass takes a window at the edge for a whole one. It also "
        "refuses a tuple of one size for all dimensions.",
    ),
    "samplers_arguments": Fault(
        "dynamo",
        workarounds.copy_samplers_arguments,
        'Inductor gives them another layout again, which brings back the fault of "samplers".',
    ),
    "bad_indices": Fault(
        "dynamo",
        keep_indexing_kernels,
        "An index out of range aborts the process on a CPU. A captured graph has clamped its own.",
    ),
    "rounding": Fault(
        "patch",
        patches.casts_kept,
        "A fused kernel keeps fp32 between operations. That skips a rounding which the model asks "
        "for, and hides an overflow of fp16.",
    ),
    "small_arguments": Fault(
        "patch",
        lambda keeps_casts: patches.accurate_near_zero(),
        "Vectorized, `expm1` is `exp(x) - 1` and `atanh` is the logarithm of a ratio. Both lose "
        "all their digits near 0.",
    ),
    "tiled_reductions": Fault(
        "patch",
        lambda keeps_casts: patches.reductions_tiled_safely(),
        "A CPU loop is vectorized though another lies between it and a reduction. Its tail then "
        "stores a whole vector, past the buffer: pytorch/pytorch#196681.",
    ),
}


def remedies(stage: Stage) -> list[Any]:
    return [fault.remedy for fault in FAULTS.values() if fault.stage == stage]


def replacements(stage: Stage) -> dict[Any, Any]:
    """The remedies of a stage at which each is a mapping, as one."""
    return {old: new for remedy in remedies(stage) for old, new in remedy.items()}
