"""Finding safetensors files, and reading some rows of their tensors."""

import ctypes
import json
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import describe, listing

Index = tuple[slice, ...]
Source = str | os.PathLike[str] | Mapping[str, Tensor]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = f"{SINGLE_FILE}.index.json"

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    "BOOL": torch.bool,
}


class StoredTensor(NamedTuple):
    """A tensor that has not been read yet.

    Attributes:
        key: Its name in the file.
        outline: Its shape and dtype, on the meta device.
        read: Gives a part of it, in memory of its own. `read(())` is the whole.
    """

    key: str
    outline: Tensor
    read: Callable[[Index], Tensor]


def open_weights(source: Source) -> dict[str, StoredTensor]:
    """The tensors of a file, a folder, a model on the Hugging Face Hub or a `state_dict`."""
    if isinstance(source, Mapping):
        tensors = {key: x.detach() for key, x in source.items() if isinstance(x, Tensor)}
        if empty := [key for key, x in tensors.items() if x.is_meta]:
            raise ValueError(f"weights has no values for {listing(empty)}, which are on meta.")
        return {
            k: StoredTensor(k, x.to("meta"), partial(copy_of_part, x)) for k, x in tensors.items()
        }
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "weights must be a safetensors file, a folder of them, a name on the Hugging Face Hub "
            f"or a state_dict, not {describe(source)}."
        )
    found: dict[str, StoredTensor] = {}
    for path in _files(source):
        stored = _open_file(path)
        if twice := sorted(found.keys() & stored.keys()):
            raise ValueError(f"Several files of {source} have {listing(twice, 3)}. Name one file.")
        found |= stored
    return found


def copy_of_part(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index].clone()


def _files(source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if not path.exists():
        return _downloaded(source)
    if path.is_file():
        return [path.parent / x for x in _indexed(path)] if path.suffix == ".json" else [path]
    if (path / SINGLE_FILE).exists():  # As for transformers, it counts before an index.
        return [path / SINGLE_FILE]
    # macOS leaves a hidden "._" file beside each one that it copies.
    if indices := sorted(path.glob(INDEX_FILE)) or sorted(path.glob("[!.]*.index.json")):
        return [file for index in indices for file in _files(index)]
    if files := sorted(path.glob("[!.]*.safetensors")):
        return files
    raise FileNotFoundError(
        f"{path} has no safetensors file, only {listing(sorted(os.listdir(path)))}. For a file of "
        "torch.save, pass weights=torch.load(file, mmap=True)."
    )


def _indexed(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is no index of safetensors files: {error!r}.") from None


def _downloaded(name: str | os.PathLike[str]) -> list[Path]:
    absent = f"There is no file or folder {os.fspath(name)!r}"
    if (
        not isinstance(name, str)
        or name.startswith((".", "/", "~"))
        or name.endswith(".safetensors")
    ):
        raise FileNotFoundError(f"{absent}.")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise FileNotFoundError(f"{absent}. For the Hub, install huggingface_hub.") from None
    try:
        try:
            return [Path(hf_hub_download(name, SINGLE_FILE))]
        except EntryNotFoundError:
            index = Path(hf_hub_download(name, INDEX_FILE))
    except Exception as error:
        raise FileNotFoundError(
            f"{absent}, and the Hugging Face Hub gave no safetensors of that name: {error}"
        ) from error
    return [Path(hf_hub_download(name, file)) for file in _indexed(index)]


def _open_file(path: Path) -> dict[str, StoredTensor]:
    """safetensors checks the file. To give a few rows, it would read a whole tensor or map the
    whole file as writable, and either counts against a limit on memory."""
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). It may be cut short, or be the "
            "pointer that git leaves without LFS. For a file of torch.save, pass "
            "weights=torch.load(file, mmap=True)."
        ) from None
    with path.open("rb") as file:
        header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    stored = {}
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{key} in {path} is {entry['dtype']}, which fstep cannot read.")
        outline = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        read = partial(_read, path, start + entry["data_offsets"][0], outline)
        stored[key] = StoredTensor(key, outline, read)
    return stored


def _read(path: Path, offset: int, outline: Tensor, index: Index) -> Tensor:
    part = torch.empty(outline[index[:1]].shape, dtype=outline.dtype, device="cpu")
    first_row = index[0].indices(len(outline))[0] if index else 0
    # Through its address, since memory that NumPy has seen could never be donated.
    memory = (ctypes.c_char * part.nbytes).from_address(part.data_ptr())
    with path.open("rb") as file:
        file.seek(offset + first_row * math.prod(outline.shape[1:]) * outline.itemsize)
        if file.readinto(memory) != part.nbytes:
            raise ValueError(f"{path} has been cut short since it was opened.")
    return copy_of_part(part, (slice(None), *index[1:])) if index[1:] else part
