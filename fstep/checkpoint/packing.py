"""Many small leaves as one array for each dtype. Orbax takes a millisecond for any array."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from fstep.checkpoint.arrays import Array, Spec

_SMALL = 1 << 16  # Bytes.
_FEW = 256  # So many keep their own arrays, which are simpler to read without fstep.


def array_name(name: str, spec: Spec, offset: int | None) -> str:
    """The array that has a leaf's values. No field of a state is called "packed"."""
    return name if offset is None else f"packed/{spec.dtype}"


def pack(
    arrays: Mapping[str, Array], specs: Mapping[str, Spec]
) -> tuple[dict[str, Array], dict[str, int]]:
    """The arrays to store, and the entry at which each packed leaf starts in its own."""
    small = [name for name, array in arrays.items() if array.nbytes <= _SMALL]
    if len(small) <= _FEW:
        return dict(arrays), {}
    members: dict[str, list[Array]] = defaultdict(list)
    filled: Counter[str] = Counter()
    offsets = {}
    for name in small:
        target = array_name(name, specs[name], 0)
        members[target].append(arrays[name].ravel())
        offsets[name] = filled[target]
        filled[target] += arrays[name].size
    large = {name: array for name, array in arrays.items() if name not in offsets}
    return large | {target: np.concatenate(parts) for target, parts in members.items()}, offsets
