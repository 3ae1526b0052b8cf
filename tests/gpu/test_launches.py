"""How many launches a step takes, beside an eager torch loop with a fused optimizer."""

import dataclasses
from itertools import islice

import pytest
import torch
from torch import nn

import fstep
from benchmarks import workloads
from benchmarks.contenders import BASELINES, CONTENDERS
from tests.gpu.common import no_wait, on_gpu, routed
from tests.support import train
from tests.transforms.library import sign_momentum

pytestmark = pytest.mark.mock_gpu


def normalized():
    layers = [layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())]
    return dataclasses.replace(
        workloads.mlp(64, 10), model=nn.Sequential(*layers, nn.Linear(64, 10))
    )


def gpt_in_bf16():
    return dataclasses.replace(workloads.gpt(), precision="bf16")


SMALL, DEEP = workloads.WORKLOADS["small"], workloads.WORKLOADS["deep"]


def launches(loop, workload):
    work = workload()
    work = dataclasses.replace(work, model=work.model.cuda(), batches=on_gpu(work.batches))
    losses = CONTENDERS[loop].loop(work)
    list(islice(losses, 4))
    with no_wait() as counts:
        next(losses)
    print(f"{loop}: {counts}")
    return counts.launches + counts.replays


@pytest.mark.parametrize(
    ("workload", "share"), [(gpt_in_bf16, 0.6), (normalized, 0.8), (SMALL, 0.8), (DEEP, 0.8)]
)
def test_a_compiled_step(workload, share):
    assert launches("fstep-donated", workload) <= share * launches("fused", workload)


@pytest.mark.parametrize("workload", [gpt_in_bf16, normalized, DEEP])
def test_an_eager_step(workload):
    assert launches("fstep-eager", workload) <= 2 * launches("fused", workload)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("loop", [loop for loop in BASELINES if loop != "channels-last"])
def test_no_baseline_waits_for_the_device(loop):
    assert launches(loop, SMALL) > 0


def update_of(leaves, optimizer):
    """The counts of a step that has no model. A third of its leaves are bf16."""

    class Given(torch.autograd.Function):
        """A loss and gradients that cost no launch: each leaf is its own gradient."""

        @staticmethod
        def forward(ctx, loss, *leaves):
            ctx.save_for_backward(*leaves)
            return loss.detach()

        @staticmethod
        def backward(ctx, grad):
            return None, *ctx.saved_tensors

    shapes = [(n + 1, 3) if n % 2 else (n * n + 1,) for n in range(leaves)]
    dtypes = [torch.float32, torch.float32, torch.bfloat16] * leaves
    model = on_gpu({f"w{n}": torch.ones(shapes[n], dtype=dtypes[n]) for n in range(leaves)})
    transform = fstep.chain(
        fstep.skip_nonfinite(), fstep.clip_by_global_norm(1.0), optimizer, fstep.ema()
    )
    step = fstep.make_step(model, lambda m, loss: Given.apply(loss, *m.values()), transform)
    step, data = routed(step, "compiled"), [torch.ones((), device="cuda")]
    state = train(step, data)
    with no_wait() as counts:
        train(step, data, state)
    print(counts)
    return counts


@pytest.mark.parametrize("optimizer", [fstep.adamw(1e-3), sign_momentum()], ids=repr)
def test_the_update_of_300_leaves_of_two_dtypes(optimizer):
    counts = update_of(300, optimizer)
    assert counts.launches <= 8
    assert counts.copies == 0


@pytest.mark.parametrize("optimizer", [fstep.from_torch(torch.optim.AdamW), fstep.lamb()], ids=repr)
def test_other_optimizers_cost_no_launch_or_upload_for_each_leaf(optimizer):
    counts = update_of(20, optimizer)
    assert counts.launches <= 8
    assert counts.uploads <= 4


def test_convolutions_run_channels_last(monkeypatch):
    def noting(real, positions):
        def call(*args, **kwargs):
            tensors = [args[position] for position in positions]
            layouts.append(all(x.is_contiguous(memory_format=torch.channels_last) for x in tensors))
            return real(*args, **kwargs)

        return call

    layers = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)]
    model = nn.Sequential(*layers, nn.ReLU()).cuda()
    step = fstep.make_step(model, lambda m, x: m(x).sum(), fstep.sgd(), precision="bf16")
    step, data = routed(step, "compiled"), [torch.ones(2, 8, 9, 9, device="cuda")]
    state, layouts = train(step, data), []
    kernels, backward = (
        torch._inductor.select_algorithm.extern_kernels,
        torch.ops.aten.convolution_backward,
    )
    monkeypatch.setattr(kernels, "convolution", noting(kernels.convolution, [0, 1]))
    monkeypatch.setattr(backward, "default", noting(backward.default, [0, 1, 2]))
    train(step, data, state)
    assert layouts == [True] * 4
