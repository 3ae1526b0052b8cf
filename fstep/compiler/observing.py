"""The private torch APIs with which a step is watched, operation by operation."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["Node", "TorchDispatchMode", "latest_node_number", "running_node"]


class Node(NamedTuple):
    """A node of an autograd graph. They are numbered as the forward pass makes them."""

    name: str
    number: int


def running_node() -> Node | None:
    """The node whose backward is running now."""
    node = torch._C._current_autograd_node()
    return None if node is None else Node(node.name(), node._sequence_nr())


def latest_node_number() -> int:
    """Inside a dispatch mode, that of the operation at hand, if it has a node."""
    return torch.autograd._get_sequence_nr() - 1
