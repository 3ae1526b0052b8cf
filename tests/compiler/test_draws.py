"""Draws that a graph computes itself, against the generators that they follow."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fstep
from fstep.compiler.backends.cpu.kernels import draws
from fstep.compiler.backends.cpu.processor import processor
from fstep.compiler.backends.inductor.compilation import compile_stock
from fstep.compiler.capture.rng import _Philox
from fstep.compiler.rng import distributions, philox
from fstep.core.operations import IMPLEMENTATIONS
from tests.compiler import multi_tensor_cases
from tests.compiler.as_if_cuda import interpret_kernels, needs_interpreter
from tests.support import assert_close, batches, classify, mlp, train

aten = torch.ops.aten
SEED, OFFSET, THREADS = -0x123456789ABCDEF, 2**34 - 8, 8


def signed(low, high):
    return torch.tensor([low, high], dtype=torch.uint32).view(torch.int64)


# The known answers of Random123, the generator's reference implementation.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_published_words(counter, key, expected):
    words = philox.words(signed(*counter[:2]), signed(*counter[2:]), signed(*key))
    assert [word.item() for word in words] == expected


def stream_of(thread):
    """A thread's uniform draws, one after another."""
    for counter in itertools.count(OFFSET // 4):
        for word in philox.words(*map(torch.tensor, (counter, thread, SEED))):
            yield (word.item() + 0.5) / 2**32


def normal_stream_of(thread):
    draws = stream_of(thread)
    for u, v in zip(draws, draws, strict=True):
        radius = math.sqrt(-2 * math.log(u))
        yield from (radius * math.sin(2 * math.pi * v), radius * math.cos(2 * math.pi * v))


def in_turns(size, run, stream=stream_of):
    """What a kernel fills memory with if its threads take turns, `run` entries at a time."""
    streams = itertools.cycle([stream(thread) for thread in range(THREADS)])
    draws = (value for own in streams for value in itertools.islice(own, run))
    return torch.tensor(list(itertools.islice(draws, size)))


class Generator:
    def take(self, device, words, members):
        return torch.tensor(SEED), torch.tensor(OFFSET - 4), 4


def drawn(monkeypatch, op, *args):
    monkeypatch.setattr(philox, "threads_for", lambda size, device: THREADS)
    return distributions.on_cuda(op, args, {})(_Philox(Generator(), None))


@pytest.mark.parametrize(
    ("dtype", "shape", "run"),
    [
        (torch.float32, (2, 3, 4, 5), 4),
        (torch.bfloat16, (2, 3, 4, 5), 8),
        (torch.half, (1, 3, 4, 5), 4),
    ],
)
def test_dropout_follows_the_order_in_memory(dtype, shape, run, monkeypatch):
    x = torch.randn(shape).to(dtype, memory_format=torch.channels_last)
    result, mask = drawn(monkeypatch, aten.native_dropout.default, x, 0.25, True)
    assert torch.equal(mask.permute(0, 2, 3, 1).flatten(), in_turns(x.numel(), run) < 0.75)
    torch.testing.assert_close(result, x * mask / 0.75, check_stride=True)


def test_dropout_of_an_odd_size_follows_the_order_of_the_indices(monkeypatch):
    _, mask = drawn(monkeypatch, aten.native_dropout.default, torch.ones(9, 7).t(), 0.5, True)
    assert torch.equal(mask.flatten(), in_turns(63, 1) < 0.5)


def test_uniform_normal_and_bernoulli(monkeypatch):
    uniform, normal = in_turns(77, 1), in_turns(77, 1, normal_stream_of)
    for expected, op, *args in [
        (uniform, aten.rand.default, [77]),
        (uniform * 5 - 2, aten.uniform_.default, torch.empty(77), -2, 3),
        ((uniform < 0.3).float(), aten.bernoulli_.float, torch.empty(77), 0.3),
        (normal, aten.randn_like.default, torch.empty(77)),
        (normal * 3 + 1, aten.normal_.default, torch.empty(77), 1, 3),
    ]:
        torch.testing.assert_close(drawn(monkeypatch, op, *args), expected)


def test_each_member_draws_from_its_own_seed(monkeypatch):
    class Generators:
        def take(self, device, words, members):
            return torch.tensor([5, SEED]), torch.tensor(OFFSET - 4), 4

    monkeypatch.setattr(philox, "threads_for", lambda size, device: THREADS)
    source, x = _Philox(Generators(), None, (2,)), torch.ones(2, 8, 5).mT
    _, mask = distributions.on_cuda(aten.native_dropout.default, (x, 0.5, True), {}, (2,))(source)
    normal = distributions.on_cuda(aten.randn.default, ([77],), {}, (2,))(source)
    assert torch.equal(mask[1].t().flatten(), in_turns(40, 4) < 0.5)
    torch.testing.assert_close(normal[1], in_turns(77, 1, normal_stream_of))
    assert not torch.isin(normal[0], normal[1]).any()


def two_draws(seed, offset):
    uniform = philox.draw(seed, offset, [7, 11], 0, THREADS, 4, False)
    return [uniform, philox.draw(seed, offset, [77], 0, THREADS, 1, True) * 2]


def test_inductor_computes_them_inline(monkeypatch):
    inputs = [torch.tensor(SEED), torch.tensor(OFFSET)]
    compiled = compile_stock(make_fx(two_draws, tracing_mode="fake")(*inputs), frozenset(), 1)
    expected = [in_turns(77, 4).view(7, 11), in_turns(77, 1, normal_stream_of) * 2]
    monkeypatch.delattr(philox, "values")
    torch.testing.assert_close(list(compiled(inputs)), expected)


class TestInterpreted:
    pytestmark = needs_interpreter

    def test_the_multi_tensor_kernels_compute_them_inline(self, monkeypatch):
        interpret_kernels(monkeypatch)
        multi_tensor_cases.check(two_draws, torch.tensor(SEED), torch.tensor(OFFSET))


def test_the_replay_draws_eager_codes_masks_without_python(monkeypatch):
    if not (processor().has_builtin_kernels and draws._is_torchs("bernoulli", "bool")):
        pytest.skip("this build of torch, or this processor, keeps torch's own draws")

    def loss(model, batch):
        # One word between the masks leaves a pair astride each renewal of the state.
        return classify(model, batch) * torch.rand(()) + classify(model, batch) * torch.rand(())

    model = mlp(nn.Dropout(0.3), nn.Dropout1d(0.1), nn.Dropout(0.5))
    step, data = fstep.make_step(model, loss, fstep.sgd(0.1)), batches(3, 101)
    monkeypatch.delitem(IMPLEMENTATIONS, "sample")
    assert_close(train(fstep.compile(step, fullgraph=True), data), train(step, data))
