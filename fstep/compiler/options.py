"""The arguments of `fstep.compile`."""

from dataclasses import dataclass

SWITCHES = (
    *("copies", "duplicates", "scalars", "stacks", "rows", "cross_entropy", "channels_last"),
    *("channel_sums", "serial", "replay", "leaves", "products", "attention", "convolutions"),
    *("functions", "draws", "multi_tensor", "dynamo"),
)


@dataclass(frozen=True)
class Options:
    donate: bool
    fullgraph: bool
    exact_shapes: int
    cuda_graphs: bool
    without: frozenset[str]

    def __post_init__(self) -> None:
        if not isinstance(self.exact_shapes, int) or self.exact_shapes < 1:
            raise ValueError(
                f"exact_shapes must be a whole number, 1 or more, not {self.exact_shapes!r}."
            )
        if unknown := self.without.difference(SWITCHES):
            raise ValueError(
                f"without: there is no optimization called {', '.join(sorted(map(repr, unknown)))}."
                f" They are {', '.join(SWITCHES)}."
            )
