import itertools
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

import fstep
from fstep.loop.data.generators import BeforeDraws
from tests.loop.common import Augmented, bits, seed_everything, stateful_loader

PATIENCE = 30  # Seconds for what must happen. A sound run never waits for them.
GRACE = 0.05  # Seconds for what must not.


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "fstep-prefetch"]


class Announcing:
    """Counts, and tells how far it has got."""

    def __init__(self, length=20):
        self.made = [threading.Event() for _ in range(length)]
        self.state = {"next": 0}

    def __len__(self):
        return len(self.made)

    def __iter__(self):
        while (n := self.state["next"]) < len(self):
            self.state["next"] += 1
            self.made[n].set()
            yield n

    def state_dict(self):
        return self.state  # Not a copy.

    def load_state_dict(self, state):
        self.state = dict(state)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 20])
def test_every_batch_comes_in_order_in_every_pass(length):
    batches = fstep.prefetch(range(length))
    assert list(batches) == list(batches) == list(range(length))
    assert len(batches) == length
    assert not threads()


def test_batches_are_moved():
    batches = fstep.prefetch([{"x": np.ones(2), "name": "a"}] * 4, "meta")
    assert [(batch["x"].is_meta, batch["name"]) for batch in batches] == [(True, "a")] * 4


def test_it_loads_size_batches_ahead_and_no_more():
    source = Announcing()
    batches = iter(fstep.prefetch(source, size=3))
    assert [next(batches), next(batches)] == [0, 1]
    assert source.made[4].wait(PATIENCE)
    assert not source.made[5].wait(GRACE)
    batches.close()
    assert not threads()


def test_a_loader_that_shuffles_is_run_ahead_and_one_that_seeds_is_not():
    class Where(Augmented):
        def __getitem__(self, index):
            return threading.current_thread().name

    assert list(fstep.prefetch(DataLoader(Where(), 2, shuffle=True)))[-1] == ["fstep-prefetch"] * 2
    here = threading.current_thread().name
    assert list(fstep.prefetch(fstep.StepLoader(Where(), 2, stop=5)))[-1] == [here] * 2


@pytest.mark.parametrize("good", [0, 1, 5])
@pytest.mark.parametrize("error", [OSError("gone"), KeyboardInterrupt()])
def test_an_error_comes_after_the_batches_before_it(good, error):
    def source():
        yield from range(good)
        raise error

    seen = []
    with pytest.raises(type(error)) as caught:
        seen.extend(fstep.prefetch(source()))
    assert (caught.value, seen) == (error, list(range(good)))
    assert "source" in [entry.name for entry in caught.traceback]
    assert not threads()


def test_leaving_a_loop_whose_source_is_stuck_does_not_wait_for_it():
    stuck, released = threading.Event(), threading.Event()

    def source():
        yield from range(2)
        stuck.set()
        released.wait()

    for n in fstep.prefetch(source()):
        if n == 1:
            assert stuck.wait(PATIENCE)
            break
    (thread,) = threads()
    released.set()
    thread.join(PATIENCE)
    assert not threads()


UNFINISHED = """
import itertools, threading, torch, fstep
busy = iter(fstep.prefetch((torch.ones(200, 200).matrix_power(50) for _ in itertools.count())))
stuck = iter(fstep.prefetch(n if n < 2 else threading.Event().wait() for n in range(3)))
next(stuck), next(stuck), next(busy), next(busy)
"""


