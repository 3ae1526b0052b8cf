"""Which of a file's tensors each weight of a model comes from."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fstep.core import FrozenDict, Selector, describe, listing, selected
from fstep.core.numerics import is_inexact
from fstep.step.model.binding import Binding, Weights
from fstep.step.pretrained import libraries
from fstep.step.pretrained.files import StoredTensor

Rename = Callable[[str], str | None]
Named = list[tuple[str, StoredTensor]]


def match(
    binding: Binding,
    weights: Weights,
    stored: Mapping[str, StoredTensor],
    new: Selector,
    rename: Rename | None,
) -> dict[str, list[StoredTensor]]:
    """The sources of each weight that the file has. A tied weight may have several.

    Raises:
        ValueError: The file does not match the model.
    """
    model, own = binding.model, weights.params | weights.frozen | weights.buffers
    aliases = _aliases(model, own)
    owners = defaultdict(list)  # peft's copy of a module answers to the name of the original.
    for name, others in aliases.items():
        for alias in others:
            owners[alias].append(name)
    fresh = set(selected(new, FrozenDict(own, aliases), "new"))
    named, extra = _in_names_of_model(model, _renamed(stored, rename), set(owners))
    sources: dict[str, list[StoredTensor]] = defaultdict(list)
    for alias, source in named:
        for name in owners[alias]:
            if name not in fresh and name not in binding.transient:
                sources[name].append(source)
    adapters = libraries.adapter_weights(model)
    if derived := [
        name for name, reads_base in adapters.items() if reads_base and name not in sources
    ]:
        raise ValueError(
            f"peft makes {listing(derived, 2)} from the base's values, so weights= cannot replace "
            "those. Load the base with from_pretrained, add the adapter, and call init() alone."
        )
    optional = fresh | binding.transient | adapters.keys() | libraries.unsaved_weights(model)
    missing = [name for name in own if name not in sources and name not in optional]
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]
    unlike = [
        f"{x.key} is {describe(x.outline)} and not {describe(own[name])}"
        + (
            " (transposed?)"
            if x.outline.shape[::-1] == own[name].shape and x.outline.ndim > 1
            else ""
        )
        for name, found in sources.items()
        for x in found
        if not _fits(x.outline, own[name])
    ]
    problems = {
        "The file lacks {}.": list(dict.fromkeys(map(libraries.unwrapped, missing))),
        "The model has no place for {}.": extra,
        "In the file, {}.": unlike,
    }
    if lines := [text.format(listing(names, 10)) for text, names in problems.items() if names]:
        raise ValueError("\n  ".join(["The weights do not match the model.", *lines, _FIX]))
    return dict(sources)


_FIX = (
    'Select what should start afresh, such as a head, with new="head.*". To give a tensor of the '
    "file another name, or None to leave it out, pass rename=lambda key: ..."
)


def _aliases(model: Any, own: Mapping[str, Tensor]) -> dict[str, tuple[str, ...]]:
    """All the names of each weight, with and without the wrappers around its module."""
    if not isinstance(model, nn.Module):
        return {name: (name, *getattr(own, "aliases", {}).get(name, ())) for name in own}
    first = {id(tensor): name for name, tensor in own.items()}
    found: dict[str, list[str]] = defaultdict(list)
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            found[first[id(tensor)]] += [name, libraries.unwrapped(name)]
    return {name: tuple(dict.fromkeys(names)) for name, names in found.items()}


def _renamed(stored: Mapping[str, StoredTensor], rename: Rename | None) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for key, source in stored.items():
        name = key if rename is None else rename(key)
        if not isinstance(name, str | None):
            raise TypeError(f"rename must give a name or None, but gave {name!r} for {key}.")
        if name is not None and found.setdefault(name, source) is not source:
            raise ValueError(f"rename gives the name {name} to both {found[name].key} and {key}.")
    return found


def _in_names_of_model(
    model: Any, stored: Mapping[str, StoredTensor], names: set[str]
) -> tuple[Named, list[str]]:
    """The file's tensors that have a place, by its name, and the keys of those that lack one.

    The file may be that of the whole model, or of a transformers model inside it.
    """
    readings = [_read_as(path, part, stored, names) for path, part in _pretrained_parts(model)]
    if not libraries.is_pretrained_model(model):
        plain = {k: k if k in names else libraries.unwrapped(k) for k in stored}
        named = [(name, stored[key]) for key, name in plain.items() if name in names]
        readings.append((named, [stored[k].key for k, x in plain.items() if x not in names], []))
    named, extra, spare = max(readings, key=lambda reading: len({x.key for _, x in reading[0]}))
    if spare:
        logging.getLogger("fstep").info("The model does not use %s.", listing(spare))
    return named, extra


def _read_as(
    path: str, model: Any, stored: Mapping[str, StoredTensor], names: set[str]
) -> tuple[Named, list[str], list[str]]:
    prefix = libraries.unwrapped(f"{path}.") if path else ""
    inner = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    found = libraries.in_names_of(model, stored, inner)
    others = {x.key: libraries.is_spare(model, name) for name, x in found if name not in inner}
    return (
        [(prefix + name, source) for name, source in found if name in inner],
        [key for key, is_spare in others.items() if not is_spare],
        [key for key, is_spare in others.items() if is_spare],
    )


def _pretrained_parts(model: Any, path: str = "") -> list[tuple[str, Any]]:
    if libraries.is_pretrained_model(model):
        return [(path, model)]
    children = model.named_children() if isinstance(model, nn.Module) else ()
    return [x for key, m in children for x in _pretrained_parts(m, f"{path}.{key}".lstrip("."))]


def _fits(stored: Tensor, own: Tensor) -> bool:
    """Floats convert to other floats. Integers for a float would be a quantized weight."""
    is_same_kind = is_inexact(stored) == is_inexact(own) and stored.is_complex() == own.is_complex()
    return stored.shape == own.shape and (is_same_kind or not isinstance(own, nn.Parameter))
