"""Defining the operations that graphs call back into."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fstep", "FRAGMENT")

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operation that Inductor calls as it is. `torch.library.custom_op` costs more a call."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    IMPLEMENTATIONS[name] = real
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fstep::{name}", fake, lib=_library)
    return getattr(torch.ops.fstep, name).default