def test_a_process_exits_cleanly_in_the_middle_of_a_pass():
    done = subprocess.run([sys.executable, "-c", UNFINISHED], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_new_pass_ends_the_old_one():
    batches = fstep.prefetch(range(10))
    old = iter(batches)
    assert list(itertools.islice(old, 3)) == [0, 1, 2]
    assert list(batches) == list(range(10))
    with pytest.raises(RuntimeError, match="ended by a new one"):
        next(old)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_source_may_refill_one_buffer(device):
    def source():
        buffer = np.zeros(2)
        for n in range(6):
            buffer[:] = n
            yield buffer

    assert [batch[0] for batch in list(fstep.prefetch(source(), device))] == list(range(6))


def test_the_saved_position_does_not_run_ahead():
    source = Announcing()
    batches = fstep.prefetch(source)
    for n in batches:
        assert n == 0 or source.made[min(n + 2, 19)].wait(PATIENCE)
        assert batches.state_dict() == {"next": n + 1}
        if n == 7:
            break
    batches.load_state_dict(batches.state_dict())
    assert list(batches) == list(range(8, 20))
    assert not hasattr(fstep.prefetch([]), "state_dict")


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_through_a_checkpoints_extra(workers, tmp_path):
    def make():
        return fstep.prefetch(stateful_loader(range(40), 4, shuffle=True, num_workers=workers))

    state = fstep.make_step({"w": torch.ones(())}, lambda m, x: m["w"], fstep.sgd(1.0)).init()
    loader, seen = make(), []
    with fstep.Checkpointer(tmp_path) as checkpoints:
        for batch in loader:
            seen.append(batch)
            if len(seen) == 4:
                checkpoints.save(state, extra=loader.state_dict())
        resumed = make()
        resumed.load_state_dict(checkpoints.extra())
    assert bits(list(resumed)) == bits(seen[4:])


def with_own_seed():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return torch.rand(3)


DRAWS = {
    "rand": lambda: torch.rand(3),
    "in place": lambda: torch.empty(3).normal_(),
    "dropout": lambda: nn.Dropout(0.5)(torch.ones(30)),
    "step loader": lambda: fstep.StepLoader(Augmented(), 2)[0]["draws"],
    "own seed": with_own_seed,
    "numpy": lambda: torch.tensor(np.random.rand(3)),
    "python": lambda: torch.tensor(random.random()),
}


@pytest.mark.parametrize(
    ("name", "first"),
    [*itertools.product(DRAWS, [0]), *itertools.product(list(DRAWS)[:4], [3])],
)
def test_prefetching_changes_no_random_number(name, first):
    """Each step pauses where a source that ran ahead would take its dropout's bits."""

    def run(wrap, pause):
        made = [threading.Event() for _ in range(8)]

        def source():
            for n in range(6):
                noise = DRAWS[name]() if n >= first else torch.zeros(())
                made[n].set()
                yield {"n": n, "noise": noise}

        def loss_fn(model, batch):
            for n in (1, 2):
                made[batch["n"] + n].wait(pause)
            return F.dropout(model["w"]).square().sum() * batch["noise"].sum().cos()

        seed_everything(0)
        step = fstep.make_step({"w": torch.ones(50)}, loss_fn, fstep.sgd(0.1))
        state, own_draws = step.init(), []
        for batch in wrap(source()):
            state, _ = step(state, batch)
            own_draws += [batch["noise"], *(DRAWS[own]() for own in ("rand", "numpy", "python"))]
        return bits([state, own_draws])

    assert run(fstep.prefetch, GRACE / 10) == run(iter, 0)


def test_a_source_that_begins_to_draw_late_waits_until_its_batch_is_wanted():
    about_to, drew = threading.Event(), threading.Event()

    def source():
        yield from range(2)
        about_to.set()
        torch.rand(())
        drew.set()
        yield 2

    batches = iter(fstep.prefetch(source()))
    assert [next(batches), next(batches)] == [0, 1]
    assert about_to.wait(PATIENCE)
    assert not drew.wait(GRACE)
    assert list(batches) == [2]


X = torch.full((1, 2, 4, 4), 0.5)
CALLS = [
    *(lambda f=f: f(X) for f in (torch.rand_like, torch.bernoulli, torch.poisson, torch.normal)),
    *(lambda f=f: f(X) for f in (F.dropout, F.dropout2d, F.gumbel_softmax, nn.AlphaDropout())),
    *(lambda f=f: f(-X) for f in (nn.RReLU(), nn.FractionalMaxPool2d(2, 2))),
    *(lambda f=f: f(X.clone()) for f in (nn.init.kaiming_uniform_, nn.init.trunc_normal_)),
    *(lambda f=f: f(X.clone()) for f in (nn.init.orthogonal_, nn.init.normal_)),
    lambda: torch.randperm(5),
    lambda: torch.randint(5, (2,), generator=torch.default_generator),
    lambda: X[0, 0].multinomial(1),
    lambda: torch.distributions.Beta(1.0, 2.0).sample(),
    lambda: torch.ops.aten.rand.default([2]),
    lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.5),
    lambda: nn.LSTM(4, 4, 2, dropout=0.5)(X[0]),
    lambda: torch.rand(2, generator=torch.Generator()),
    lambda: F.interpolate(F.pad(F.normalize(X), (1, 1)), 3).flip(0),
    lambda: default_collate([X[0], X[0]]).float().numpy(),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_draw_is_noticed_exactly_when_the_global_generator_moves(call):
    noticed, before = threading.Event(), torch.get_rng_state()
    with BeforeDraws(noticed.set):
        call()
    assert noticed.is_set() == (not torch.equal(before, torch.get_rng_state()))


@pytest.mark.parametrize(
    ("source", "size", "message"), [(3, 2, "iterable"), ([], 0, "size"), ([], True, "size")]
)
def test_bad_arguments_are_named(source, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fstep.prefetch(source, size=size)
