"""Rewrites of a traced graph. Each keeps the graph's meaning.

They are listed in order, each with the switch that turns it off. Those without a switch mend what
Inductor would get wrong, as `inductor_faults` lists it, or hold it to the optimization barriers.
"""

from collections.abc import Callable, Sequence

from fstep.compiler.passes.channels import sum_channels_by_line
from fstep.compiler.passes.copies import drop_needless_copies
from fstep.compiler.passes.cross_entropy import shorten_cross_entropy
from fstep.compiler.passes.duplicates import merge_duplicates
from fstep.compiler.passes.embeddings import add_rows_in_place
from fstep.compiler.passes.in_place import undo_in_place
from fstep.compiler.passes.inductor_faults import remedies
from fstep.compiler.passes.layouts import differentiate_channels_last
from fstep.compiler.passes.literals import inline_literals
from fstep.compiler.passes.logits.chunks import chunk_logits
from fstep.compiler.passes.lookups import store_broadcast_lookups
from fstep.compiler.passes.phases import store_across_barriers
from fstep.compiler.passes.rows import index_whole_rows
from fstep.compiler.passes.scalars import hoist_scalars
from fstep.compiler.passes.stacks import gather_stacks

Passes = Sequence[tuple[str | None, Callable[..., None]]]

# Each takes the graph, which still has in-place operations, and its `AliasAnalysis`.
PASSES: Passes = (
    ("copies", drop_needless_copies),
    ("duplicates", merge_duplicates),
    *((None, remedy) for remedy in remedies("captured")),
    ("logits", chunk_logits),
    ("rows", add_rows_in_place),
    ("rows", index_whole_rows),
    ("cross_entropy", shorten_cross_entropy),
    ("stacks", gather_stacks),
)

CUDA_PASSES: Passes = (
    ("multi_tensor", inline_literals),
    ("multi_tensor", undo_in_place),
    *((switch, rewrite) for switch, rewrite in PASSES if switch not in ("rows", "stacks")),
)

# These run inside Inductor, on the graph without in-place operations that it has decomposed.
LOWERED_PASSES: Passes = (
    *((None, remedy) for remedy in remedies("lowered")),
    ("channels_last", differentiate_channels_last),
    ("channel_sums", sum_channels_by_line),
    ("scalars", store_broadcast_lookups),
    ("scalars", hoist_scalars),
    (None, store_across_barriers),
)


def chosen(passes: Passes, off: frozenset[str]) -> list[Callable[..., None]]:
    return [rewrite for switch, rewrite in passes if switch not in off]
