"""What a row may hold: numbers, text, histograms and images."""

import io
import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import describe
from fstep.core.internals import is_dtensor
from fstep.core.metrics import Output, Scalar
from fstep.distributed.sharding import local_part, sharding_of
from fstep.distributed.world import World, world


class Histogram:
    """The distribution of a tensor's finite entries, for the loggers that can show one.

    It is counted at once, on the tensor's device, and keeps no reference to the tensor. That of
    a leaf that is split among ranks counts all its rows, so every rank must make it.

    Args:
        values: A tensor or an array of numbers.
        bins: The number of equally wide bins, from 1 to 512.

    Raises:
        ValueError: `bins` is out of range.
        TypeError: `values` are not numbers.

    >>> histogram = Histogram(torch.tensor([0.0, 0.5, 3.0, 4.0, math.nan]), bins=2)
    >>> histogram.counts, histogram.edges
    ([2, 2], [0.0, 2.0, 4.0])
    """

    def __init__(self, values: Any, *, bins: int = 64) -> None:
        if isinstance(bins, bool) or not isinstance(bins, int) or not 1 <= bins <= 512:
            raise ValueError(f"bins must be a whole number from 1 to 512, not {bins!r}.")
        split = sharding_of(values)
        ranks, rows = (world(), repr(split.index(values.shape))) if split else (World(), None)
        values = _tensor(local_part(values)).flatten()
        # A piece at a time, so that a large weight needs no copy of its own size.
        pieces = values.split(1 << 22)
        ends = [end.item() for piece in _finite(pieces) for end in piece.aminmax()]
        ends = [end for of_rank in ranks.exchange(ends, "a Histogram") for end in of_rank]
        low, high = min(ends, default=0.0), max(ends, default=0.0)
        if low == high:
            margin = max(abs(low) * 2**-20, 0.5)
            low, high = low - margin, high + margin
        counts = torch.zeros(bins, dtype=torch.int64, device=values.device)
        for piece in _finite(pieces):
            share = (piece / 2 - low / 2) / (high / 2 - low / 2)  # Halves cannot overflow.
            counts += (share * bins).long().clamp(0, bins - 1).bincount(minlength=bins)
        by_rows = dict(ranks.exchange((rows, counts.tolist()), "a Histogram"))  # Replicas once.
        self.counts: list[int] = [sum(each) for each in zip(*by_rows.values(), strict=True)]
        self.edges = [low * (1 - i / bins) + high * (i / bins) for i in range(bins + 1)]


class Image:
    """A picture, for the loggers that can show one. It is copied at once.

    Args:
        source: A matplotlib figure, a PIL image, or a tensor or array of shape (H, W), (C, H, W) or
            (H, W, C) with 1, 3 or 4 channels. Floats run from 0 to 1, and integers from 0 to 255.

    Raises:
        ValueError: The shape is none of these.

    >>> Image(torch.ones(3, 8, 16)).pixels.shape
    (8, 16, 3)
    """

    def __init__(self, source: Any) -> None:
        if _is_a(source, "matplotlib.figure", "Figure"):
            import PIL.Image

            source.savefig(png := io.BytesIO(), format="png")
            source = PIL.Image.open(png)
        if _is_a(source, "PIL.Image", "Image"):
            self.pixels = np.array(source.convert("RGBA" if "A" in source.mode else "RGB"))
        else:
            self.pixels = _pixels(source)


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if type(value) is not float and isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def columns_of(members: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """For each name, the value of each member, or `None`."""
    names = dict.fromkeys(name for own in members for name in own)
    return {name: [own.get(name) for own in members] for name in names}


def readable(value: Any) -> Any:
    """The value in the form that loggers get. `None` if it is not for them."""
    if type(value) is float or isinstance(value, int | str | Histogram | Image):
        return value
    if value is None or isinstance(value, Output):
        return None
    _require_whole(value)
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        return readable(value.item())
    if isinstance(value, numbers.Real | Scalar):
        return float(value)
    if _is_a(value, "matplotlib.figure", "Figure") or _is_a(value, "PIL.Image", "Image"):
        return Image(value)
    raise TypeError(
        f"it is {describe(value)}, not one real number. Reduce it, or wrap it in "
        "fstep.Histogram or fstep.Image"
    )


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without the import: there is no instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _require_whole(value: Any) -> None:
    if is_dtensor(value):
        raise TypeError("it is split among ranks. Call fstep.unshard on it first, on every rank")


def _tensor(values: Any) -> Tensor:
    _require_whole(values)
    if not isinstance(values, Tensor):
        if (array := np.array(values)).dtype.kind not in "biufc":
            raise TypeError(
                f"Expected a tensor or an array of numbers, got {describe(values)}. For a dict of "
                "them, write fstep.tree.map(fstep.Histogram, state.params)."
            )
        values = torch.from_numpy(array)
    return values.detach().abs() if values.is_complex() else values.detach()


def _finite(pieces: tuple[Tensor, ...]) -> Iterator[Tensor]:
    for piece in pieces:
        piece = piece if piece.dtype == torch.float64 else piece.float()
        if (piece := piece[piece.isfinite()]).numel():
            yield piece


def _pixels(source: Any) -> np.ndarray:
    """Bytes of shape (H, W, 3 or 4)."""
    image = _tensor(source).cpu()
    image = image[..., None] if image.ndim == 2 else image
    first, last = (image.ndim == 3 and image.shape[dim] in (1, 3, 4) for dim in (0, -1))
    if not (first or last) or not image.numel():
        raise ValueError(
            f"An image has the shape (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, not "
            f"{list(image.shape)}. Log a batch one image at a time, or as a grid."
        )
    # Where both would do, follow the habit of the library that it came from.
    if first and (not last or (isinstance(source, Tensor) and source.ndim == 3)):
        image = image.permute(1, 2, 0)
    scale = 255 if image.is_floating_point() or image.dtype == torch.bool else 1
    image = (image.float().nan_to_num(0) * scale).round().clamp(0, 255).byte()
    return image.expand(-1, -1, max(3, image.shape[-1])).contiguous().numpy()
