"""The CPU route as a whole: its switches, its memory, its cache, and what it leaves to Inductor."""

import itertools
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import nn

import fstep
from fstep.compiler.backends.cpu import arena, backend, cache, link, processor
from tests.support import assert_close, assert_same, batches, classify, full_chain, mlp, train


class Everything(nn.Module):
    """Gives each optimization something to do."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(7, 4, padding_idx=1)
        self.convolution = nn.Conv2d(4, 4, 3, padding=1)
        self.mix = nn.Linear(4, 4)

    def forward(self, tokens):
        x = self.convolution(self.tokens(tokens).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        x = self.mix(x)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True) @ self.tokens.weight.T


def everything():
    transform = fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(0.1),
        fstep.sgd(0.1, momentum=0.9, dampening=0.1),
    )
    step = fstep.make_step(Everything(), lambda m, x: m(x).square().mean(), transform)
    return step, [torch.randint(7, (2, 3, 5)) for _ in range(3)]


@pytest.fixture
def scripts(monkeypatch):
    """What each graph that is replayed was linked into."""
    found, real = [], backend.Replay.__init__
    monkeypatch.setattr(backend.Replay, "__init__", lambda s, x: found.append(x) or real(s, x))
    return found


@pytest.fixture
def links(monkeypatch, tmp_path):
    """The graphs that were not in the cache, which starts empty."""
    found, real = [], link.link
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    monkeypatch.setattr(link, "link", lambda *args: found.append(args) or real(*args))
    return found


def own_kernels(linked):
    names = {name.removesuffix("_float32") for _, name in linked.kernels if "kernel" not in name}
    return names - {"affirm"}


@pytest.mark.skipif(not processor.processor().has_builtin_kernels, reason="needs AVX2 or AVX-512")
@pytest.mark.parametrize(
    ("without", "expected"),
    [
        ((), {"product", "attention", "attention_backward", "norm", "stack", "add_rows"}),
        (
            ("products", "stacks", "leaves", "scalars", "functions"),
            {"attention", "attention_backward", "add_rows"},
        ),
        (
            ("attention", "rows", "channels_last", "serial", "duplicates", "convolutions"),
            {"product", "norm", "stack"},
        ),
        (("replay", "copies"), None),
    ],
)
def test_each_switch_turns_its_optimization_off_and_changes_no_result(without, expected, scripts):
    eager, data = everything()
    step = fstep.compile(eager, donate=True, fullgraph=True, without=without)
    assert_close(train(step, data), train(eager, data), 1e-5)
    assert [own_kernels(linked) for linked in scripts] == ([] if expected is None else [expected])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("labels", [[0, 2, 1, 1, 0, 2], [0, -100, 1, 2, -100, 2], [-100] * 6])
def test_the_short_cross_entropy_has_the_same_gradient(reduction, labels, without_inductor):
    def loss(model, batch):
        losses = F.cross_entropy(model(batch["x"]), batch["y"], reduction=reduction)
        return (losses * batch["x"][:, 0]).sum()

    eager = fstep.make_step(mlp(), loss, fstep.sgd(0.1))
    data = [batches(1)[0] | {"y": torch.tensor(labels)}]
    assert_close(train(fstep.compile(eager, fullgraph=True), data), train(eager, data))


def test_convolutions_of_each_kind_have_eager_codes_gradients():
    model = nn.Sequential(
        nn.Conv2d(3, 128, 1, stride=2),  # Wrong in oneDNN, if it is channels-last.
        nn.BatchNorm2d(128),
        nn.Conv2d(128, 128, 3, stride=2, padding=1),
        nn.Conv2d(128, 64, 1, bias=False),
        nn.Conv2d(64, 8, 2, groups=2),
    )
    eager = fstep.make_step(model, lambda m, x: m(x).square().mean(), fstep.sgd(1.0))
    data = [torch.randn(5, 3, 16, 26) + 3]
    assert_close(train(fstep.compile(eager, fullgraph=True), data), train(eager, data), 1e-5)


def test_the_loops_over_leaves_see_a_donated_scalar_as_it_was():
    def update(flow, opt_state):
        params = {key: p - opt_state["lr"] * flow.grads[key] for key, p in flow.params.items()}
        return flow.replace(params=params), {"lr": opt_state["lr"] / 2}

    halving = fstep.Transform("halving", lambda params, buffers: {"lr": torch.tensor(0.5)}, update)
    eager, data = fstep.make_step(mlp(), classify, halving), batches(3)
    assert_close(train(fstep.compile(eager, donate=True, fullgraph=True), data), train(eager, data))


def test_labels_may_be_bytes(without_inductor):
    eager = fstep.make_step(mlp(), classify, fstep.sgd(0.1))
    data = [batch | {"y": batch["y"].byte()} for batch in batches(2)]
    assert_close(train(fstep.compile(eager, fullgraph=True), data), train(eager, data))


def test_a_cpu_without_those_instructions_calls_torch(monkeypatch, scripts, links):
    monkeypatch.setattr(processor.Processor, "has_builtin_kernels", False)
    eager, data = everything()
    assert_close(train(fstep.compile(eager, fullgraph=True), data), train(eager, data), 1e-5)
    assert [own_kernels(linked) for linked in scripts] == [set()]


def test_a_changed_private_api_leaves_the_graph_to_inductor(monkeypatch, links):
    def changed(*args, **kwargs):
        raise TypeError("unexpected keyword argument 'inner_compile'")

    monkeypatch.setattr(link, "compile_fx", changed)
    eager, data = fstep.make_step(mlp(), classify, fstep.sgd(0.1)), batches(2)
    with pytest.warns(fstep.FallbackWarning, match="inner_compile"):
        state = train(fstep.compile(eager, donate=True), data)
    assert_close(state, train(eager, data))


@pytest.mark.parametrize(
    "damage",
    [
        "del torch._C._storage_Use_Count",
        "import torch._dynamo; del torch.fx.experimental.proxy_tensor.make_fx",
    ],
)
def test_a_missing_private_api_leaves_the_step_eager(damage):
    script = f"""
