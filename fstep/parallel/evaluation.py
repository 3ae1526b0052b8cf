"""The strategy of an evaluation step on a mesh."""

from typing import Any

from fstep.core import TrainState
from fstep.distributed.sharding import RowSharding, sharding_of
from fstep.parallel.block_exchange import BlockExchange, BlockPlan
from fstep.parallel.mesh import MeshStrategy
from fstep.step.exchange import Exchange


class MeshEvaluation(MeshStrategy):
    """The strategy that gathers weights by block, if it is given a state that has them split."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._plans: dict[tuple[str, ...], BlockPlan | None] = {}

    def needs_others(self, state: TrainState) -> bool:
        return self._plan_for(state) is not None

    def begin_pass(self, state: TrainState, **options: bool) -> Exchange:
        plan = self._plan_for(state)
        return Exchange() if plan is None else BlockExchange(plan, state, None)

    def _plan_for(self, state: TrainState) -> BlockPlan | None:
        rows, weights = RowSharding(self.mesh), state.params | state.frozen
        names = tuple(name for name, leaf in weights.items() if sharding_of(leaf) == rows)
        if names not in self._plans:
            self._plans[names] = BlockPlan.of(self.binding, set(names), (), rows, gathers=True)
        return self._plans[names]
