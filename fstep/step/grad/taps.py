"""Metrics from inside a model: its modules' outputs, and the gradients of those."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fstep.core import Mean, Output, describe, factory, listing, nest, selected
from fstep.core.checks import require_choice
from fstep.core.numerics import cast, is_inexact, widen
from fstep.step.grad.losses import read_metric
from fstep.step.model.binding import once_each
from fstep.step.model.precision import no_autocast

ModuleSelector = str | Sequence[str] | Callable[[str, nn.Module], bool]


@dataclass(frozen=True, eq=False)
class Tap:
    """A request to report a measure of some modules' outputs. `fstep.tap` makes one."""

    modules: ModuleSelector
    measure: Callable[[Tensor], Any]
    of_gradients: bool
    name: str


def mean_magnitude(x: Tensor) -> Mean:
    return Mean(x.abs().sum(), x.numel())


@factory
def tap(
    modules: ModuleSelector,
    measure: Callable[[Tensor], Any] = mean_magnitude,
    *,
    of: Literal["activations", "grads"] = "activations",
    name: str | None = None,
) -> Tap:
    """Report a measure of some modules' outputs, or of their gradients, as `<name>/<module>`.

    Args:
        modules: A glob over `named_modules()`, several, or a predicate on (name, module). Of an
            output with several tensors, the first floating-point one is taken.
        measure: `tensor -> metric`: a scalar, `Mean`, `Sum`, `Min`, `Max` or `Output`. By default
            `sum(|x|) / x.numel()`. It gets half precision as fp32.
        of: "grads" measures the gradient of the whole batch's loss by the output, unscaled.
        name: By default, the same as `of`.

    Returns:
        An item for the list `make_step(taps=...)`.

    Raises:
        ValueError: `of` is unknown.
        TypeError: `measure` is not a function.

    >>> import fstep
    >>> taps = [tap("1", fstep.Output), tap("1", of="grads")]
    >>> model = nn.Sequential(nn.PReLU(), nn.ReLU())
    >>> step = fstep.make_step(model, lambda m, x: 3 * m(x).sum(), fstep.sgd(), taps=taps)
    >>> _, metrics = step(step.init(), torch.tensor([-1.0, 2.0]))
    >>> metrics["activations/1"].tree, float(metrics["grads/1"])
    (tensor([0., 2.]), 3.0)
    """
    require_choice("tap: of", of, ("activations", "grads"))
    if not callable(measure):
        raise TypeError(
            f"tap: measure must be a function of a tensor, not {describe(measure)}. Several "
            "modules go into one list."
        )
    return Tap(modules, measure, of == "grads", name or of)


class Taps:
    """The taps of a step, each at its modules."""

    def __init__(self, model: Any = None, taps: Sequence[Tap] = ()) -> None:
        if not isinstance(taps, list | tuple) or not all(isinstance(each, Tap) for each in taps):
            raise TypeError(f'taps takes a list, such as [fstep.tap("encoder")], not {taps!r}.')
        if taps and not isinstance(model, nn.Module):
            raise TypeError("Taps need an nn.Module. Report from a pytree's loss through its aux.")
        self.taps = taps
        self.need_gradients = any(each_tap.of_gradients for each_tap in taps)
        self.places: dict[str, tuple[Tap, nn.Module]] = {}
        modules: Any = once_each(model.named_modules(remove_duplicate=False)) if taps else {}
        for each_tap in taps:
            selector: Any = each_tap.modules
            for path in selected(selector, modules, "tap"):
                if (metric := f"{each_tap.name}/{path}".rstrip("/")) in self.places:
                    raise ValueError(f"Two taps report {metric!r}. Rename one with name=...")
                self.places[metric] = each_tap, modules[path]


class TapRecorder:
    """The recorder of what the taps see during one forward and backward pass.

    `probe` is a zero that is differentiated by. It is added to each output whose gradient is
    wanted, so that the backward pass gets there even if nothing before it is trained.
    """

    def __init__(self, taps: Taps, probe: Tensor | None, device: torch.device) -> None:
        self._taps = taps
        self._probe = probe
        self._device = device
        self._seen: dict[str, list[Any]] = {metric: [] for metric in taps.places}
        self._finish: Callable[[Tensor], Tensor] | None = None

    def attached(self) -> AbstractContextManager[None]:
        """A context in which the modules have the taps' hooks."""
        return self._hooked() if self._taps.places else nullcontext()

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for metric, (each_tap, module) in self._taps.places.items():
                hook = self._follow_back if each_tap.of_gradients else self._observe
                hooks.enter_context(module.register_forward_hook(functools.partial(hook, metric)))
            yield

    def begin_backward(self, finish: Callable[[Tensor], Tensor]) -> None:
        """Note that the backward pass begins. `finish` turns its gradients into unscaled ones."""
        self._finish = finish

    def added_to(self, aux: Mapping[str, Any]) -> dict[str, Any]:
        """`aux` and the taps' metrics. A module that ran several times has them merged."""
        if not self._seen:
            return dict(aux)
        if taken := [metric for metric in self._seen if metric in aux]:
            raise ValueError(f"aux and a tap both report {listing(taken)}. Give the tap a name=...")
        heard = {self._taps.places[metric][0] for metric, seen in self._seen.items() if seen}
        for each_tap in (each_tap for each_tap in self._taps.taps if each_tap not in heard):
            warnings.warn(
                f"The tap on {each_tap.modules!r} saw nothing. Its modules must be called, as "
                "`module(x)`, and a gradient needs the loss to depend on their output.",
                stacklevel=1,
            )
        return {**aux, **{metric: _merged(seen) for metric, seen in self._seen.items() if seen}}

    def _observe(self, metric: str, module: nn.Module, args: Any, output: Any) -> None:
        # Activation checkpointing runs this again, and may expect the same operations.
        if (tensor := _first_float(output)) is not None:
            value = self._measured(metric, tensor.detach())
            if self._finish is None:
                self._seen[metric].append(value)

    def _follow_back(self, metric: str, module: nn.Module, args: Any, output: Any) -> Any:
        if (tensor := _first_float(output)) is None or self._probe is None:
            return output

        def record(grad: Tensor | None) -> None:
            if grad is not None and self._finish is not None:  # Not a loss's own `autograd.grad`.
                self._seen[metric].append(self._measured(metric, self._finish(grad.detach())))

        followed = tensor + cast(self._probe, tensor.dtype).to(tensor.device)
        if followed.requires_grad:
            followed.register_hook(record)
        return nest.map_tensors(lambda leaf: followed if leaf is tensor else leaf, output)

    def _measured(self, metric: str, tensor: Tensor) -> Any:
        with no_autocast(self._device):
            value = self._taps.places[metric][0].measure(widen(tensor))
        # The model may go on to write into the tensor.
        return nest.map_tensors(torch.clone, read_metric(value, f"The tap {metric}", self._device))


def _first_float(output: Any) -> Tensor | None:
    return next(filter(is_inexact, nest.tensors_of(output)), None)


def _merged(values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], Tensor):
        return sum(values) / len(values)
    if isinstance(values[0], Output):
        return Output.join(values)
    return functools.reduce(lambda a, b: a.merge(b), values)
