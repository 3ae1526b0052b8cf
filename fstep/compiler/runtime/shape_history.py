"""Which sizes of a batch are symbolic, in each of a function's graphs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fstep.compiler.capture.arguments import Place
from fstep.core.shapes import CompiledShapes

Sizes = Mapping[Place, int]

_MOST_APART = 3  # So many sizes can be 1, or equal, in about as many ways as there may be graphs.
_MOST_RAGGED_GRAPHS = 2
_TRACES_RAGGED = torch.__version__ >= "2.13"  # Before, the size-oblivious mode gets slices wrong.


class Candidate(NamedTuple):
    """A graph that may serve a call, whether or not it has been compiled.

    Attributes:
        position: Its place in the history.
        symbols: For each symbolic size, the places that have it.
        hints: The value with which each symbol is traced.
        lists: The numbers of the symbols that are one size in each of a list's items.
    """

    position: int
    symbols: list[list[Place]]
    hints: list[int]
    lists: list[list[int]]


class ShapeHistory:
    """The sizes of the calls that have needed a new graph. They alone decide what each graph is.

    The first `exact_shapes` of them get a graph for their sizes alone. With 0, every size is
    symbolic from the start.

    Args:
        types: For each leaf, a value that it shares with its counterparts in a list's other items.
    """

    def __init__(self, name: str, exact_shapes: int, types: Sequence[Hashable]) -> None:
        self._name, self._exact_shapes, self._types = name, exact_shapes, types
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
            traced, least = dict(entry), 0 if candidate.lists else 2
            for places in candidate.symbols:
                traced |= dict.fromkeys(places, max(sizes[places[0]], least))
            if traced == sizes:
                yield candidate

    def is_too_ragged(self, position: int) -> bool:
        """Whether the graphs for a list's items before this one have failed to last."""
        earlier = [self._known[at][0] for at in range(position)]
        return sum(bool(candidate.lists) for candidate in earlier) >= _MOST_RAGGED_GRAPHS

    def add(self, sizes: Sizes) -> None:
        self._entries.append(list(sizes.values()))

    def _candidate(self, position: int, sizes: Sizes) -> tuple[Candidate, Sizes]:
        entries: list[Sizes] = [dict(zip(sizes, entry, strict=True)) for entry in self._entries]
        entry = [*entries, sizes][position]
        earlier = entries[:position]
        ragged = self._ragged_places(earlier, entry)
        symbols = [[place] for place in ragged] or self._symbols(earlier, entry)
        hints = [entry[places[0]] for places in symbols]
        lists = defaultdict(list)
        for number, (leaf, dim) in enumerate(ragged):
            lists[self._types[leaf], dim].append(number)
        candidate = Candidate(position, symbols, hints, list(lists.values()))
        if position < len(entries):
            self._known[position] = candidate, entry
        return candidate, entry

    def _ragged_places(self, earlier: list[Sizes], sizes: Sizes) -> list[Place]:
        """If many leaves of one type vary apart, the sizes that vary in any leaf of their type.

        Among so many, some agree, stay the same or are 1 by mere chance.
        """
        courses: dict[Any, set[tuple[int, ...]]] = defaultdict(set)
        for (leaf, dim), size in sizes.items():
            if len(set(values := (*(entry[leaf, dim] for entry in earlier), size))) > 1:
                courses[self._types[leaf], dim].add(values)
        are_few = all(len(x) <= _MOST_APART for x in courses.values())
        if len(earlier) < self._exact_shapes or are_few or not _TRACES_RAGGED:
            return []
        places = [(leaf, dim) for leaf, dim in sizes if (self._types[leaf], dim) in courses]
        return [place for place in places if sizes[place] >= 0]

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
