"""Autocast, and the dynamic loss scale that fp16 needs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core import FrozenDict

Precision = Literal["bf16", "fp16"] | None

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# torch.amp.GradScaler's defaults. The floor is ours: with none, a run of bad batches takes the
# scale to 0, where every gradient is 0/0.
INITIAL_SCALE, GROWTH_INTERVAL, MINIMUM_SCALE = 2.0**16, 2000, 1.0


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    if precision is None or device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, dtype=_DTYPES[precision])


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A caller's autocast is meant for the forward pass only."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def init_scaler(device: torch.device) -> FrozenDict[Tensor]:
    scale = torch.full((), INITIAL_SCALE, dtype=torch.float32, device=device)
    tracker = torch.zeros_like(scale, dtype=torch.int64)
    return FrozenDict({"scale": scale, "growth_tracker": tracker})


def next_scaler(scaler: Mapping[str, Tensor], finite: Tensor) -> FrozenDict[Tensor]:
    """Halve the scale after an overflow, and double it after `GROWTH_INTERVAL` calls with none."""
    scale = scaler["scale"]
    streak = torch.where(finite, scaler["growth_tracker"] + 1, 0)
    is_due = streak >= GROWTH_INTERVAL
    grown = torch.where(is_due & (scale * 2).isfinite(), scale * 2, scale)
    scale = torch.where(finite, grown, (scale / 2).clamp_min(MINIMUM_SCALE))
    return FrozenDict({"scale": scale, "growth_tracker": torch.where(is_due, 0, streak)})
