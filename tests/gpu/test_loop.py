"""Batches on their way to a GPU, a state on its way back, and the demo."""

import argparse
import subprocess
import sys
import textwrap

import pytest
import torch

import fstep
from fstep.demo import __main__ as demo
from tests.gpu import mock
from tests.gpu.common import no_wait, on_gpu, routed
from tests.support import assert_same, batches, classify, full_chain, mlp, snapshot, train

pytestmark = pytest.mark.gpu


def test_prefetched_batches_arrive_with_no_wait():
    data = batches(6)
    with no_wait():
        arrived = list(fstep.prefetch(data, "cuda"))
    assert_same(arrived, on_gpu(data))


@pytest.mark.mock_gpu
def test_a_rank_on_the_second_gpu_opens_no_context_on_the_first(tmp_path):
    script = f"""
        import torch, fstep
        from tests.gpu import mock
        from tests.support import batches, classify, full_chain, mlp, train

        torch.cuda.set_device(1)
        step = fstep.make_step(mlp().cuda(), classify, full_chain())
        source = (batch | {{"made there": torch.ones(6).cuda()}} for batch in batches(6))
        with fstep.Checkpointer({str(tmp_path)!r}) as checkpoints:
            checkpoints.save(train(step, fstep.prefetch(source, "cuda")))
        print(mock.devices_used())
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert printed == "{1}\n"


def test_a_state_may_be_donated_while_it_is_on_its_way_to_the_host(tmp_path):
    data = on_gpu(batches())
    step = routed(fstep.make_step(mlp().cuda(), classify, full_chain()), "graph")
    saved = snapshot(state := train(step, data))
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        train(step, data, state)
        assert_same(checkpoints.restore(like=step.init()), saved)


@pytest.mark.mock_gpu
def test_a_save_copies_into_pinned_memory_and_the_loop_does_not_wait(tmp_path):
    # The mock's copies are real, so a state of known values shows that the right ones come back.
    state = fstep.make_step(mlp().cuda(), classify, full_chain()).init()
    state = fstep.tree.map(lambda x: torch.randint(1, 9, x.shape).to(x.device, x.dtype), state)
    leaves = sum(leaf.is_cuda for leaf in fstep.tree.leaves(state))
    with fstep.Checkpointer(tmp_path) as checkpoints:
        with mock.counting() as counts, mock.stuck():
            checkpoints.save(state)
        restored = checkpoints.restore(like=state)
    assert (counts.downloads, counts.pageable_copies) == (leaves, 0)
    assert_same(*(fstep.tree.map(torch.Tensor.cpu, own) for own in (restored, state)))


@pytest.mark.mock_gpu
# On the mock, a loss is whatever an earlier test has left in that memory.
@pytest.mark.filterwarnings("ignore:The validation loss is not finite")
def test_the_demo_runs_to_its_end_as_replays(capsys, tmp_path):
    with mock.counting() as counts:
        demo.main(argparse.Namespace(steps=20, text=None, checkpoint=tmp_path, wandb=False))
    assert "A bigram model" in capsys.readouterr().out
    assert counts.replays == 19
