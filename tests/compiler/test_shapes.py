"""A stream of changing shapes: few graphs, eager code's results, and an exact resume."""

import copy
import functools
import math
import operator
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import nn

import fstep
from fstep.compiler import notice
from fstep.compiler.backends.cpu import arena, cache, link, sizes
from fstep.compiler.errors import Unsupported
from fstep.compiler.size_guards import SizeGuards
from tests.support import assert_close, assert_same, batch_of, classify, full_chain, mlp, train


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.mix = nn.Embedding(7, 8), nn.Linear(8, 8)

    def forward(self, tokens):
        x = self.mix(F.dropout(self.tokens(tokens), 0.2))[:, None]
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]
        return x @ self.tokens.weight.T


def next_token(model, tokens):
    logits = model(tokens)[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / len(tokens)


def texts(*shapes):
    return [torch.randint(7, shape) for shape in shapes]


def rungs(step):
    return [row.rung for row in step.report().rows]


@pytest.mark.usefixtures("without_inductor")
class TestGraphs:
    @pytest.mark.parametrize(("options", "graphs"), [({}, 2), ({"dynamic": True}, 1)])
    def test_lengths_and_a_short_last_batch_share_a_graph(self, options, graphs):
        eager = fstep.make_step(Tagger().double(), next_token, full_chain())
        step = fstep.compile(eager, fullgraph=True, **options)
        data = texts((4, 8), (4, 4), *((4, n) for n in range(3, 20)), (3, 8), (2, 5))
        assert_close(train(step, data), train(eager, data))
        assert step.compilations == graphs

    def test_a_height_may_begin_to_vary_after_the_width(self):
        eager = fstep.make_step(nn.Conv2d(3, 2, 3).double(), lambda m, x: m(x).mean(), fstep.sgd())
        step = fstep.compile(eager, fullgraph=True)
        data = [torch.rand(2, 3, *sides).double() for sides in [(6, 6), (6, 9), (7, 5), (8, 8)]]
        assert_close(train(step, data), train(eager, data))
        assert step.compilations == 2

    def test_a_batch_of_one_has_its_own(self):
        eager = fstep.make_step(mlp(), lambda m, b: m(b["x"]).squeeze().mean(0).sum(), fstep.sgd())
        step = fstep.compile(eager, fullgraph=True, dynamic=True)
        data = [batch_of(size) for size in (5, 1, 3, 1)]
        assert_close(train(step, data), train(eager, data))
        assert step.compilations == 2

    def test_an_update_that_is_compiled_apart_has_no_symbolic_size(self):
        eager = fstep.make_step(mlp(), classify, fstep.adamw(), microbatches=2)
        step = fstep.compile(eager, fullgraph=True, dynamic=True)
        data = [batch_of(size) for size in (4, 10, 6)]
        assert_close(train(step, data), train(eager, data))
        found = {(row.stage, row.rung) for row in step.report().rows}
        assert found == {("grad", "graph with symbolic sizes"), ("update", "graph")}
        assert step.compilations == 2

    def test_a_list_of_integers_is_one_input_unless_python_reads_it(self):
        data = [(batch_of(n)["x"], list(range(n, 2 * n))) for n in (3, 4, 5, 6)]
        for use, graphs in [
            (torch.tensor, 2),
            (lambda x: len(x), 2),
            (lambda numbers: numbers[0], 4),
        ]:
            eager = fstep.make_step(
                mlp(), lambda m, b, use=use: (m(b[0])[:, 0] * use(b[1])).mean(), fstep.sgd(0.1)
            )
            step = fstep.compile(eager, fullgraph=True)
            assert_close(train(step, data), train(eager, data))
            assert step.compilations == graphs

    def test_exact_shapes_are_counted(self):
        step = fstep.compile(fstep.make_step(mlp(), classify, fstep.sgd()), exact_shapes=2)
        train(step, [batch_of(size) for size in (5, 6, 7, 8)])
        assert rungs(step) == ["graph"] * 2 + ["graph with symbolic sizes"] * 2

    def test_a_mistaken_first_batch_does_not_count(self):
        step = fstep.compile(fstep.make_step(mlp(), classify, fstep.sgd()))
        with pytest.raises(ValueError, match="batch_size"):
            train(step, [batch_of(5) | {"y": torch.zeros(4).long()}])
        train(step, [batch_of(6)])
        assert rungs(step)[-1] == "graph"

    def test_options_that_contradict_each_other_raise(self):
        with pytest.raises(ValueError, match="exact_shapes"):
            fstep.compile(classify, dynamic=True, exact_shapes=2)
        with pytest.raises(TypeError, match="dynamic"):
            fstep.compile(classify, dynamic="no")

    def test_a_long_compile_says_why_it_runs(self, monkeypatch, caplog):
        monkeypatch.setattr(notice, "PATIENCE", 0)
        threads = threading.active_count()
        train(fstep.compile(fstep.make_step(mlp(), classify, fstep.sgd())), map(batch_of, (5, 6)))
        first, second = caplog.messages
        assert all(words in first for words in ("classify at", "its first call"))
        assert "symbolic sizes" in second
        assert threading.active_count() == threads


def hinted(model, batch):
    """A loss that differs from graph to graph, as their rounding may."""
    size = batch["x"].shape[0]
    return classify(model, batch) * (1 if isinstance(size, int) else size.node.hint)


@pytest.mark.parametrize(
    ("stop", "how", "microbatches"),
    [(1, "checkpoint", 1), (4, "checkpoint", 1), (2, "copy", 1), (2, "fit", 2)],
)
def test_a_resumed_run_has_the_same_graph_for_each_shape(
    stop, how, microbatches, without_inductor, tmp_path
):
    eager = fstep.make_step(mlp(), hinted, fstep.sgd(0.1), microbatches=microbatches)
    fresh = functools.partial(fstep.compile, eager, donate=True, verify=False)
    data = [batch_of(size) for size in (10, 14, 6, 18, 8, 10, 14, 4)]
    if how == "copy":
        state = copy.deepcopy(train(fresh(), data[:stop]))
    else:
        with fstep.Checkpointer(tmp_path) as checkpoints:
            if how == "fit":
                fstep.fit(fresh(), eager.init(), data, steps=stop, checkpoints=checkpoints)
            else:
                checkpoints.save(train(fresh(), data[:stop]).replace(carry=None))
            state = checkpoints.resume(eager.init())
    assert_same(train(fresh(), data[stop:], state), train(fresh(), data))


def test_the_replay_serves_every_shape_also_from_the_disk(monkeypatch, tmp_path):
    links, real = [], link.link
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    monkeypatch.setattr(link, "link", lambda *args: links.append(args) or real(*args))
    eager = fstep.make_step(Tagger(), next_token, fstep.sgd(0.1, momentum=0.9))
    data = texts((4, 39), (2, 3), (3, 17), (40, 130), (5, 8), (2, 600))
    states = []
    for _ in range(2):
        step = fstep.compile(eager, donate=True, fullgraph=True, dynamic=True)
        states.append(train(step, data))
        assert {row.backend for row in step.report().rows} == {"CPU replay"}
    assert len(links) == 1
    assert_same(*states)
    assert_close(states[0], train(eager, data), 1e-5)


def test_the_replay_takes_sizes_that_depend_on_data():
    def loss(model, batch):
        chosen = model(batch["x"][batch["y"] > 0]) + batch["x"][batch["y"] > 0].sum()
        return chosen.square().sum(), {"rows": fstep.Output(chosen)}

    eager = fstep.make_step(mlp(), loss, fstep.sgd(0.1))
    step = fstep.compile(eager, donate=True, fullgraph=True, dynamic=True)
    labels = [[0, 1, 2, 1], [0, 0, 0], [0, 1], [1] * 300]
    data = [batch_of(len(y)) | {"y": torch.tensor(y)} for y in labels]
    assert_close(train(step, data), train(eager, data))
    assert {row.backend for row in step.report().rows} == {"CPU replay"}


A, B = (sizes.symbol(name, 5, 2, is_given=True) for name in "ab")
# Each is a function of two sizes, and serves for integers too.
FORMULAS = st.recursive(
    st.sampled_from([lambda a, b: a, lambda a, b: b])
    | st.integers(-3, 70).map(lambda n: lambda a, b: n),
    lambda parts: st.one_of(
        st.builds(
            lambda op, f, g: lambda a, b: op(f(a, b), g(a, b)),
            st.sampled_from([operator.add, operator.sub, operator.mul, sizes.maximum]),
            parts,
            parts,
        ),
        st.builds(
            lambda op, f, n: lambda a, b: op(f(a, b), n),
            st.sampled_from([operator.floordiv, operator.mod]),
            parts,
            st.integers(1, 9),
        ),
    ),
    max_leaves=6,
)


@given(st.lists(FORMULAS, min_size=8, max_size=8), st.integers(2, 40), st.integers(2, 40))
def test_a_symbolic_size_computes_what_integers_do(formulas, a, b):
    for formula in formulas:
        size = formula(A, B)
        assert eval(repr(size), {"a": a, "b": b}) == formula(a, b)
        assert sizes.hint(size) == formula(5, 5)
        assert sizes.least(size) is None or sizes.least(size) <= formula(a, b)


@pytest.mark.parametrize("use", [bool, int, math.sqrt, range, lambda n: n < 9, lambda n: n / 2])
def test_no_choice_is_made_by_a_symbolic_size(use):
    with pytest.raises(Unsupported):
        use(A)


UNITS = [lambda a, b: 1, lambda a, b: a, lambda a, b: a * b, lambda a, b: a * (b - 1)]
TENSORS = st.tuples(st.sampled_from(UNITS), st.integers(1, 300), st.integers(0, 5))


@given(st.lists(TENSORS, max_size=12), st.integers(2, 40), st.integers(2, 40))
def test_tensors_of_symbolic_sizes_do_not_overlap(tensors, a, b):
    lives = {i: range(birth, birth + 3) for i, (_, _, birth) in enumerate(tensors)}
    plan = arena.place_symbolic(
        {i: n * unit(A, B) for i, (unit, n, _) in enumerate(tensors)}, lives
    )
    starts, total = eval(repr(plan), {"a": a, "b": b})
    ends = [starts[i] + n * unit(a, b) for i, (unit, n, _) in enumerate(tensors)]
    for i, end in enumerate(ends):
        assert starts[i] % 64 == 0
        assert end <= total
        for j in (j for j in range(i) if set(lives[i]) & set(lives[j])):
            assert end <= starts[j] or ends[j] <= starts[i]


def test_a_guard_with_an_or_does_not_excuse_the_others():
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    from fstep.compiler.capture.branches import AskingShapeEnv

    env, sizes = AskingShapeEnv(), []
    for name in "ab":
        symbol = env.create_symbol(7, ConstantSource(name), DimDynamic.DYNAMIC)
        sizes.append(env.create_symintnode(symbol, hint=7, source=ConstantSource(name)))
    a, b = sizes
    assert (a > 4) | (b > 4)
    assert a % 2 == 1
    guards = SizeGuards.of(sizes)
    assert guards.hold_for([5, 2])
    assert not guards.hold_for([6, 2])
