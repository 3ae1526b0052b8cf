"""Moving values to the device without a wait for it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. The original may change at once."""
    return pinned(tensor, device).to(device, non_blocking=True)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that `device` can read by itself. torch keeps it until that has happened."""
    return torch.empty_like(tensor, pin_memory=device.type == "cuda").copy_(tensor)


def stream_of(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
