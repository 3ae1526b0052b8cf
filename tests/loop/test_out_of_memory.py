import gc
import sys
import warnings
import weakref

import psutil
import pytest
import torch

import fstep
from fstep.core.state import store_of
from tests.loop.common import Augmented, bits, loss_fn, make_model, make_step
from tests.loop.processes import Child

MB = 2**20
BATCH = fstep.StepLoader(Augmented(), 8)[0]


def hungry_step(bytes_per_example):
    def loss(model, batch):
        scratch = torch.empty(bytes_per_example(len(batch["x"])), dtype=torch.uint8)
        return loss_fn(model, batch) + 0 * len(scratch)

    return fstep.make_step(make_model(), loss, fstep.adamw(0.01))


def under_a_cap(pipe):
    import resource

    step = hungry_step(lambda examples: examples * 100 * MB)
    state, half = step.init(), fstep.tree.map(lambda x: x[:4], BATCH)
    expected = bits(step(state, half)[0]), bits(step.replace(microbatches=2)(state, BATCH)[0])
    gc.disable()
    cap = psutil.Process().memory_info().vms + 600 * MB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with warnings.catch_warnings(record=True, action="always") as notes:
        garbage = [torch.empty(400 * MB, dtype=torch.uint8)]
        garbage.append(garbage)
        del garbage
        after_freeing = bits(fstep.RetryOutOfMemory(step)(state, half)[0])
        with pytest.raises(torch.OutOfMemoryError) as caught:
            fstep.RetryOutOfMemory(step)(state.replace(step=7), BATCH)
        after_splitting = bits(fstep.RetryOutOfMemory(step, max_microbatches=8)(state, BATCH)[0])
    pipe.send((after_freeing, after_splitting) == expected)
    pipe.send([str(caught.value), str(caught.value.__cause__), *(str(n.message) for n in notes)])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_real_allocation_failures_under_a_memory_cap():
    with Child(under_a_cap) as child:
        assert child.read() is True
        error, cause, freed, split = child.read()
    assert error.startswith("Out of memory at step 7 on rank 0 with microbatches=1")
    assert "allocate" in cause
    assert "second try" in freed
    assert "2 microbatches" in split


class Failing:
    def __init__(self, *errors, donates=False):
        self.errors, self.donates, self.calls = list(errors), donates, 0

    def __call__(self, state, batch):
        self.calls += 1
        if self.donates:
            store_of(state).give_up()
        if self.errors:
            raise self.errors.pop(0)
        return state, {}


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        MemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 1 GB)"),
    ],
)
def test_it_retries_once_and_then_names_the_step_and_rank(error, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    state = make_step().init().replace(step=12)
    with pytest.warns(RuntimeWarning, match="step 12 on rank 3"):
        assert fstep.RetryOutOfMemory(Failing(error))(state, None) == (state, {})
    step = Failing(error, error, error)
    with pytest.raises(torch.OutOfMemoryError, match="step 12 on rank 3") as caught:
        fstep.RetryOutOfMemory(step)(state, None)
    assert (step.calls, caught.value.__cause__) == (2, error)


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), ValueError("out of memory")])
def test_other_errors_are_not_retried(error):
    step = Failing(error)
    with pytest.raises(type(error)) as caught:
        fstep.RetryOutOfMemory(step)(make_step().init(), None)
    assert (step.calls, caught.value) == (1, error)


def test_a_call_whose_donation_has_begun_is_not_retried():
    step = Failing(MemoryError(), donates=True)
    with pytest.raises(torch.OutOfMemoryError, match=r"step 0 .* donated .* checkpoint"):
        fstep.RetryOutOfMemory(step)(make_step().init(), None)
    assert step.calls == 1


def test_the_failed_calls_activations_are_gone_before_the_next_try():
    activations = []

    def loss(model, batch):
        assert [ref() for ref in activations] == [None] * len(activations)
        logits = model(batch["x"])
        activations.append(weakref.ref(logits))
        if len(activations) == 1:
            raise MemoryError
        return logits.sum()

    step = fstep.make_step(make_model(), loss, fstep.sgd(0.1))
    with pytest.warns(RuntimeWarning, match="second try"):
        fstep.RetryOutOfMemory(step)(step.init(), BATCH)


def step_that_fits(most):
    return hungry_step(lambda examples: 2**60 if examples > most else 1)


def test_microbatches_double_up_to_the_limit():
    step = step_that_fits(2)
    with pytest.raises(torch.OutOfMemoryError, match="microbatches=3"):
        fstep.RetryOutOfMemory(step, max_microbatches=3)(step.init(), BATCH)
    retrying = fstep.RetryOutOfMemory(step, max_microbatches=64)
    with pytest.warns(RuntimeWarning, match="4 microbatches"):
        state, _ = retrying(step.init(), BATCH)
    retrying(state, BATCH)  # With no more failures, and so no warning.
    for own, expected in [(1, 4), (8, 8)]:
        restarted = fstep.RetryOutOfMemory(step.replace(microbatches=own))
        restarted.load_state_dict(retrying.state_dict())
        assert restarted.step.microbatches == expected


def test_fit_keeps_the_choice_in_the_checkpoint(tmp_path):
    def run(step, steps, **options):
        return fstep.fit(step, step.init(), [BATCH], steps=steps, max_microbatches=8, **options)

    with pytest.warns(RuntimeWarning, match="2 microbatches"):
        run(step_that_fits(4), 2, checkpoints=fstep.Checkpointer(tmp_path))
    resumed = run(step_that_fits(8), 4, checkpoints=fstep.Checkpointer(tmp_path))
    assert bits(resumed) == bits(run(step_that_fits(8).replace(microbatches=2), 4))
    assert bits(resumed) != bits(run(step_that_fits(8), 4))


def test_a_function_that_cannot_be_split_is_refused_at_once():
    with pytest.raises(TypeError, match="make_step"):
        fstep.RetryOutOfMemory(Failing(), max_microbatches=2)
