"""The shapes of batch for which a run has compiled graphs, in their order.

Two graphs may round differently, and which one serves a batch depends on the batches before it.
So a checkpoint keeps these, and the resumed run compiles the same graphs.
"""

from fstep.core.state import TrainState

# For each function and kind of batch: the batch's sizes, at each call that needed a new graph.
CompiledShapes = dict[str, list[list[int]]]


def compiled_shapes(state: TrainState) -> CompiledShapes:
    """Those of the run that the state belongs to. All its states share one `rng`."""
    return vars(state.rng).setdefault("compiled_shapes", {})
