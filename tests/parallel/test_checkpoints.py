"""Checkpoints that many ranks write, and any number read."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fstep
from fstep.checkpoint import orbax_io
from tests.checkpoint import test_format as format_1
from tests.loop.common import make_step
from tests.parallel.ranks import Ranks, mesh_of, on_ranks, torchrun
from tests.parallel.test_loop import examples_of
from tests.parallel.test_tasks import data_of, model_of, tasks_on
from tests.support import assert_close, assert_same, batches, classify, full_chain, mlp, train


def step_for(shard=None, *shape, **options):
    torch.manual_seed(0)
    mesh = mesh_of(*shape) if dist.is_initialized() else None
    return fstep.make_step(mlp(), classify, full_chain(), mesh=mesh, shard=shard, **options)


def write(directory, *layout):
    state = train(step_for(*layout), batches(2))
    with fstep.Checkpointer(directory) as checkpoints:
        checkpoints.save(state, extra={"rank": dist.get_rank() if dist.is_initialized() else 0})
    return fstep.unshard(state)


def read(directory, *layout):
    step, checkpoints = step_for(*layout), fstep.Checkpointer(directory)
    state = checkpoints.resume(step.init())
    step(state, batches(1)[0])  # It is split as the step needs it.
    return fstep.unshard(state), checkpoints.extra()["rank"]


@pytest.mark.parametrize(
    ("size", "layout"),
    [(1, ()), (2, ()), (3, ("params",)), (2, ("optimizer",)), (4, ("params", 2, 2))],
)
def test_what_n_ranks_write_opens_on_m_and_in_one_process(size, layout, ranks, tmp_path):
    state = ranks(size).run(write, tmp_path, *layout)[0] if size > 1 else write(tmp_path)
    writers = {path.name for path in tmp_path.glob("*/shard_*")}
    assert writers == {
        f"shard_{rank}" for rank in range((layout and (layout[1:] or (size,))[-1]) or 1)
    }
    assert_same(read(tmp_path), (state, 0))
    for readers, shard in [(2, "params"), (3, "optimizer"), (3, None)]:
        for rank, found in enumerate(ranks(readers).run(read, tmp_path, shard)):
            assert_same(found, (state, rank if readers == size else 0))


@on_ranks(2)
def test_heads_are_written_by_their_ranks(tmp_path):
    model, tasks = model_of(), tasks_on([0], [1])
    step = fstep.make_step(model, tasks, full_chain(), mesh=mesh_of())
    state = train(step, [{name: batch[name] for name in tasks.local} for batch in data_of(2)])
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
    whole = fstep.unshard(state)
    swapped = step.replace(loss_fn=tasks_on([1], [0]), shard="params")
    assert_same(fstep.unshard(checkpoints.restore(like=swapped.init())), whole)
    with fstep.alone():
        assert_same(fstep.Checkpointer(tmp_path).resume(step.replace(mesh=None).init()), whole)


def fit_until(directory, steps, shard):
    step = step_for(shard)
    loader, checkpoints = fstep.StepLoader(examples_of(11), 4), fstep.Checkpointer(directory)
    return fstep.unshard(fstep.fit(step, step.init(), loader, steps=steps, checkpoints=checkpoints))


def test_the_order_of_the_data_goes_on_with_other_ranks(ranks, tmp_path):
    ranks(3).run(fit_until, tmp_path / "a", 2, "params")
    ranks(2).run(fit_until, tmp_path / "a", 5, "optimizer")
    fit_until(tmp_path / "a", 7, None)
    state, _ = ranks(2).run(fit_until, tmp_path / "a", 10, None)
    assert_close(state, fit_until(tmp_path / "b", 10, None))


@on_ranks(2)
def test_each_rank_keeps_its_carry(tmp_path):
    step = step_for(carry=torch.zeros(1))
    state = step.init().replace(carry=torch.full((2 + dist.get_rank(),), 1.0 + dist.get_rank()))
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
    assert_same(checkpoints.resume(like := step.init()), state)
    with fstep.alone(), pytest.warns(UserWarning, match="carry is not restored"):
        assert_same(fstep.Checkpointer(tmp_path).resume(like).carry, like.carry)


@on_ranks(2)
def test_damage_in_one_shard_sends_all_ranks_to_the_same_older_step(tmp_path):
    step = step_for("params")
    older = train(step, batches(1))
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(older)
        checkpoints.save(train(step, batches(1), older))
    if dist.get_rank() == 0:
        files = (path for path in tmp_path.glob("step_*2/shard_1/**/*") if path.is_file())
        largest = max(files, key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:-1] + b"?")
    dist.barrier()
    with pytest.warns(UserWarning, match="damaged"):
        state = fstep.Checkpointer(tmp_path).resume(step.init())
    assert_same(fstep.unshard(state), fstep.unshard(older))


@on_ranks(2)
def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_nothing(tmp_path):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    state, checkpoints = step_for("params").init(), fstep.Checkpointer(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(orbax_io, "write", full_disk)
        checkpoints.save(state)
        with pytest.raises(fstep.CheckpointError, match="No space"):
            checkpoints.wait()
    assert checkpoints.steps() == []
    with pytest.raises(fstep.RankError, match="different steps"):
        checkpoints.save(state.replace(step=dist.get_rank()))
    with checkpoints:
        checkpoints.save(state)
    assert checkpoints.steps() == [0]


@on_ranks(2)
def test_ranks_that_differ_or_share_no_directory_are_told(tmp_path):
    state = step_for().init()
    drifted = state.replace(params=fstep.tree.map(lambda p: p + dist.get_rank(), state.params))
    with (
        pytest.warns(UserWarning, match="different values"),
        fstep.Checkpointer(tmp_path) as shared,
    ):
        shared.save(drifted)
    own = fstep.Checkpointer(tmp_path / str(dist.get_rank()))
    own.save(state)
    with pytest.raises(fstep.CheckpointError, match="same files"):
        own.wait()


def die_while_saving(directory, victim):
    def write_and_die(*arguments, real=orbax_io.write):
        real(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    step = step_for("params")
    state = train(step, batches(1))
    with fstep.Checkpointer(directory, keep=1) as checkpoints:
        checkpoints.save(state)
        checkpoints.wait()
        if dist.get_rank() == victim:
            orbax_io.write = write_and_die
        checkpoints.save(train(step, batches(1), state))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_checkpoint_exists_only_when_all_ranks_have_written(victim, tmp_path):
    with Ranks(2) as ranks:
        ranks.start(die_while_saving, tmp_path, victim)
        outcomes = ranks.outcomes()
    assert outcomes[victim] == ("died", -signal.SIGKILL)
    assert "RankError" in outcomes[1 - victim][1]
    checkpoints = fstep.Checkpointer(tmp_path)
    assert checkpoints.steps() == [1]
    assert checkpoints.restore(like=step_for().init()).step == 1


def test_torchrun_restarts_a_run_that_is_killed_in_a_save_and_it_ends_on_the_same_bits(tmp_path):
    torchrun("-m", "tests.parallel.restarted", tmp_path, restarts=1)
    assert json.loads((tmp_path / "outcome.json").read_text()) == {"restarts": 1, "resumed": 3}
    like = fstep.tree.map(torch.zeros_like, make_step().init())
    killed, whole = (
        fstep.Checkpointer(tmp_path / k).restore(like=like) for k in ("killed", "whole")
    )
    assert killed.step == 10
    assert_same(killed, whole)


FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_2"


def stored_state(rank):
    state = format_1.stored_state()
    return state.replace(carry=fstep.tree.map(lambda x: x + rank, state.carry))


def write_fixture(directory):
    """How the fixture was made. Never write it again: a new format gets a new one beside it."""
    step = format_1.make_step().replace(mesh=mesh_of(), shard="params")
    state = step.init(state=stored_state(dist.get_rank()))
    state = state.replace(frozen=fstep.unshard(state.frozen))  # The fixture's are whole.
    with fstep.Checkpointer(directory) as checkpoints:
        checkpoints.save(state, format_1.METRICS, {"rank": dist.get_rank()})


@on_ranks(2)
def test_format_2_opens():
    step = format_1.make_step().replace(mesh=mesh_of(), shard="optimizer")
    checkpoints = fstep.Checkpointer(FIXTURE)
    assert_same(fstep.unshard(checkpoints.resume(step.init())), stored_state(dist.get_rank()))
    assert (checkpoints.metrics(), checkpoints.extra()) == (
        format_1.METRICS,
        {"rank": dist.get_rank()},
    )


def test_what_is_written_as_format_2_is_format_2(ranks, tmp_path):
    ranks(2).run(write_fixture, tmp_path)
    new, old = (json.loads(next(d.glob("*/fstep.json")).read_text()) for d in (tmp_path, FIXTURE))
    assert new.keys() == old.keys()
    for key in ("format", "step", "metrics", "leaves", "ranks"):
        assert new[key] == old[key]
    assert old["format"] == 2


@on_ranks(2)
def test_a_split_state_is_not_exported_to_torch():
    model, state = mlp(), step_for("optimizer").init()
    with pytest.raises(TypeError, match="unshard"):
        fstep.export_run(state, model, torch.optim.AdamW(model.parameters()))


@on_ranks(2)
def test_a_partial_restore_into_a_split_state(tmp_path):
    saved, like = write(tmp_path, "optimizer"), step_for("params").init()
    state, _ = fstep.Checkpointer(tmp_path).restore_partial(like=like, only="params", skip="2.*")
    state, like = fstep.unshard((state, like))
    taken = {name: saved.params[name] for name in ("0.weight", "0.bias")}
    assert_same(state, like.replace(params=like.params | taken))
