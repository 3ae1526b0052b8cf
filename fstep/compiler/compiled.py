"""The ladders of a compiled function: for the whole, and for each stage of a step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.capture.branches import Policy
from fstep.compiler.dynamo import DynamoRung
from fstep.compiler.errors import MemoryBudgetError, NotCompiled
from fstep.compiler.ladder import Ladder, Rung
from fstep.compiler.options import Options
from fstep.compiler.runtime.jit import Jitted
from fstep.compiler.wrapper import Wrapper
from fstep.core import Output, TrainState, nest
from fstep.core.internals import dtensor_parts, is_dtensor
from fstep.step.apply import Apply
from fstep.step.base import stages_of
from fstep.step.grad.result import GradResult
from fstep.step.model.batches import fresh_copy
from fstep.step.scan import Iteration
from fstep.step.stages import EvalStages, TrainStages

Function = Callable[..., Any]


class Compiled(Wrapper):
    """A function whose calls take the highest of these rungs that works:

    1. The whole step as one graph.
    2. Each stage as a graph. A stage that cannot be one goes on down alone.
    3. The loss through Dynamo, with graph breaks.
    4. Eager code.
    """

    def __init__(self, function: Function, options: Options, obstacle: str = "") -> None:
        super().__init__(function, options, obstacle)
        self._graphs: list[Jitted] = []
        self._policy = Policy(follows="branches" not in options.without)
        stages = stages_of(function)
        self._source = function if stages is None else stages.loss
        if isinstance(function, Apply | Iteration):
            self._source = function.fn
        whole = self._ladder("step", function, options)
        self._call = whole
        if isinstance(stages, TrainStages):
            self._call = self._for_training(whole, stages)
        elif isinstance(stages, EvalStages):
            dynamo = DynamoRung(stages.evaluate, stages.loss, options, whole.note)
            whole.rungs = self._below_graphs(dynamo, *whole.rungs)
            self._call = partial(_with_tensor, "seed", whole, seed=0)
        elif isinstance(function, Apply):
            self._call = partial(_forward, whole)

    @property
    def compilations(self) -> int:
        return sum(graph.compilations for graph in self._graphs)

    def repeat(
        self, state: TrainState, batch: Any, scanned: Any, length: int
    ) -> tuple[TrainState, Any, int] | None:
        """`Jitted.repeat` of the whole function, unless some of the calls are to be checked."""
        return None if self._every else self._graphs[0].repeat(state, batch, scanned, length)

    def _for_training(self, whole: Ladder, stages: TrainStages) -> Function:
        donating = replace(self._options, cuda_graphs=False)
        off = donating.without | ({"dynamo"} if stages.loss_is_collective else set())
        keeping = replace(donating, donate=False, without=off)
        eager_grad = partial(stages.grad, stages.loss)
        # Under a mesh, `accumulate` gathers the weights, which costs less in one graph with `grad`.
        accumulate = partial(stages.accumulate, eager_grad)
        beside = partial(_beside_gradients, stages.microbatches, self._options.donate)
        fused = self._ladder("accumulate", accumulate, keeping, whole, beside=beside)
        is_fused = stages.is_collective and stages.microbatches == 1
        above = fused if is_fused else whole
        grad = self._ladder("grad", eager_grad, keeping, above, lend=True, beside=beside)
        # The update's batch is the gradients, whose sizes `dynamic=True` must not make symbolic.
        exact = replace(donating, exact_shapes=max(donating.exact_shapes, 1))
        update = self._ladder("update", stages.update, exact)
        apart = partial(stages.accumulate, partial(_with_tensor, "microbatch", grad))

        def in_stages(state: TrainState, batch: Any) -> Any:
            return _without_outputs(update, state, (fused if is_fused else apart)(state, batch))

        whole.rungs = [Rung("stage by stage", in_stages)]
        fused.rungs = [Rung("stage by stage", apart)]
        dynamo = DynamoRung(stages.grad, stages.loss, keeping, grad.note)
        grad.rungs = self._below_graphs(dynamo, *grad.rungs)
        whole.checks_eagerly = not stages.is_collective  # Or an error would wait for a compile.
        whole.warn = whole.warn if self._options.cuda_graphs else None  # A slow stage warns itself.
        if stages.microbatches == 1 and not stages.is_collective:
            return whole

        # One graph would unroll the microbatches. And ranks must share the update's graph, with
        # its rounding, whatever their batches. A CUDA graph compiles the update apart anyway.
        def choose(state: TrainState, batch: Any) -> Any:
            is_graphed = self._options.cuda_graphs and state.applied.is_cuda
            return (whole if is_graphed else in_stages)(state, batch)

        return choose

    def _ladder(
        self, name: str, eager: Function, options: Options, above: Ladder | None = None, **more: Any
    ) -> Ladder:
        """A ladder with the two rungs that every function has: one graph, and eager code."""
        note = partial(self._report.note, name)
        fused = above.graph if above else None
        source = getattr(self._source, "__qualname__", type(self._source).__name__)
        known_as = f"{type(self.__wrapped__).__name__} {source} {name}"
        more |= {"name": known_as, "policy": self._policy, "fused": fused}
        graph = Jitted(eager, self._source, options, note, **more)
        self._graphs.append(graph)
        warn = self._warn_once, self._warn_of_mismatch
        rungs = self._below_graphs(Rung("eager", eager))
        return Ladder(graph, note, *warn, options.fullgraph, rungs=rungs)

    def _below_graphs(self, *rungs: Rung) -> list[Rung]:
        return (
            list(rungs) if self._options.memory_budget is None else [_Unplanned("", rungs[0].run)]
        )


class _Unplanned(Rung):
    """What takes the place of the rungs whose memory is not planned, under a budget."""

    def objection(self, failure: NotCompiled, state: TrainState) -> str | None:
        raise MemoryBudgetError(
            f"memory_budget needs a graph to plan, and this call cannot be one: {failure}. "
            f"{failure.fix} Or leave the budget out, and use make_step(remat=...)."
        )


def _beside_gradients(microbatches: int, donate: bool, state: TrainState, batch: Any) -> int:
    """What a step in stages holds at most beside the graph of its gradients: the rest of the batch,
    and either two sums of the microbatches' gradients or a second state."""

    def size(tree: Any, least_itemsize: int = 1) -> int:
        tensors = [dtensor_parts(x)[0] if is_dtensor(x) else x for x in nest.tensors_of(tree)]
        return sum(x.numel() * max(x.itemsize, least_itemsize) for x in tensors)

    sums = 2 * size(state.params, 4) if microbatches > 1 else 0
    second = 0 if donate else size((state.params, state.buffers, state.opt_state))
    return (microbatches - 1) * size(batch) + max(sums, second)


