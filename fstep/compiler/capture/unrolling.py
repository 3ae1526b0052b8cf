"""torch's `_foreach_` operations, one tensor at a time, so that they fuse with all the others."""

from typing import Any

import torch

aten = torch.ops.aten

_NAMES = (
    *("add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv", "clamp_min", "clamp_max"),
    *("sqrt", "rsqrt", "reciprocal", "abs", "neg", "sign", "exp", "log", "copy"),
)
_ONE_AT_A_TIME = {
    **{f"_foreach_{name}{end}": f"{name}{end}" for name in _NAMES for end in ("", "_")},
    **{f"_foreach_maximum{end}": f"clamp_min{end}" for end in ("", "_")},
    **{f"_foreach_minimum{end}": f"clamp_max{end}" for end in ("", "_")},
    "_foreach_norm": "linalg_vector_norm",
}


def can_unroll(op: Any) -> bool:
    is_known = op.namespace == "aten" and op.overloadpacket.__name__ in _ONE_AT_A_TIME
    takes_a_table = "addc" in op.__name__ and op._overloadname == "Tensor"  # Of scalars.
    return is_known and not takes_a_table and "out" not in op._overloadname


def unrolled(op: Any, args: Any, kwargs: Any) -> Any:
    name, results = _ONE_AT_A_TIME[op.overloadpacket.__name__], []
    for index in range(len(next(x for x in args if isinstance(x, list)))):
        row, keywords = [x[index] if isinstance(x, list) else x for x in args], dict(kwargs)
        if name.startswith("addc") and len(row) == 4:
            keywords["value"] = row.pop()
        if name == "linalg_vector_norm" and len(row) == 3:
            keywords["dtype"] = row.pop()
        results.append(getattr(aten, name)(*row, **keywords))
    return results if op._schema.returns else None
