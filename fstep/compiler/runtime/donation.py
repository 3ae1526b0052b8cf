"""Taking a state's memory, without anyone else's tensor changing under them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fstep.core.state import DonatedError


class DonatedTensor(Tensor):
    """The class that a tensor takes on once its memory belongs to a later state."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise DonatedError("This tensor belongs to a state that")

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return "tensor(donated)"


def claim(inputs: list[Any], positions: frozenset[int]) -> list[Tensor]:
    """Make the inputs at these positions safe to overwrite, though the user may have had them.

    Memory that something else refers to (a view, an array, a module, another input) is copied.
    Returns the tensors that were replaced, to be voided once the call has happened.
    """
    uses = Counter(map(id, inputs))
    claimed = []
    for position in positions:
        tensor = inputs[position]
        is_exclusive = type(tensor) is Tensor and uses[id(tensor)] == 1 and not tensor.requires_grad
        inputs[position] = tensor.detach() if is_exclusive and _is_alone(tensor) else tensor.clone()
        claimed += [tensor] if is_exclusive else []
    return claimed


def void(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = DonatedTensor


def _is_alone(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # One use is the tensor's, and one is `storage`. Memory that torch cannot resize is not its own.
    is_unshared = torch._C._storage_Use_Count(storage._cdata) <= 2 and storage.resizable()
    return is_unshared and not tensor.is_inference()
