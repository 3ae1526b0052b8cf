"""A model's weights from a file, of which each rank reads what it is to hold."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import FrozenDict, Selector, listing
from fstep.core.internals import is_dtensor
from fstep.core.numerics import laid_out
from fstep.step.initial import bare_state
from fstep.step.model.binding import Binding, Weights
from fstep.step.pretrained.files import Index, Source, StoredTensor, copy_of_part, open_weights
from fstep.step.pretrained.initializers import initial_values
from fstep.step.pretrained.matching import Rename, match
from fstep.step.pretrained.ranks import together
from fstep.step.rng import NEW_WEIGHTS, Key, seeded
from fstep.step.strategy import Strategy

_SAMPLES = 32  # Tensors whose first rows ranks compare.


def load_weights(
    binding: Binding,
    strategy: Strategy,
    source: Source,
    seed: int,
    *,
    new: Selector,
    rename: Rename | None,
    device: torch.device | str | None,
) -> tuple[Weights, int]:
    """The weights as a state holds them, and rank 0's seed. If one rank fails, all do."""
    own = binding.read()
    tensors = own.params | own.frozen | own.buffers
    with together(strategy.exchange, "opening the weights"):
        _refuse_what_no_file_gives(binding.model, tensors)
        sources = match(binding, own, open_weights(source), new, rename)
        target = _device(device, strategy, own)
    if strategy.is_collective:
        _require_same_files(strategy, sources)
    kept = {k: x.detach().to(target) for k, x in tensors.items() if not (k in sources or x.is_meta)}
    first, seed = strategy.broadcast(Weights(FrozenDict(), FrozenDict(), FrozenDict(kept)), seed)
    loaded = {}

    def load(name: str, read: Any) -> None:
        def converted(index: Index) -> Tensor:
            part = read(index).to(target, tensors[name].dtype)
            return part.contiguous() if index else _with_layout_of(part, tensors[name])

        is_buffer = name in own.buffers
        loaded[name] = converted(()) if is_buffer else strategy.load(name, tensors[name], converted)

    with together(strategy.exchange, "reading the weights"):
        absent = [name for name in tensors if name not in sources and name not in kept]
        for number, (path, keys) in enumerate(_by_module(absent).items()):
            with seeded(Key(seed, number, NEW_WEIGHTS), bare_state(_NOTHING, seed)):
                values = initial_values(binding.model, path, list(keys))
            for key, value in values.items():
                load(keys[key], partial(copy_of_part, value))
        if unknown := [name for name in absent if name not in loaded]:
            raise ValueError(_NO_VALUES.format(listing(unknown, 10)))
        for name, value in first.buffers.items():
            load(name, partial(copy_of_part, value))
        for name, found in sources.items():
            load(name, partial(_read_tied, found))
    return Weights(*(FrozenDict({name: loaded[name] for name in group}) for group in own)), seed


_NOTHING = Weights(FrozenDict(), FrozenDict(), FrozenDict())
_NO_VALUES = (
    "There are no values for {}. They are on the meta device, the file does not give them, and no "
    "`reset_parameters()` sets them. Give their module that method, or make the model under "
    "`with fstep.params_on_meta():`, which keeps its buffers. For an adapter other than plain "
    "LoRA, load the base first."
)


def _refuse_what_no_file_gives(model: Any, tensors: Mapping[str, Tensor]) -> None:
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    if attributes := [
        f"{path}.{key}".lstrip(".")
        for path, module in modules
        for key, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and not _is_made_by_a_hook(module, key)
    ]:
        raise ValueError(
            f"{listing(attributes)} of the model is on the meta device, and is neither a parameter "
            "nor a buffer. Make the model under `with fstep.params_on_meta():` instead."
        )
    for name, tensor in tensors.items():
        if type(tensor.detach()) is not Tensor and not is_dtensor(tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, which weights= cannot fill. Load the "
                "weights before you quantize the model, and call init() without them."
            )


def _is_made_by_a_hook(module: nn.Module, key: str) -> bool:
    return hasattr(module, f"{key}_orig") or hasattr(module, f"{key}_v")


def _device(given: torch.device | str | None, strategy: Strategy, own: Weights) -> torch.device:
    real = [p.device for p in (own.params | own.frozen).values() if not p.is_meta]
    of_mesh = strategy.device()
    choices = [given, of_mesh, *real, torch.get_default_device(), "cpu"]
    device = next(d for d in (torch.device(x) for x in choices if x) if d.type != "meta")
    if of_mesh is not None and device.type != of_mesh.type:
        raise ValueError(f"device is {device}, but the mesh is of {of_mesh.type} devices.")
    return device


def _require_same_files(strategy: Strategy, sources: Mapping[str, Sequence[StoredTensor]]) -> None:
    """Each rank reads for itself, so a stale copy on one machine would go unseen."""
    marks = dict.fromkeys(sources, 0)
    with together(strategy.exchange, "sampling the weights"):
        for name in list(sources)[:: -(-len(sources) // _SAMPLES) or 1]:
            source = sources[name][0]
            row = source.read((slice(0, 1),) if source.outline.ndim else ())
            marks[name] = zlib.crc32(row.cpu().reshape(-1).view(torch.uint8).numpy().data)
    first, *others = strategy.exchange(marks, "comparing the weights")
    for rank, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise ValueError(f"Ranks 0 and {rank} were given other weights: see {listing(names)}.")


def _by_module(names: Sequence[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        path, _, key = name.rpartition(".")
        found[path][key] = name
    return found


def _with_layout_of(whole: Tensor, like: Tensor) -> Tensor:
    """A channels-last model keeps its layout, but a buffer that was expanded gets all its rows."""
    return laid_out(whole, torch.empty_like(like, device="meta"))


def _read_tied(sources: Sequence[StoredTensor], index: Index) -> Tensor:
    first, *others = sources
    part = first.read(index)
    for other in others:
        if not torch.equal(part, other.read(index).to(part.dtype)):
            raise ValueError(
                f"{first.key} and {other.key} differ in the file, but are one weight in the model. "
                "Untie them, or leave one out with rename=."
            )
    return part
