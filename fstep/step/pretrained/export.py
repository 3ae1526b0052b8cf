"""A state's weights as a folder of safetensors files, a few layers at a time."""

import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fstep.core import TrainState, listing
from fstep.core.contexts import exclusive
from fstep.core.internals import is_dtensor
from fstep.distributed.gather import unshard
from fstep.distributed.world import world
from fstep.step.model.binding import binding_for
from fstep.step.model.checks import check_weights
from fstep.step.model.weights import chosen_weights
from fstep.step.pretrained import libraries
from fstep.step.pretrained.files import INDEX_FILE
from fstep.step.pretrained.ranks import together

_LARGEST_FILE = 2**31  # Bytes.
_OURS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def save_safetensors(
    model: Any, state: TrainState, folder: str | os.PathLike[str], *, weights: str = "params"
) -> None:
    """Export a state's weights, for `step.init(weights=...)` or transformers' `from_pretrained`.

    The folder gets several safetensors files and their index, in place of any earlier export. Tied
    weights are written once. A transformers model's configuration goes with them.

    Every rank calls it, and rank 0 writes. It holds one file at a time: a layer, or as many as
    make up half of a rank's share of the model, up to 2 GB.

    Args:
        model: The model that the state was made for. It may be on the meta device.
        state: The state of the run.
        folder: Where to write.
        weights: "params", or the name of an average such as "ema".

    Raises:
        ValueError: The state belongs to another model, or has no such weights.
        TypeError: A weight is quantized or sparse.
        OSError: The folder cannot be written. Every rank raises it.
    """
    with exclusive():
        binding = binding_for(model)
    check_weights(state, binding)
    params, buffers = chosen_weights(state, weights)
    chosen = {**params, **state.frozen, **buffers}
    tensors = {name: x for name, x in chosen.items() if name not in binding.transient}
    if odd := [name for name, x in tensors.items() if not _is_plain(x)]:
        raise TypeError(f"safetensors holds only plain tensors with values, unlike {listing(odd)}.")
    live = state.params | state.frozen | state.buffers
    ranks, folder = world(), Path(folder).expanduser()
    groups = _files(
        tensors, min(_LARGEST_FILE, sum(map(_size, tensors.values())) // 2 // ranks.size)
    )
    places: dict[str, tuple[str, int]] = {}
    for number, names in enumerate(groups, 1):
        file, held = f"model-{number:05}-of-{len(groups):05}.safetensors", {}
        for name in names:
            whole = unshard(tensors[name])
            if ranks.rank == 0:
                held[name] = whole.detach().to("cpu", live[name].dtype)
            del whole
        with together(ranks.exchange, "fstep.save_safetensors"):
            if ranks.rank == 0:
                sizes = _write(libraries.in_names_of_files(model, held), folder / f"{file}.part")
                places |= {key: (file, size) for key, size in sizes.items()}
    with together(ranks.exchange, "the end of fstep.save_safetensors"):
        if ranks.rank == 0:
            _finish(folder, places)
            _save_configuration(model, folder)


def _is_plain(x: Tensor) -> bool:
    return is_dtensor(x) or (type(x) is Tensor and not (x.is_sparse or x.is_meta))


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _files(tensors: Mapping[str, Tensor], limit: int) -> list[list[str]]:
    """transformers may fuse or split the weights of a layer, so those stay together."""
    layers = defaultdict(list)
    for name in tensors:
        numbered = re.match(r"(.*?\.)?\d+\.", name)
        layers[numbered[0] if numbered else name.rpartition(".")[0] or name].append(name)
    files: list[list[str]] = []
    room = -1
    for names in layers.values():
        if (size := sum(_size(tensors[name]) for name in names)) > room:
            files.append([])
            room = limit
        files[-1] += names
        room -= size
    return files


def _write(tensors: Mapping[str, Tensor], path: Path) -> dict[str, int]:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    compact = {key: x.contiguous() for key, x in tensors.items()}
    # safetensors refuses tensors that share memory.
    own = {
        k: x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for k, x in compact.items()
    }
    try:
        save_file(own, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from error
    return {key: x.nbytes for key, x in own.items()}


def _finish(folder: Path, places: Mapping[str, tuple[str, int]]) -> None:
    """No reader may take old files and new ones for one model, if this is cut short."""
    for path in list(folder.iterdir()):
        if _OURS.fullmatch(path.name) or path.name == INDEX_FILE:
            path.unlink()
    for file in {file for file, _ in places.values()}:
        (folder / f"{file}.part").replace(folder / file)
    index = {
        "metadata": {"total_size": sum(size for _, size in places.values())},
        "weight_map": {key: file for key, (file, _) in places.items()},
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _save_configuration(model: Any, folder: Path) -> None:
    if libraries.is_pretrained_model(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
