"""Checking one graph against the function that it was traced from, on the user's own call."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fstep.compiler import barrier
from fstep.compiler.backends.cpu import arena
from fstep.compiler.capture.arguments import with_leaves
from fstep.compiler.capture.reachable import restored
from fstep.compiler.capture.trace import Arguments
from fstep.compiler.errors import CheckFailed, summary
from fstep.compiler.memory.lives import in_units
from fstep.compiler.runtime.executable import Executable
from fstep.compiler.verification.comparison import Perturbation, Values, compare, computes
from fstep.compiler.verification.memory import free_host_memory
from fstep.compiler.verification.requests import is_asked_for
from fstep.compiler.verification.result import NO_UPDATE, Verification
from fstep.core import nest, tracing
from fstep.core.contexts import set_variable
from fstep.core.history import keeps_history
from fstep.core.internals import dtensor_parts, is_dtensor
from fstep.core.sparse import stored_values
from fstep.core.state import Store, TrainState, fields_of, store_of
from fstep.core.wrapper_tensors import map_parts
from fstep.distributed.collectives import simulated_collectives
from fstep.step.rng import AROUND_STEPS, Key, seeded
from fstep.step.scan_streams import around


class GraphCheck:
    """The check of a graph on one call. It changes nothing, and no other rank takes part."""

    def __init__(
        self, function: Callable[..., Any], executable: Executable, call: Arguments, extra: Any
    ) -> None:
        self._function, self._executable, self._call, self._extra = (
            function,
            executable,
            call,
            extra,
        )
        self._properties = executable.properties
        self._leaves, self._layout = store_of(call.state).flat()
        self.inputs = executable.inputs(self._leaves, call.leaves, extra)
        self._gradients: dict[str, Tensor] = {}

    def run(self, awaits_update: bool) -> Verification:
        """Raises `CheckFailed` if the graph does. Any other failure is an `obstacle`.

        Args:
            awaits_update: Compare nothing unless the call changes the weights.
        """
        properties, tensors = self._properties, nest.tensors_of(self.inputs)
        if any(tensor.is_meta for tensor in tensors):
            return Verification()
        if properties.has_own_collectives:
            return Verification(obstacle="the loss has collectives of its own")
        # The host holds the compiled results, and on a CPU the eager run as well.
        held = sum(leaf.nbytes for leaf in self._leaves)
        needed = 2 * held + (2 * properties.peak if all(x.is_cpu for x in tensors) else 0)
        if needed > free_host_memory():
            return Verification(obstacle=f"that may take {in_units(needed)} more memory")
        if (budget := self._executable.budget) is not None and not is_asked_for():
            memory = self._executable.memory.inputs
            on_device = needed if memory.is_on_host else held + 2 * properties.peak
            if (total := memory.bytes(memory.hints) + on_device) > budget:
                reason = f"that may take {in_units(total)}, which is over memory_budget"
                return Verification(obstacle=f"{reason}. fstep.verify compares them all the same")
        return attempt(lambda: self._compared(awaits_update), tensors)

    def _compared(self, awaits_update: bool) -> Verification:
        actual, is_idle = self._compiled()
        if is_idle and awaits_update:
            return NO_UPDATE
        arena.idle.clear()  # Or eager code's activations would come on top of the graph's.
        result = compare(actual, self._eager, self._properties.precision)
        return NO_UPDATE if is_idle and result else result

    @contextmanager
    def without_effects(self) -> Iterator[None]:
        """A context in which the function or its graph can run, and leave no trace."""
        mutated = [self.inputs[position].detach() for position in self._properties.mutated]
        copies = [tensor.clone() for tensor in mutated]
        try:
            with (
                restored(self._properties.written),
                simulated_collectives(),
                set_variable(tracing.loops_cut_short, True),
            ):
                yield
        finally:
            for tensor, copy in zip(mutated, copies, strict=True):
                tensor.copy_(copy)

    def _compiled(self) -> tuple[Values, bool]:
        """The graph's results, and whether it has left weights as they were that it can change."""

        def keep(gradients: Sequence[Tensor]) -> None:
            pairs = zip(self._properties.gradients, gradients, strict=False)
            self._gradients = {name: grad.to("cpu", copy=True) for name, grad in pairs}

        writes = self._executable.writes
        leaves = [x.clone() if i in writes else x for i, x in enumerate(self._leaves)]
        with self.without_effects(), barrier.observed_by(keep), torch._C._DisableAutocast():
            store = Store({}, (leaves, self._layout), writes)
            result = self._executable(store, self._call.leaves, self._extra)
            results, is_idle = self._own(result), self._is_idle(result)
        on_host = {name: x.cpu() for name, x in results.items()}
        return Values(_by_leaf(self._gradients), on_host), is_idle

    def _is_idle(self, result: Any) -> bool:
        states = [x for _, x in nest.named_leaves(result) if isinstance(x, TrainState)]
        if not states or store_of(states[0]).flat()[1].spans != self._layout.spans:
            return False
        new, span = store_of(states[0]).flat()[0], self._layout.spans["params"]
        pairs = [(new[i], self._leaves[i]) for i in span if new[i] is not self._leaves[i]]
        return bool(pairs) and all(torch.equal(*p) for p in pairs) and computes(pairs[0][0].device)

    def _eager(self, perturb: Perturbation | None) -> Values:
        """The update gets the compiled gradients. Adam would turn a gradient that is nothing but
        rounding into a whole step, in either direction."""
        precision, passes, own = self._properties.precision, itertools.count(1), {}

        def exchange(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
            if next(passes) != self._properties.backward_passes:
                return gradients
            own.update({k: torch.func.debug_unwrap(g).detach() for k, g in gradients.items()})
            if keeps_history():
                return gradients
            given = {
                k: g.to(own[k].device, copy=True) for k, g in self._gradients.items() if k in own
            }
            if perturb is not None:
                given = {name: perturb(grad, precision.results) for name, grad in given.items()}
            return gradients | given

        call, leaves = self._call, list(self._leaves)
        batch = call.leaves
        if perturb is not None:
            for position in (*self._layout.spans["params"], *self._layout.spans["frozen"]):
                leaves[position] = perturb(leaves[position], precision.gradients)
            batch = [perturb(leaf, precision.gradients, is_data=True) for leaf in batch]
        state = TrainState(Store({}, (leaves, self._layout)))
        batch, options = with_leaves((call.batch, call.options), call.leaves, batch)
        # The model may have compiled parts. But `torch.cond` needs Dynamo to find its closures.
        stance = "default" if self._properties.has_control_flow else "force_eager"
        with (
            self.without_effects(),
            set_variable(tracing.gradient_observer, exchange),
            torch.compiler.set_stance(stance),
            _without_cudnn() if self._properties.has_rnn_dropout else nullcontext(),
            seeded(Key(state.rng, state.step, AROUND_STEPS), state),
            around(self._function, is_compiled=True),
        ):
            results = self._own(self._function(state, batch, **options))
        before = _named(state)
        if self._executable.has_collectives and perturb is None:
            # Eager code need not gather a weight that it left alone, and a gather is made up here.
            results = {k: x for k, x in results.items() if not _is_same(x, before.get(k))}
        return Values(_by_leaf(own), results, before)

    def _own(self, result: Any) -> dict[str, Tensor]:
        """A run's results, as copies if they may be among the inputs that are about to be reset."""
        named = _named(result)
        return {k: x.clone() for k, x in named.items()} if self._properties.mutated else named


def attempt(check: Callable[[], Verification], tensors: Sequence[Tensor]) -> Verification:
    """Run a check on these tensors' devices, such that it cannot fail a run that would work."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.inference_mode(False))
        # A GPU's backward pass has its own thread, which would not see the context variables.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if any(tensor.device.type == "cuda" for tensor in tensors):
            stack.callback(torch.cuda.empty_cache)
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode(0)
        try:
            return check()
        except CheckFailed:
            raise
        except Exception as error:
            return Verification(obstacle=f"that failed with {summary(error)}")


@contextmanager
def _without_cudnn() -> Iterator[None]:
    was_on = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_on)


def gradient_name(parameter: str) -> str:
    return f"the gradient of {parameter}"


def _is_same(new: Tensor, old: Tensor | None) -> bool:
    return old is not None and new.dtype == old.dtype and torch.equal(new, old)


def _by_leaf(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    return {gradient_name(name): grad for name, grad in gradients.items()}


def _named(result: Any) -> dict[str, Tensor]:
    """The tensors in a result. Those of a state are named as in the state that it came from."""
    is_step = type(result) is tuple and len(result) == 2 and isinstance(result[0], TrainState)
    parts = {"state": result[0], "metrics": result[1]} if is_step else {"result": result}
    leaves, prefix = dict[str, Any](), "state"
    for name, leaf in nest.leaves_by_name("", parts).items():
        if isinstance(leaf, TrainState):
            leaves |= nest.leaves_by_name(f"{prefix or name}.", fields_of(leaf))
            prefix = ""
        else:
            leaves[name] = torch.tensor(leaf) if type(leaf) in (bool, int, float) else leaf
    plain: dict[str, Tensor] = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Tensor):
            map_parts(plain.setdefault, leaf, name)
    tensors = {name: stored_values(x).detach() for name, x in plain.items()}
    return {name: dtensor_parts(x)[0] if is_dtensor(x) else x for name, x in tensors.items()}
