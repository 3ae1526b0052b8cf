"""What a check needs to know about a graph, taken before the passes rewrite it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.capture.trace import Trace
from fstep.compiler.memory.lives import peak_of
from fstep.compiler.ops import TORCHS_COLLECTIVES
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import hint_of, tensors_of
from fstep.compiler.verification.comparison import FP32, Precision

_TF32, _BF16 = 2.0**-10, 2.0**-7


@dataclass(frozen=True)
class Properties:
    """The facts about a traced graph that a check goes by.

    Attributes:
        gradients: See `Trace`. Likewise `backward_passes`, `has_rnn_dropout`, `has_control_flow`
            and `written`.
        mutated: The positions of the inputs that the function itself writes into.
        peak: The bytes that its operations hold at most, if they run one by one.
        has_own_collectives: Whether the loss talks to other ranks by itself.
    """

    precision: Precision
    gradients: Sequence[str]
    backward_passes: int
    has_rnn_dropout: bool
    has_control_flow: bool
    written: Sequence[Any]
    mutated: Sequence[int]
    peak: int
    has_own_collectives: bool

    @staticmethod
    def of(trace: Trace, aliases: AliasAnalysis) -> "Properties":
        nodes = list(trace.module.graph.nodes)
        inputs = trace.module.graph.find_nodes(op="placeholder")
        of_model = [node for node in nodes if not node.meta.get("is_update", True)]
        overall = epsilon_of(x for node in nodes for x in tensors_of(node))
        model = epsilon_of(x for node in of_model for x in tensors_of(node))
        return Properties(
            Precision(model if trace.gradients else overall, overall),
            trace.gradients,
            trace.backward_passes,
            trace.has_rnn_dropout,
            trace.has_control_flow,
            trace.written,
            [position for position, node in enumerate(inputs) if not aliases.is_constant(node)],
            _peak(nodes, aliases),
            any(getattr(node.target, "namespace", "") in TORCHS_COLLECTIVES for node in nodes),
        )


def epsilon_of(tensors: Iterable[Tensor]) -> float:
    """The machine epsilon of the coarsest arithmetic among these. Scalars are often fp32."""
    forms = {(x.dtype, x.is_cpu, x.ndim > 2) for x in tensors if x.is_floating_point()}
    eps = max((torch.finfo(dtype).eps for dtype, *_ in forms), default=0)
    backends: Any = torch.backends
    for _, is_cpu, may_convolve in (form for form in forms if form[0] == torch.float32):
        products = [backends.mkldnn.matmul if is_cpu else backends.cuda.matmul]
        products += [backends.mkldnn.conv if is_cpu else backends.cudnn.conv] * may_convolve
        eps = max(eps, *({"tf32": _TF32, "bf16": _BF16}.get(p.fp32_precision, 0) for p in products))
    return max(eps, FP32)


def bytes_of(tensor: Tensor) -> int:
    """A symbolic size counts as it was traced, and one that depends on the data as 0."""
    return hint_of(tensor.untyped_storage().nbytes())


def _peak(nodes: Sequence[fx.Node], aliases: AliasAnalysis) -> int:
    times = {node: time for time, node in enumerate(nodes)}
    lives: dict[Any, list[int]] = {}  # The first and the last use of a storage, and its size.
    for node, time in times.items():
        last = max(map(times.__getitem__, node.users), default=time)
        for storage, tensor in zip(aliases.of(node), tensors_of(node), strict=True):
            size = 0 if node.op == "placeholder" else bytes_of(tensor)
            life = lives.setdefault(storage, [time, time, size])
            life[1] = max(life[1], last)
    return peak_of((size, first, last + 1) for first, last, size in lives.values())
