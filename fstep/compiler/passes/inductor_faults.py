"""What torch's tracer or Inductor gets wrong, each with its remedy.

Every back end and the Dynamo rung read this one table. A remedy is a correct rewrite, or keeps
torch's own kernel. It has no switch, so its condition is narrow.
"""

from typing import Any, Literal, NamedTuple

import torch.nn.functional as F

from fstep.compiler.passes import workarounds
from fstep.compiler.passes.convolutions import keep_narrow_convolutions
from fstep.compiler.passes.embeddings import keep_embedding_backward
from fstep.compiler.passes.interpolation import interpolate
from fstep.compiler.passes.scatters import order_scatters
from fstep.compiler.passes.views import relax_views
from fstep.core import patches

Stage = Literal["function", "captured", "decomposition", "joint", "lowered", "patch"]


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
        "A decomposition may have other strides than the operation, and a view of it then fails. "
        "Dynamo records the reshape itself.",
    ),
    "zero_factor": Fault(
        "joint",
        workarounds.multiply_by_float_zero,
        "A product with the integer 0 is folded to 0, even if the other factor is NaN or infinite.",
    ),
    "compared_values": Fault(
        "joint",
        workarounds.store_compared_values,
        "The gradient of a maximum goes to the entries that equal it. Inductor may compute those "
        "twice with different rounding, and then none does.",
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
    "average_pooling": Fault(
        "lowered",
        workarounds.keep_pooling_kernels,
        "With `ceil_mode`, the backward pass takes a window at the edge for a whole one. It also "
        "refuses a tuple of one size for all dimensions.",
    ),
    "rounding": Fault(
        "patch",
        patches.casts_kept,
        "A fused kernel keeps fp32 between operations. That skips a rounding which the model asks "
        "for, and hides an overflow of fp16.",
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
