"""The user's own data as strict JSON, from which it comes back with its types.

Whatever JSON lacks is an object with one key that starts with `$`, such as `{"$tuple": [1, 2]}`.
Decoding calls only the constructors listed here, so that opening a checkpoint runs no code.
"""

import base64
import io
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.checkpoint.arrays import Spec, bytes_of, from_numpy, require_plain, spec_of, torch_dtype
from fstep.core import describe

_COLLECTIONS: dict[str, Any] = {
    "$size": torch.Size,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
}
_TEXTS: dict[str, Any] = {"$path": Path, "$device": torch.device, "$complex": complex}


def encode(value: Any, name: str) -> Any:
    """A copy of `value` that shares nothing with it. `name` is for error messages."""
    if isinstance(value, np.ndarray | np.generic):
        return {"$ndarray" if isinstance(value, np.ndarray) else "$numpy": _npy(value, name)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, list):
        return [encode(item, f"{name}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        return _encode_mapping(value, name)
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: encode(list(value), name)}
    if isinstance(value, Tensor):
        require_plain(value, name)
        dtype, shape = spec_of(value)
        return {"$tensor": [dtype, list(shape), _text(bytes_of(value).cpu().numpy().tobytes())]}
    if isinstance(value, bytes):
        return {"$bytes": _text(value)}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    for tag, kind in _TEXTS.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    raise TypeError(
        f"{name} is {describe(value)}, which a checkpoint cannot hold without pickle. Give its "
        "content as numbers, strings, bytes, tensors and arrays in dicts, lists and tuples: its "
        "state_dict(), vars(...) or dataclasses.asdict(...)."
    )


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    for tag in data.keys() & _DECODERS.keys():
        return _DECODERS[tag](decode(data[tag]))
    return {key: decode(item) for key, item in data.items()}


def _encode_mapping(mapping: Mapping[Any, Any], name: str) -> Any:
    items = {key: encode(item, f"{name}[{key!r}]") for key, item in mapping.items()}
    ordered = isinstance(mapping, OrderedDict)
    if not ordered and all(type(key) is str and not key.startswith("$") for key in items):
        return items
    pairs = [[encode(key, f"A key of {name}"), item] for key, item in items.items()]
    return {"$ordered" if ordered else "$dict": pairs}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _npy(array: Any, name: str) -> str:
    dtype = array.dtype
    # NumPy would write a dtype from another library as raw bytes, and lose a mask.
    if dtype.hasobject or dtype.isbuiltin == 2 or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a {type(array).__name__} of {dtype}. Give it as a list.")
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return _text(file.getvalue())


def _array(text: str) -> Any:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def _tensor(parts: list[Any]) -> Tensor:
    dtype, shape, text = parts
    return from_numpy(np.frombuffer(base64.b64decode(text), np.uint8), Spec(dtype, shape)).clone()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    **_TEXTS,
    "$dict": dict,
    "$ordered": OrderedDict,
    "$float": float,
    "$bytes": base64.b64decode,
    "$dtype": torch_dtype,
    "$tensor": _tensor,
    "$ndarray": _array,
    "$numpy": lambda text: _array(text)[()],
}
