"""What transformers and peft know of a model's weights: their names in files, and how they start.

Neither is imported before a model shows that it has been.
"""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from fstep.step.pretrained.files import Index, StoredTensor

# What peft, torch.compile and torch's checkpoint wrapper put into the names of a module's weights.
_WRAPPERS = re.compile(
    r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|token_adapter|_orig_mod"
    r"|_checkpoint_wrapped_module)\."
)
# Buffers that older versions of transformers saved.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"\bposition_ids$", r"\.attn\.(masked_)?bias$")


def unwrapped(name: str) -> str:
    """The name that a weight had before its module was wrapped."""
    return _WRAPPERS.sub("", name).removeprefix("base_model.model.")


def is_pretrained_model(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_adapter_layer(module: Any) -> bool:
    library = sys.modules.get("peft.tuners.tuners_utils")
    return library is not None and isinstance(module, library.BaseTunerLayer)


def adapter_weights(model: Any) -> dict[str, bool]:
    """For each parameter that peft has added, whether it was made from the base's values. PiSSA
    has even taken it out of them."""
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    ways = [
        getattr(config, "init_lora_weights", True)
        for module in modules.values()
        for config in vars(module).get("peft_config", {}).values()
    ]
    reads_base = any(way not in (True, False, "gaussian", "orthogonal") for way in ways)
    return {
        f"{path}.{name}": reads_base or "lora_magnitude_vector" in name
        for path, module in modules.items()
        if is_adapter_layer(module)
        for name, _ in module.named_parameters()
        if not name.startswith("base_layer.")
    }


def unsaved_weights(model: Any) -> set[str]:
    """Those that `save_pretrained` leaves out, such as a table of sinusoids."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in (model.named_modules() if isinstance(model, nn.Module) else ())
        if is_pretrained_model(module)
        for name in getattr(module, "_keys_to_ignore_on_save", None) or ()
    }


def in_names_of(
    model: Any, stored: Mapping[str, StoredTensor], names: set[str]
) -> list[tuple[str, StoredTensor]]:
    """A file's tensors as `from_pretrained` would name and arrange them for a transformers model,
    whose weights have these `names`."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    found, groups = [], defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            found.append((name, stored[key]))
        else:
            groups[name].append((pattern, stored[key]))
    for first, parts in groups.items():
        converter = next(rule for rule in converters if parts[0][0] in rule.source_patterns)
        found += _Conversion(model, converter, first, parts).results()
    return found


class _Conversion:
    """Tensors that are fused, split or permuted on their way in, as a mixture's experts are."""

    def __init__(
        self, model: Any, converter: Any, first: str, parts: Sequence[tuple[str, StoredTensor]]
    ) -> None:
        self._model, self._converter, self._first, self._parts = model, converter, first, parts

    def results(self) -> list[tuple[str, StoredTensor]]:
        keys = [part.key for _, part in self._parts]
        try:
            outlines = self._converted([part.outline for _, part in self._parts])
        except Exception as error:
            raise ValueError(f"{', '.join(keys)} do not make up {self._first}: {error}") from None
        return [(k, StoredTensor(keys[0], x, partial(self._read, k))) for k, x in outlines.items()]

    def _read(self, name: str, index: Index) -> Tensor:
        return self._converted([part.read(()) for _, part in self._parts])[name][index].clone()

    def _converted(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for (pattern, part), tensor in zip(self._parts, tensors, strict=True):
            converter.add_tensor(self._first, part.key, pattern, tensor)
        results = converter.convert(self._first, model=self._model, config=self._model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def is_spare(model: Any, name: str) -> bool:
    """Whether a transformers model does well without a file's tensor, as without another task's
    head. One more layer, or a bias that the model lacks, means another configuration."""
    patterns = [*_OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    if any(re.search(pattern, name) for pattern in patterns):
        return True
    inner = name.removeprefix(f"{model.base_model_prefix}.")
    in_base = inner.partition(".")[0] in dict(model.base_model.named_children())
    return not in_base and name.rpartition(".")[0] not in dict(model.named_modules())


def in_names_of_files(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole layers of a model as `save_pretrained` would name and arrange them."""
    if not is_pretrained_model(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)
