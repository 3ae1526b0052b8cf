"""What tracing and compiling have assumed about symbolic sizes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP


@dataclass(frozen=True)
class SizeGuards:
    """A condition on some symbols, as a Python expression."""

    expression: str

    @staticmethod
    def of(symbols: Sequence[Any]) -> "SizeGuards":
        """All that has been assumed about these `SymInt`s so far."""
        text = symbols[0].node.shape_env.produce_guards_expression(symbols) if symbols else None
        return SizeGuards(text or "True")

    def hold_for(self, sizes: Sequence[Any]) -> bool:
        """Whether these sizes meet the condition. If they are symbols, that is assumed of them."""
        names = {f"t{position}": size for position, size in enumerate(sizes)}
        return bool(eval(_code(self.expression), SYMPY_INTERP, {"L": names}))


@functools.lru_cache(maxsize=256)
def _code(expression: str) -> CodeType:
    return compile(expression, "<size guards>", "eval")
