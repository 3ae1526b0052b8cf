"""Which sizes of a batch are symbolic, in each of a function's graphs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fstep.compiler.capture.arguments import Place
from fstep.core.shapes import CompiledShapes

Sizes = Mapping[Place, int]

_MOST_ONES = 3  # They can make eight patterns.


class Candidate(NamedTuple):
    """A graph that may serve a call, whether or not it has been compiled.

    Attributes:
        position: Its place in the history.
        symbols: For each symbolic size, the places that have it.
        hints: The value with which each symbol is traced.
    """

    position: int
    symbols: list[list[Place]]
    hints: list[int]


class ShapeHistory:
    """The sizes of the calls that have needed a new graph. They alone decide what each graph is.

    The first `exact_shapes` of them get a graph for their sizes alone. With 0, every size is
    symbolic from the start.
    """

    def __init__(self, name: str, exact_shapes: int) -> None:
        self._name, self._exact_shapes = name, exact_shapes
        self._entries: list[list[int]] = []
        self._known: dict[int, tuple[Candidate, Sizes]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def share_with(self, run: CompiledShapes) -> None:
        """Let a run's checkpoints have the history, after taking what a restored one knows."""
        known = run.get(self._name, self._entries)
        if known[: len(self._entries)] == self._entries:
            self._entries = known
        run[self._name] = self._entries

    def candidates(self, sizes: Sizes) -> Iterator[Candidate]:
        """The graphs whose fixed sizes are these, the oldest first. The last is a new one."""
        for position in range(len(self._entries) + 1):
            candidate, entry = self._known.get(position) or self._candidate(position, sizes)
            traced = dict(entry)
            for places in candidate.symbols:
                traced |= dict.fromkeys(places, max(sizes[places[0]], 2))
            if traced == sizes:
                yield candidate

    def has_too_many_ones(self, sizes: Sizes) -> bool:
        """Whether so many sizes are 0 or 1 at times, each by itself, that graphs would not last."""
        columns = [
            c for c in zip(*self._entries, sizes.values(), strict=True) if min(c) <= 1 < max(c)
        ]
        # Two calls cannot show that many sizes differ, but they can show them going opposite ways.
        are_opposed = len({column[-1] <= 1 for column in columns}) > 1
        return len(set(columns)) > _MOST_ONES or (are_opposed and len(columns) > 2**_MOST_ONES)

    def add(self, sizes: Sizes) -> None:
        self._entries.append(list(sizes.values()))

    def _candidate(self, position: int, sizes: Sizes) -> tuple[Candidate, Sizes]:
        entries: list[Sizes] = [dict(zip(sizes, entry, strict=True)) for entry in self._entries]
        entry = [*entries, sizes][position]
        symbols = self._symbols(entries[:position], entry)
        candidate = Candidate(position, symbols, [entry[places[0]] for places in symbols])
        if position < len(entries):
            self._known[position] = candidate, entry
        return candidate, entry

    def _symbols(self, earlier: list[Sizes], sizes: Sizes) -> list[list[Place]]:
        if len(earlier) < self._exact_shapes:
            return []
        places = [place for place in sizes if sizes[place] > 1]  # 0 and 1 broadcast.
        if not self._exact_shapes:
            return [[place] for place in places]
        values = {place: (*(entry[place] for entry in earlier), sizes[place]) for place in sizes}
        varied = {place for place in sizes if len(set(values[place])) > 1}
        # Where a length varies, so will the width beside it, and the last batch will be short.
        ragged = {leaf for leaf, dim in varied if dim}
        # Sizes that have always agreed share a symbol.
        groups: dict[Any, list[Place]] = defaultdict(list)
        for leaf, dim in places:
            if (leaf, dim) in varied:
                groups[values[leaf, dim]].append((leaf, dim))
            elif leaf in ragged or (ragged and dim == 0):
                groups[values[leaf, dim], dim].append((leaf, dim))
        return list(groups.values())
