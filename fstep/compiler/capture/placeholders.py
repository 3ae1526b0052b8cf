"""What a traced function gets in place of the leaves that are not tensors."""

from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from fstep.compiler.errors import Untraceable
from fstep.core.nest import Opaque


class Placeholder(Opaque):
    """A placeholder for a value that the graph must not depend on, such as a file name.

    It may be passed around and returned. Any look at it is recorded, and stops the trace.
    """

    def __init__(self, value: Any, position: int, looked_at: set[int], name: str) -> None:
        self._name = name
        self._type = type(value)
        self._position = position
        self._looked_at = looked_at

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._type  # `isinstance` is safe: the type is part of a graph's key.

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._looked_at.add(self._position)
        reason = f"the loss reads {self._name}, a {self._type.__name__} and not a tensor"
        raise Untraceable(reason, "Turn it into tensors before the step.")

    __getattr__ = _refuse


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
for _name in (
    *("eq ne lt le gt ge hash bool len iter getitem setitem contains call neg abs".split()),  # noqa: SIM905
    *("str repr format fspath int float index array reduce_ex".split()),  # noqa: SIM905
    *(side + operator for operator in _OPERATORS.split() for side in ("", "r")),
):
    setattr(Placeholder, f"__{_name}__", Placeholder._refuse)


class ArrayPlaceholder(Placeholder):
    """A placeholder for an array or a list, which `torch.as_tensor` turns into an input."""

    def __init__(
        self, value: Any, position: int, looked_at: set[int], name: str, tensor: Tensor
    ) -> None:
        super().__init__(value, position, looked_at, name)
        self._value = value
        self.tensor = tensor
        if isinstance(value, np.ndarray):
            self.dtype, self.ndim, self.shape = value.dtype, value.ndim, tuple(tensor.shape)

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def copy(self) -> "ArrayPlaceholder":
        return ArrayPlaceholder(
            self._value, self._position, self._looked_at, self._name, self.tensor.clone()
        )


def position_of(value: Any) -> int | None:
    """Which leaf a placeholder stands for. `None` if it is no placeholder."""
    return value._position if type(value) in (Placeholder, ArrayPlaceholder) else None