def _forward(ladder: Ladder, state: TrainState, batch: Any, *, seed: Any = None) -> Any:
    """A graph keeps no history, so a call that autograd is to follow runs eagerly."""
    tensors = [batch] if type(batch) is Tensor else nest.tensors_of(batch)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return ladder.graph.function(state, batch, seed=seed)
    if seed is None:
        return ladder(state, batch)
    return _with_tensor("seed", ladder, state, batch, seed=seed)


def _with_tensor(name: str, function: Function, /, *args: Any, **options: Any) -> Any:
    """Pass an integer option as a tensor, so that one graph serves all its values."""
    if name in options and not isinstance(options[name], Tensor):
        options[name] = torch.tensor(options[name], device="cpu")
    return function(*args, **options)


def _without_outputs(update: Function, state: TrainState, result: GradResult) -> Any:
    """Take the `Output`s past the update, whose graph then never depends on the batch's shape."""
    aux = result.output.aux
    outputs = {name: metric for name, metric in aux.items() if isinstance(metric, Output)}
    if outputs:
        scalars = {name: metric for name, metric in aux.items() if name not in outputs}
        result = replace(result, output=replace(result.output, aux=scalars))
        outputs = fresh_copy(outputs)  # One may be a leaf of the state that is donated.
    state, metrics = update(state, result)
    return state, metrics | outputs
