"""Rewrites of a traced graph. Each is a module with one function, and keeps the graph's meaning."""

from fstep.compiler.passes.copies import drop_needless_copies
from fstep.compiler.passes.duplicates import merge_duplicates
from fstep.compiler.passes.embeddings import keep_embedding_backward
from fstep.compiler.passes.scalars import hoist_scalars
from fstep.compiler.passes.scatters import order_scatters
from fstep.compiler.passes.views import relax_views

# In order. Each takes the graph, which still has in-place operations, and its `Memory`.
PASSES = (drop_needless_copies, merge_duplicates, keep_embedding_backward, relax_views)

# These run inside Inductor, on the graph without in-place operations that it has decomposed.
LOWERED_PASSES = (order_scatters, hoist_scalars)