import torch, fstep
{damage}
step = fstep.make_step({{"w": torch.ones(())}}, lambda m, b: m["w"], fstep.sgd(0.25))
step = fstep.compile(step, donate=True)
print(step(step.init(), None)[0].params["w"].item(), step.compilations)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "0.75 0\n"
    assert done.stderr.count("FallbackWarning: fstep.compile uses a private part") == 1


def test_threads_may_share_a_compiled_step():
    eager, data = fstep.make_step(mlp(), classify, full_chain()), batches(200)
    step, results = fstep.compile(eager, donate=True), []
    alone = train(step, data)
    threads = [threading.Thread(target=lambda: results.append(train(step, data))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, [alone] * 3)


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 9), st.integers(1, 5)), max_size=30))
def test_tensors_that_live_at_once_do_not_overlap(tensors):
    sizes = {i: size for i, (size, _, _) in enumerate(tensors)}
    lives = {i: range(birth, birth + length) for i, (_, birth, length) in enumerate(tensors)}
    offsets, total = arena.place(sizes, lives)
    spans = {i: set(range(offsets[i], offsets[i] + sizes[i])) for i in sizes}
    assert all(offsets[i] % 64 == 0 and offsets[i] + sizes[i] <= total for i in sizes)
    for a, b in itertools.combinations(sizes, 2):
        assert set(lives[a]).isdisjoint(lives[b]) or spans[a].isdisjoint(spans[b])


def test_tensors_that_never_meet_share_memory():
    assert arena.place({"a": 640, "b": 64}, {"a": range(2), "b": range(2, 3)})[1] == 640


class TestCache:
    def run(self, scale=2.0, weights=(1.0, 2.0, 3.0), slope=0.1):
        def loss(model, batch):
            return (model["w"] * F.leaky_relu(batch, slope) * torch.tensor(weights)).sum() * scale

        eager = fstep.make_step({"w": torch.ones(3)}, loss, fstep.sgd(0.1))
        data = [torch.tensor([1.0, -2.0, 3.0])]
        assert_close(train(fstep.compile(eager, fullgraph=True), data), train(eager, data), 1e-6)

    def test_only_a_change_compiles_again(self, links):
        self.run()
        self.run()
        assert len(links) == 1
        for change in [{"scale": 2.5}, {"weights": (1.0, 2.0, 4.0)}, {"slope": 0.2}]:
            self.run(**change)
        assert len(links) == 4

    @pytest.mark.parametrize("pattern", ["*.so", "*[!o]"])
    def test_a_damaged_entry_is_made_again(self, pattern, links, tmp_path):
        self.run()
        for path in tmp_path.glob(pattern):
            path.write_bytes(path.read_bytes()[:-9])
        self.run()
        self.run()
        assert len(links) == 2


def test_a_library_that_is_cut_short_in_inductors_cache_is_compiled_again(tmp_path):
    script = """
import torch, fstep
step = fstep.make_step({"w": torch.zeros(())}, lambda m, b: m["w"].sin(), fstep.sgd(0.25))
step = fstep.compile(step, fullgraph=True, without="replay")
print(step(step.init(), None)[0].params["w"].item())
"""

    def run():
        folder = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_VEC_ISA_OK": "1"}
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, env=os.environ | folder, text=True)

    assert run() == "-0.25\n"
    libraries = {path: path.read_bytes() for path in tmp_path.glob("??/*.so")}
    for path, content in libraries.items():
        path.write_bytes(content[:5000])
        os.utime(path, (0, 0))
    assert run() == "-0.25\n"
    assert any(path.read_bytes() == content for path, content in libraries.items())
