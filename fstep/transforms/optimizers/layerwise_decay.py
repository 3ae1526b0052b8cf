"""A rate that differs from layer to layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fstep.core import Number, Selector, Tensors, factory, selected
from fstep.core.checks import check_fraction, check_non_negative


@dataclass(frozen=True)
class LayerwiseRate:
    """The rate `lr * decay**depth`. Made by `layerwise_decay`."""

    lr: Number
    decay: Number
    layers: tuple[Selector, ...]

    def depths(self, params: Tensors) -> dict[str, int]:
        """How far below the top each of the layers' parameters is."""
        depths: dict[str, int] = {}
        for position, layer in enumerate(self.layers):
            names = [k for k in selected(layer, params, "layerwise_decay") if k not in depths]
            if not names:
                raise ValueError(
                    f"layerwise_decay: earlier layers take all that {layer!r} selects. The first "
                    "match wins, so end a numbered name with a dot: 'blocks.1.*', not 'blocks.1*'."
                )
            depths |= dict.fromkeys(names, len(self.layers) - position)
        return depths


Rate = Number | LayerwiseRate | Mapping[str, Number | Tensor]


@factory
def layerwise_decay(lr: Number, *, decay: Number, layers: Sequence[Selector]) -> LayerwiseRate:
    """A learning rate that shrinks by `decay` with each layer down, for fine-tuning.

        rate of layers[i] = lr * decay**(len(layers) - i)

    Args:
        lr: The rate of what no layer selects, such as the head. It is the one that is reported.
        decay: The factor between one layer's rate and the next one's, from 0 to 1.
        layers: A selector for each layer, from the input up. The first match wins.

    Returns:
        A value for the `lr` of any built-in optimizer.

    Raises:
        ValueError: A number is outside its range.
        TypeError: `layers` is not a list of selectors.

    >>> import fstep, torch
    >>> model = {name: torch.zeros(()) for name in ("embed", "block", "head")}
    >>> rate = layerwise_decay(1.0, decay=0.5, layers=["embed", "block"])
    >>> step = fstep.make_step(model, lambda m, _: -sum(m.values()), fstep.sgd(rate))
    >>> {name: p.item() for name, p in sorted(step(step.init(), None)[0].params.items())}
    {'block': 0.5, 'embed': 0.25, 'head': 1.0}
    """
    check_non_negative("layerwise_decay", lr=lr)
    check_fraction("layerwise_decay", decay=decay)
    if not isinstance(layers, list | tuple) or not layers:
        raise TypeError(
            "layerwise_decay: layers is a list with a selector for each layer, from the input up, "
            f"such as ['embed.*', 'blocks.0.*', 'blocks.1.*']; got {layers!r}."
        )
    return LayerwiseRate(lr, decay, tuple(layers))
