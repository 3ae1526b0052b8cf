"""The transform around a torch optimizer."""

from typing import Any

import torch
from torch.optim import Optimizer

from fstep.core import Flow, Tensors, Transform, factory, hypers_in
from fstep.core.history import keeps_history
from fstep.core.internals import is_readable
from fstep.core.numerics import cast, finest_float, scalar, widen
from fstep.transforms.common import report, stored_like
from fstep.transforms.from_torch.builder import OptimizerBuilder
from fstep.transforms.from_torch.custom_op import CustomOp
from fstep.transforms.from_torch.dry_run import examine
from fstep.transforms.from_torch.functional import Inputs, OptState, Route


@factory
def from_torch(cls: type[Optimizer], /, *, name: str | None = None, **options: Any) -> Transform:
    """A pure transform that computes what `cls(parameters, **options)` does. Reports `lr`.

    A class that branches on a tensor's value cannot be traced. A compiled step then calls it
    between its kernels, with one warning, and differentiating through it is an error. A class
    that needs a closure is refused.

    `make_step` tries the class on random data, to learn what state it keeps.

    Args:
        cls: A subclass of `torch.optim.Optimizer`.
        name: The transform's key in `state.opt_state`. By default, the class's name in lower case.
        **options: The class's own options. A number among them may be a `hyper` or a schedule.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: From `make_step`, if the class keeps a state that is not a fixed set of tensors
            and numbers.
        TypeError: `cls` is not such a class, or it needs a closure.

    >>> import fstep
    >>> transform = from_torch(torch.optim.Rprop, lr=0.25)
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, transform)
    >>> state, _ = step(step.init(), None)
    >>> state.params["w"], state.opt_state["rprop"]["state"]["w"]["step_size"]
    (tensor(0.7500), tensor(0.2500))
    """
    builder = OptimizerBuilder(cls, options)
    owner = builder.name.lower() if name is None else name
    prepared: dict[Any, _Routes] = {}

    def routes(params: Tensors) -> "_Routes":
        key = tuple((name, tuple(p.shape), p.dtype) for name, p in params.items())
        if key not in prepared:
            prepared[key] = _Routes(builder, params)
        return prepared[key]

    def init(params: Tensors, buffers: Tensors) -> OptState:
        wide = {key: widen(p) for key, p in params.items()}
        return routes(wide).functional.init(wide)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, OptState]:
        count, wide = opt_state["count"], {key: widen(p) for key, p in flow.params.items()}
        grads = {key: cast(g, wide[key].dtype) for key, g in flow.grads.items()}
        values = {place: flow.resolve(number, count) for place, number in builder.changing.items()}
        dtype = finest_float(count.device)
        now = {place: cast(scalar(value, count.device), dtype) for place, value in values.items()}
        inputs, way = Inputs(wide, grads, opt_state, list(now.values())), routes(wide)
        new, opt_state = way.choose(inputs)(inputs)
        flow = flow.replace(params={k: stored_like(p, new[k]) for k, p in flow.params.items()})
        lr = now.get(("lr", None), builder.lr)
        return flow if lr is None else report(flow, owner, "lr", lr), opt_state

    return Transform(owner, init, update, "optimizer", hypers=hypers_in(builder.changing.values()))


class _Routes:
    """The ways to make an update of one set of parameters."""

    def __init__(self, builder: OptimizerBuilder, params: Tensors) -> None:
        self.functional, self._obstacle = examine(builder, params)
        reason = self._obstacle or "torch.compile cannot follow it, where fstep.compile can"
        self._custom_op = CustomOp(self.functional, params, reason)

    def choose(self, inputs: Inputs) -> Route:
        if torch.compiler.is_dynamo_compiling():
            return self._custom_op
        if is_readable(inputs.opt_state["count"]) and not keeps_history():
            return self.functional.with_numbers
        if self._obstacle is None:
            return self.functional.with_tensors
        if inputs.are_differentiated():
            raise RuntimeError(
                f"Cannot differentiate through {self.functional.builder.name}, since it cannot be "
                f"traced ({self._obstacle}). Use one of fstep's own optimizers, such as fstep.adam."
            )
        return self._custom_op
