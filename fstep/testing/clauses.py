"""The clauses of the contract. Each raises if a trial's transform breaks it."""

import math
import tempfile
import warnings
from typing import Any

import torch

from fstep.checkpoint.checkpointer import Checkpointer
from fstep.compiler.api import compile
from fstep.compiler.errors import CompileError
from fstep.core import Flow, TrainState, listing, nest, tree
from fstep.testing.trial import Trial, copied, named, require_equal, stateless


def pure(trial: Trial) -> None:
    """A call changes nothing that it is given, and gives the same bits when it is repeated."""
    seen: list[tuple[Any, Any]] = []

    def note(flow: Flow) -> Flow:
        given = {key: getattr(flow, key) for key in ("params", "grads", "buffers", "loss")}
        seen.append((given, copied(given)))
        return flow

    step = trial.step(just_before=[stateless("note", note)])
    for number, batch in enumerate(trial.batches):
        state = trial.state(number)
        result = step(state, batch)
        require_equal(state, trial.state(number), "It wrote into the state that it was given")
        require_equal(*seen.pop(), "It wrote into the flow that it was given", name="flow")
        require_equal(result, trial.calls[number + 1], "The same call gave another result")


def rollback(trial: Trial) -> None:
    """A refused call, with NaN for every gradient, leaves no trace on the calls after it."""

    def refuse(flow: Flow) -> Flow:
        grads = {key: g * math.nan for key, g in flow.grads.items()}
        return flow.replace(grads=grads, loss=flow.loss * math.nan, accept=flow.accept & False)

    step, refusing = trial.step(), trial.step(before=[stateless("refuse", refuse)])
    state = step.init()
    for number, batch in enumerate(trial.batches):
        before = copied(state)
        state, metrics = refusing(state, batch)
        if not metrics["skipped"]:
            raise AssertionError("It undid a refusal. A guard writes `flow.accept & is_sound`.")
        state = state.replace(step=before.step, skip_streak=before.skip_streak)
        require_equal(state, before, "A refused call changed the state")
        state, _ = step(state, batch)
        require_equal(state, trial.state(number + 1), "A refused call changed the next one")


def unreached(trial: Trial) -> None:
    """A parameter that the loss does not reach has no gradient, and is left alone."""
    key = next(iter(trial.state(0).params))

    def drop(flow: Flow) -> Flow:
        return flow.replace(grads={k: g for k, g in flow.grads.items() if k != key})

    step = trial.step(before=[stateless("drop", drop)])
    state = step.init()
    for batch in trial.batches:
        state, _ = step(state, batch)
    found, wanted = ({key: each.params[key]} for each in (state, trial.state(0)))
    require_equal(found, wanted, "It moved a parameter without a gradient", exact=False, name="")


def compiled(trial: Trial) -> None:
    """One donating graph serves every call, and computes what eager code does."""
    step = compile(trial.step(), donate=True, fullgraph=True, without="branches")  # As on a GPU.
    state = step.init()
    for batch, wanted in zip(trial.batches, trial.calls[1:], strict=True):
        try:
            state, metrics = step(state, batch)
        except CompileError as error:
            raise AssertionError(
                f"Compiled and eager differ, or there is no graph: {error}"
            ) from None
        require_equal((state, metrics), wanted, "Compiled and eager differ", exact=False)
    if step.compilations != 1:
        raise AssertionError(
            f"It was compiled {step.compilations} times. Its state must keep the shapes, dtypes "
            "and strides that `init` gives it."
        )


def checkpoint(trial: Trial) -> None:
    """A run that is saved and resumed ends on the same bits as one that is not."""
    step, middle = trial.step(), len(trial.batches) // 2
    with tempfile.TemporaryDirectory() as folder, Checkpointer(folder) as checkpoints:
        checkpoints.save(trial.state(middle))
        checkpoints.wait()
        state = checkpoints.restore(like=step.init())
    for batch in trial.batches[middle:]:
        state, _ = step(state, batch)
    require_equal(state, trial.state(-1), "The resumed run ended elsewhere")


def meta(trial: Trial) -> None:
    """It runs on tensors without values, so it never waits for a device or strays from it."""
    state = trial.to("meta").state(-1)
    leaves = named(state.opt_state, "state.opt_state")
    if strays := [key for key, leaf in leaves.items() if not leaf.is_meta]:
        raise AssertionError(f"{listing(strays)} is not on the parameters' device.")


def vmap(trial: Trial) -> None:
    """Two states at different points of a run train side by side as each does alone."""

    def together(step: Any, members: list[TrainState], batch: Any) -> Any:
        return torch.func.vmap(step, (0, None), randomness="same")(_stacked(members), batch)

    step = trial.step()
    ahead = trial.state(1).replace(step=0)  # The members share their random draws.
    members = [trial.state(0), ahead]
    for batch in trial.batches[:4]:
        both = together(step, members, batch)
        alone = [step(member, batch) for member in members]
        require_equal(both, _stacked(alone), "Members differ from their own runs", exact=False)
        members = [state for state, _ in alone]
    # A hyper is float64. Stacked, it is no scalar, and does not adapt to narrower weights.
    narrow = trial.to(torch.float32)
    step = narrow.step()
    together(step, [step.init()] * 2, narrow.batches[0])


def half(trial: Trial) -> None:
    """With bf16 or fp16 weights all stays finite, and its own state is at least fp32."""
    finite = [key for key, leaf in named(trial.state(-1)).items() if leaf.isfinite().all()]
    for dtype in (torch.bfloat16, torch.float16):
        with warnings.catch_warnings():  # Rounding the weights is for a wrapper to see to.
            warnings.filterwarnings("ignore", "Weights in half precision")
            state = trial.to(dtype).state(-1)
        leaves = named(state)
        if wrong := [key for key in finite if not leaves[key].isfinite().all()]:
            raise AssertionError(f"With weights in {dtype}, {listing(wrong, 3)} is not finite.")
        entries = nest.named_leaves(state.opt_state, "state.opt_state")
        if wrong := [key for key, leaf in entries if getattr(leaf, "dtype", None) == dtype]:
            raise AssertionError(
                f"{listing(wrong, 3)} is kept in {dtype}, where small increments are lost. Make "
                "it fp32 in `init`."
            )


def _stacked(trees: list[Any]) -> Any:
    return tree.map(lambda *leaves: torch.stack(leaves), *trees)
