"""Getting a state's weights back into a model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import FrozenDict, TrainState, evolve, listing, tree
from fstep.core.contexts import exclusive
from fstep.core.foreach import copies
from fstep.core.internals import in_func_transform, is_dtensor
from fstep.core.numerics import cast
from fstep.distributed.gather import unshard
from fstep.step.model.binding import Binding, binding_for
from fstep.step.model.checks import check_weights
from fstep.step.model.shared import lent_to_user
from fstep.step.model.snapshot import lists_of_names_restored


@contextmanager
def bind(model: Any, state: TrainState, *, weights: str = "params") -> Iterator[Any]:
    """Put a copy of the state's weights into the model for a `with` block, as `generate` needs.

        with fstep.bind(model, state, weights="ema"):
            model.eval()
            text = model.generate(prompt)

    Afterwards the model has its own weights and modes again, also after an exception. A model
    that is a pytree cannot be changed, so use the one that `with ... as bound` gives.

    If the weights are split among ranks, every rank must do this, as for `state_dict`.

    A loss that takes `state` can use it for a teacher. No gradient reaches the weights through it,
    and what it does to its buffers is dropped.

    Args:
        model: The model that the state was made for.
        state: The state of the run.
        weights: "params", or the name of an average such as "ema".

    Yields:
        The model with those weights.

    Raises:
        ValueError: The state belongs to another model, or has no such weights.

    >>> import fstep, torch
    >>> def loss_fn(model, x, *, state):
    ...     with bind(model, state, weights="ema") as teacher:
    ...         target = teacher(x + 1)
    ...     return (model(x) - target).square().mean()
    >>> step = fstep.make_step(nn.Linear(2, 2), loss_fn, fstep.chain(fstep.sgd(), fstep.ema()))
    >>> state, _ = step(step.init(), torch.ones(3, 2))
    """
    with _bound(model, state, weights, copies_frozen=True) as bound:
        yield bound


@contextmanager
def _bound(model: Any, state: TrainState, weights: str, *, copies_frozen: bool) -> Iterator[Any]:
    is_dynamo = torch.compiler.is_dynamo_compiling()
    with nullcontext() if is_dynamo else exclusive():
        binding = binding_for(model)
    check_weights(state, binding)
    state = with_whole_weights(state, weights)
    constant = evolve(state, params=FrozenDict({k: p.detach() for k, p in state.params.items()}))
    params, buffers = copy_of_weights(constant, weights)
    tensors = params | state.frozen | buffers
    if not isinstance(model, nn.Module):
        yield binding.lend(tensors)
        return
    originals = binding.weights.params | binding.weights.frozen | binding.weights.buffers
    if is_dynamo:
        with _lent_in_dynamo(binding, _as_parameters(tensors, originals), originals):
            yield model
        return
    with (
        lent_to_user({} if in_func_transform() else state.frozen, copies=copies_frozen) as frozen,
        _lent(binding, _as_parameters(tensors | frozen, originals)),
    ):
        yield model


def _as_parameters(tensors: dict[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Within a step, the model has plain tensors in place of its parameters."""
    names = [name for name, own in like.items() if isinstance(own, nn.Parameter)]
    names = [name for name in names if not isinstance(tensors[name], nn.Parameter)]
    return tensors | {name: nn.Parameter(tensors[name], requires_grad=False) for name in names}


