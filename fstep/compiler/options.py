"""The arguments of `fstep.compile`."""

from dataclasses import dataclass

from fstep.core.checks import optional_number

SWITCHES = (
    *("copies", "duplicates", "scalars", "stacks", "rows", "cross_entropy", "channels_last"),
    *("channel_sums", "serial", "replay", "leaves", "products", "attention", "convolutions"),
    *("blocks", "recurrence", "functions", "draws", "multi_tensor", "branches", "dynamo"),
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

    def __post_init__(self) -> None:
        for name in ("donate", "fullgraph", "cuda_graphs", "verify"):
            if getattr(self, name) not in (True, False, None):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        optional_number("verify_every", self.verify_every, 1)
        if unknown := self.without.difference(SWITCHES):
            raise ValueError(
                f"without: there is no optimization called {', '.join(sorted(map(repr, unknown)))}."
                f" They are {', '.join(SWITCHES)}."
            )
