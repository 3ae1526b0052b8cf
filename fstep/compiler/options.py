"""The arguments of `fstep.compile`."""

import math
import numbers
from dataclasses import dataclass

from fstep.core.checks import optional_number

SWITCHES = (
    *("copies", "duplicates", "scalars", "stacks", "rows", "cross_entropy", "channels_last"),
    *("channel_sums", "serial", "replay", "leaves", "products", "attention", "convolutions"),
    *("blocks", "recurrence", "functions", "draws", "multi_tensor", "branches", "dynamo"),
    "logits",
)


@dataclass(frozen=True)
class Options:
    """The checked options of one compiled function. With `dynamic=True`, `exact_shapes` is 0."""

    donate: bool
    fullgraph: bool
    exact_shapes: int
    cuda_graphs: bool
    without: frozenset[str]
    verify: bool = True
    verify_every: int | None = None
    memory_budget: float | None = None

    def __post_init__(self) -> None:
        for name in ("donate", "fullgraph", "cuda_graphs", "verify"):
            if getattr(self, name) not in (True, False, None):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        optional_number("verify_every", self.verify_every, 1)
        if (budget := self.memory_budget) is not None:
            if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
                raise TypeError(
                    f"memory_budget is a number of bytes, such as 20e9, not {budget!r}."
                )
            if not 0 < budget < math.inf:
                raise ValueError(f"memory_budget must be positive and finite, not {budget!r}.")
        if unknown := self.without.difference(SWITCHES):
            raise ValueError(
                f"without: there is no optimization called {', '.join(sorted(map(repr, unknown)))}."
                f" They are {', '.join(SWITCHES)}."
            )