@contextmanager
def _lent(binding: Binding, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """The weights go in and out between another thread's steps, which need not wait meanwhile."""
    with exclusive(), ExitStack() as stack:
        stack.enter_context(binding.preserved(set_modes=False))
        stack.enter_context(lists_of_names_restored(binding.model))
        binding.lend(tensors)
        restore = stack.pop_all()
    try:
        yield
    finally:
        with exclusive():
            restore.close()


@contextmanager
def _lent_in_dynamo(
    binding: Binding, tensors: Mapping[str, Tensor], originals: Mapping[str, Tensor]
) -> Iterator[None]:
    """There the step preserves the model, but only until its own end."""
    modes = [(module, module.training) for module in binding.model.modules()]
    try:
        binding.lend(tensors)
        yield
    finally:
        binding.lend(originals)
        for module, mode in modes:
            module.training = mode


def state_dict(model: Any, state: TrainState, *, weights: str = "params") -> dict[str, Any]:
    """Take a state's weights out, in the form that `model.load_state_dict` takes.

    The tensors are copies, apart from the frozen ones, and so stay valid when the state is
    donated. For a model that is a pytree, the keys are those of the state.

    Args:
        model: The model that the state was made for.
        state: The state of the run.
        weights: "params", or the name of an average such as "ema".

    Returns:
        A dict with an entry for each key of `model.state_dict()`.

    Raises:
        ValueError: The state belongs to another model, or has no such weights.
    """
    if isinstance(model, nn.Module):
        with exclusive(), _bound(model, state, weights, copies_frozen=False):
            return model.state_dict()
    check_weights(state, binding_for(model))
    state = with_whole_weights(state, weights)
    params, buffers = copy_of_weights(state, weights)
    return {**params, **state.frozen, **buffers}


def copy_of_weights(state: TrainState, weights: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Parameters and buffers in the model's dtypes: the state's own, or an average of them."""
    params, buffers = chosen_weights(with_whole_weights(state, weights), weights)

    def copied(chosen: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return copies({name: cast(x, live[name].dtype) for name, x in chosen.items()})

    return copied(params, state.params), copied(buffers, state.buffers)


def chosen_weights(state: TrainState, weights: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The leaves that hold the parameters and the buffers called `weights`, as they are."""
    _, *averages = weights_in(state, weights)
    if weights != "params" and not averages:
        names = ["params", *dict.fromkeys(name for name, _ in _averages(state.opt_state))]
        raise ValueError(
            f"The state has no weights called {weights!r}, only {listing(map(repr, names))}. "
            "An average, such as fstep.ema(), must be in the training step's chain."
        )

    def chosen(field: str, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        averaged = {k: v for average in averages for k, v in average.get(field, {}).items()}
        return {name: averaged.get(name, x) for name, x in live.items()}

    return chosen("params", state.params), chosen("buffers", state.buffers)


def weights_in(state: TrainState, weights: str) -> list[Any]:
    """The parts of the state that `weights` are made of: the parameters, then the averages."""
    return [state.params, *([] if weights == "params" else _find(state.opt_state, weights))]


def with_whole_weights(state: TrainState, weights: str) -> TrainState:
    """The state in which nothing that `weights` needs is split. Collective, if something is."""
    params, *averages = weights_in(state, weights)
    tables = [params, state.frozen, *(average["params"] for average in averages)]
    if not any(is_dtensor(p) for table in tables for p in table.values()):
        return state
    params, frozen, *wholes = unshard([params, state.frozen, *averages])
    opt_state = _swapped(state.opt_state, averages, wholes)
    return evolve(state, params=params, frozen=frozen, opt_state=opt_state)


def with_buffers(state: TrainState, weights: str, buffers: Mapping[str, Tensor]) -> TrainState:
    """The state in which these buffers go with `weights`."""
    _, *averages = weights_in(state, weights)
    holders = [average["buffers"] for average in averages if "buffers" in average]
    written = [
        holder | {k: buffers[k].to(b.dtype) for k, b in holder.items() if k in buffers}
        for holder in holders
    ]
    if holders:
        return evolve(state, opt_state=_swapped(state.opt_state, holders, written))
    new = {key: b.to(state.buffers[key].dtype) for key, b in buffers.items()}
    return evolve(state, buffers=state.buffers | new)


def _swapped(entries: Any, olds: Sequence[Any], news: Sequence[Any]) -> Any:
    return tree.replace_nodes(entries, dict(zip(map(id, olds), news, strict=True)))


def _find(entries: Mapping[str, Any], wanted: str) -> list[Mapping[str, Any]]:
    """Each group of a partition may have its own average of that name."""
    return [entry for name, entry in _averages(entries) if name == wanted]


def _averages(entries: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    found: list[tuple[str, Mapping[str, Any]]] = []
    for name, entry in entries.items():
        if isinstance(entry, Mapping):
            is_average = isinstance(entry.get("params"), Mapping)
            found += [(name, entry)] if is_average else _averages(entry)
    return found
