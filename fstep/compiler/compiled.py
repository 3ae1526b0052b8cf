"""The ladders of a compiled function: for the whole, and for each stage of a step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.dynamo import DynamoRung
from fstep.compiler.errors import NotCompiled
from fstep.compiler.ladder import Ladder, Rung
from fstep.compiler.options import Options
from fstep.compiler.runtime.jit import Jitted
from fstep.compiler.wrapper import Wrapper
from fstep.core.metrics import Output
from fstep.core.state import TrainState
from fstep.step.base import stages_of
from fstep.step.grad.result import GradResult
from fstep.step.model.batches import fresh_copy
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
        self._ladder: Function
        stages = stages_of(function)
        self._source = function if stages is None else stages.loss
        if isinstance(stages, TrainStages):
            self._ladder = self._for_training(stages)
        elif isinstance(stages, EvalStages):
            ladder = self._for_loss("step", stages.evaluate, stages.loss, options)
            self._ladder = partial(_with_tensor, "seed", ladder, seed=0)
        else:
            graph = self._graph("step", function, options)
            self._ladder = self._descending(
                "step", graph, function, [self._eager("step", function)]
            )

    @property
    def compilations(self) -> int:
        return sum(graph.compilations for graph in self._graphs)

    def _run(self, state: TrainState, batch: Any, **options: Any) -> Any:
        return self._ladder(state, batch, **options)

    def _for_training(self, stages: TrainStages) -> Function:
        whole = self._graph("step", self.__wrapped__, self._options)
        in_stages = self._compile_stages(stages, whole).run

        def stage_by_stage(reason: NotCompiled, state: TrainState, batch: Any, options: Any) -> Any:
            if reason.may_be_mistake and not stages.is_collective:
                stages.run(state, batch)  # Raise it now, and not after compiling the gradients.
            return in_stages(state, batch)

        # The stages warn if they are slow, and before the state is donated.
        ladder = self._descending("step", whole, self.__wrapped__, [stage_by_stage], warns=False)
        if stages.microbatches == 1 and not stages.is_collective:
            return ladder

        # One graph would unroll the microbatches. And ranks must share the update's graph, with
        # its rounding, whatever their batches. A CUDA graph compiles the update apart anyway.
        def choose(state: TrainState, batch: Any) -> Any:
            is_graphed = self._options.cuda_graphs and state.applied.is_cuda
            return (ladder if is_graphed else in_stages)(state, batch)

        return choose

    def _compile_stages(self, stages: TrainStages, whole: Jitted) -> TrainStages:
        donating = replace(self._options, cuda_graphs=False)
        keeping = replace(donating, donate=False)

        if stages.loss_is_collective:
            keeping = replace(keeping, without=keeping.without | {"dynamo"})
        fused, accumulate = whole, stages.accumulate
        if stages.microbatches == 1 and stages.is_collective:
            # In one graph with `grad`, gathering the weights costs no Python.
            both = partial(stages.accumulate, partial(stages.grad, stages.loss))
            fused = self._graph("accumulate", both, keeping, fused=whole)

            def apart(reason: NotCompiled, state: TrainState, batch: Any, options: Any) -> Any:
                return stages.accumulate(grad, state, batch)

            accumulate = partial(
                _ignoring_first, self._descending("accumulate", fused, both, [apart])
            )

        ladder = self._for_loss("grad", stages.grad, stages.loss, keeping, lend=True, fused=fused)
        grad = partial(_with_tensor, "microbatch", ladder)
        graph = self._graph("update", stages.update, donating)
        update = self._descending(
            "update", graph, stages.update, [self._eager("update", stages.update)]
        )
        return replace(
            stages,
            grad=partial(_ignoring_first, grad),
            accumulate=accumulate,
            update=partial(_without_outputs, update),
        )

    def _for_loss(
        self, name: str, stage: Function, loss: Function, options: Options, **keywords: Any
    ) -> Ladder:
        """The ladder of a stage that calls the loss."""
        eager = partial(stage, loss)
        dynamo = DynamoRung(stage, loss, options, partial(self._report.note, name))
        graph = self._graph(name, eager, options, **keywords)
        return self._descending(name, graph, eager, [dynamo, self._eager(name, eager)])

    def _graph(self, name: str, function: Function, options: Options, **keywords: Any) -> Jitted:
        note = partial(self._report.note, name)
        self._graphs.append(Jitted(function, self._source, options, note, **keywords))
        return self._graphs[-1]

    def _eager(self, name: str, function: Function) -> Rung:
        def run(reason: NotCompiled, state: TrainState, batch: Any, options: Any) -> Any:
            if reason.is_new:
                self._report.note(name, batch, rung="eager")
            return function(state, batch, **options)

        return run

    def _descending(
        self, name: str, graph: Jitted, eager: Function, rungs: list[Rung], *, warns: bool = True
    ) -> Ladder:
        return Ladder(
            graph,
            rungs,
            eager=eager,
            note=partial(self._report.note, name),
            warn=self._warn_once if warns or self._options.cuda_graphs else lambda problem: None,
            fullgraph=self._options.fullgraph,
        )


def _ignoring_first(function: Function, first: Any, *args: Any, **kwargs: Any) -> Any:
    """A compiled stage has the stage before it compiled in."""
    return function(*args, **kwargs)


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
        result, outputs = (
            replace(result, output=replace(result.output, aux=scalars)),
            fresh_copy(outputs),
        )
    state, metrics = update(state, result)
    return state, metrics | outputs
