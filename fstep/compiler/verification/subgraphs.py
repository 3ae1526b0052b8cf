"""Checking a graph that Dynamo has cut from a loss against the operations that it was made of.

The loss itself is not run again, since nothing says what the code between its graphs does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.verification.comparison import Perturbation, Precision, Values, compare
from fstep.compiler.verification.graphs import attempt
from fstep.compiler.verification.properties import epsilon_of
from fstep.compiler.verification.result import Verification
from fstep.core import nest
from fstep.step.rng import generator_devices, generators_restored


class SubgraphCheck:
    """The check of one of Dynamo's graphs: its outputs, and their gradients along a random line."""

    def __init__(self, module: fx.GraphModule) -> None:
        graph = fx.Graph()  # Compiling changes the original.
        graph.output(graph.graph_copy(module.graph, {}))
        self._module = fx.GraphModule(module, graph)
        self._names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        values = [node.meta.get("example_value") for node in module.graph.nodes]
        self._eps = epsilon_of(nest.tensors_of(values))

    def run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Verification:
        values = partial(self._values, args=args, records_grad=torch.is_grad_enabled())
        precision = Precision(self._eps, self._eps)
        eager = partial(values, self._module.forward)
        return attempt(
            lambda: compare(values(compiled, None), eager, precision), nest.tensors_of(args)
        )

    def _values(
        self, function: Any, perturb: Perturbation | None, args: Sequence[Any], records_grad: bool
    ) -> Values:
        leaves = nest.map_tensors(_copy, list(args))
        if perturb is not None:
            leaves = [perturb(leaf, self._eps, is_data=True) for leaf in leaves]
        tracked = {k: x for k, x in zip(self._names, leaves, strict=True) if _is_tracked(x)}
        devices = generator_devices(nest.tensors_of(leaves))
        with (
            generators_restored(devices),
            torch.set_grad_enabled(records_grad),
            # An activation checkpoint around the graph must not count what this saves.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            inputs = [_copy(x, is_leaf=False) if _is_tracked(x) else x for x in leaves]
            outputs = nest.tensors_of(function(*inputs))
            ends = [output for output in outputs if output.requires_grad]
            along = [torch.randn_like(end, memory_format=torch.contiguous_format) for end in ends]
            grads = (
                torch.autograd.grad(ends, [*tracked.values()], along, allow_unused=True)
                if ends
                else ()
            )
        pairs = zip(tracked, grads, strict=False)
        results = {f"result {i} of a part of the loss": x for i, x in enumerate(outputs)}
        results |= {k: x for k, x in zip(self._names, inputs, strict=True) if isinstance(x, Tensor)}
        return Values(
            {f"the gradient of {name}": grad for name, grad in pairs if grad is not None},
            {name: x.detach() for name, x in results.items()},
        )


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _copy(tensor: Tensor, *, is_leaf: bool = True) -> Tensor:
    """With the same strides, which the graph relies on."""
    extent = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (tensor.detach() if is_leaf else tensor).as_strided(
        [extent + 1 if tensor.numel() else 0], [1]
    )
    copy = memory.clone().as_strided(tensor.shape, tensor.stride())
    return copy.detach().requires_grad_(tensor.requires_grad) if is_leaf else copy
