"""What compiles, how often, and what happens when it cannot."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests import zoo
from tests.support import (
    assert_close,
    assert_same,
    batch_of,
    batches,
    classify,
    full_chain,
    mlp,
    poisoned,
    train,
)


def check(loss_fn, data, model=None, tolerance=1e-9, **options):
    """The number of compilations that it took to equal eager code."""
    eager = fstep.make_step(model or mlp(), loss_fn, fstep.sgd(0.1))
    step = fstep.compile(eager, **{"donate": True, "fullgraph": True} | options)
    states = [eager.init(), eager.init()]
    for batch in data:
        results = [f(state, batch) for f, state in zip((step, eager), states, strict=True)]
        assert_close(*results, tolerance)
        states = [state for state, _ in results]
    return step.compilations


def test_floats_and_file_names_that_change_compile_nothing():
    def loss(model, batch):
        logits, share = model(batch["x"].float()), batch["share"]
        mixed = share * F.cross_entropy(logits, batch["y"]) + (1 - share) * logits.mean()
        return mixed + (batch["y"] * share).mean() + torch.tensor(share), {"share": share}

    data = [
        batch_of() | {"share": i / 7, "files": [f"{i}.png"] * 6, "dir": Path(str(i))}
        for i in range(9)
    ]
    assert check(loss, data, mlp().float(), 1e-5) == 1


def test_microbatches_are_two_graphs():
    def loss(model, batch):
        logits = model(batch["x"])
        return fstep.Mean(logits.square().sum(), batch["y"].sum()), {"out": fstep.Output(logits)}

    transform = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(0.1, momentum=0.5))
    eager = fstep.make_step(mlp(nn.BatchNorm1d(8), nn.Dropout()), loss, transform, microbatches=3)
    step = fstep.compile(eager, donate=True, fullgraph=True)
    data = [*batches(2, 9), poisoned(batch_of(9)), batch_of(9)]
    assert_close(step(train(step, data), data[0]), eager(train(eager, data), data[0]))
    assert step.compilations == 2


def test_plain_torch_compile_makes_one_graph_of_an_mlps_step():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs)

    torch.compiler.reset()
    eager, data = (
        fstep.make_step(mlp(), classify, full_chain()),
        [*batches(3), poisoned(batch_of())],
    )
    assert_close(
        train(torch.compile(eager, backend=backend), data, eager.init()), train(eager, data)
    )
    assert len(graphs) == 1


def test_plain_torch_compile_is_pure():
    torch.compiler.reset()
    groups = fstep.partition(first=("0.*", fstep.sgd()), rest=("*", fstep.sgd()))
    eager = fstep.make_step(mlp(nn.Dropout()), classify, groups, microbatches=2)
    step, data = torch.compile(eager, backend="aot_eager"), batches(2)
    before = torch.get_rng_state()
    first = train(step, data, eager.init())
    assert torch.is_grad_enabled()
    assert_same(torch.get_rng_state(), before)
    torch.rand(1)
    assert_same(train(step, data, eager.init()), first)


def test_with_no_compiler_it_warns_once_and_trains():
    script = """
import fstep
from tests.support import *
eager, data = fstep.make_step(mlp(), classify, fstep.sgd(0.1)), batches()
assert_same(train(fstep.compile(eager, donate=True), data), train(eager, data))
"""
    command = [sys.executable, "-W", "always::UserWarning", "-c", script]
    environment = os.environ | {"CXX": "/nonexistent/c++"}
    root = Path(__file__).parents[2]
    result = subprocess.run(
        command, env=environment, cwd=root, capture_output=True, text=True, check=True
    )
    assert result.stderr.count("FallbackWarning: ") == 1
    assert "apt install g++" in result.stderr


@pytest.mark.usefixtures("without_inductor")
class TestBeforeInductor:
    def test_a_string_or_float_that_the_loss_reads_chooses_the_graph(self):
        def loss(model, batch):
            scale = {"a": 1, "b": 2}[batch["task"]] + (batch["level"] > 1.0 and 5)
            return classify(model, batch) * scale

        choices = [("a", 0.5), ("b", 0.5), ("a", 2.0)] * 3
        data = [
            batch_of() | {"task": t, "level": x, "file": str(i)} for i, (t, x) in enumerate(choices)
        ]
        assert check(loss, data) == 3

    def test_a_string_that_is_only_handed_back_is_this_calls(self):
        step = fstep.make_step(
            mlp(), lambda m, b: (classify(m, b), {"f": fstep.Output(b["f"])}), fstep.sgd()
        )
        step = fstep.compile(step, fullgraph=True)
        assert [step(step.init(), batch_of() | {"f": [f]})[1]["f"].tree for f in "ab"] == [
            ["a"],
            ["b"],
        ]
        assert step.compilations == 1

    def test_an_integer_that_keeps_changing_becomes_symbolic(self):
        data = [batch_of() | {"epoch": number} for number in range(30)]
        assert check(lambda m, b: classify(m, b) * b["epoch"] / 30, data) == 3  # 0, 1, others.

    def test_arrays_and_dataclasses_in_the_batch(self):
        @dataclasses.dataclass
        class Batch:
            x: np.ndarray
            flag: bool

        def loss(model, batch):
            return model(torch.as_tensor(batch.x)).sum() * (2 if batch.flag else 1)

        data = [
            Batch(np.random.default_rng(i).random((6, 4))[::-1].copy(), i > 2) for i in range(5)
        ]
        assert check(loss, data) == 2

    def test_a_short_last_batch_compiles_once(self):
        assert check(classify, [*batches(2), batch_of(4)] * 5) == 2

    def test_many_shapes_take_two_graphs(self):
        assert check(classify, [batch_of(size) for size in range(2, 30)]) == 2

    def test_past_the_bound_new_kinds_of_batch_fall_back(self):
        def ragged(model, batch):
            return sum(model(item).mean() for item in batch["items"])

        data = [{"items": [batch_of(2)["x"]] * size} for size in range(1, 10)]
        with pytest.warns(
            fstep.FallbackWarning, match=r"ragged at .*test_routes\.py:\d+"
        ) as caught:
            assert check(ragged, data, fullgraph=False, exact_shapes=1) == 8 + 1
        assert len(caught) == 1

    def test_fullgraph_raises_with_the_users_line_and_keeps_the_state(self):
        model, loss, _ = zoo.branching()
        eager = fstep.make_step(model, loss, fstep.sgd())
        step = fstep.compile(eager, donate=True, fullgraph=True, without="branches")
        state = step.init()
        with pytest.raises(fstep.CompileError, match=r"zoo\.py:\d+ .*if x\[0, 0\] > 0"):
            step(state, batch_of())
        assert_same(state, step.init())

    def test_a_transform_that_cannot_be_traced_runs_eagerly(self):
        eager = fstep.make_step(
            mlp(), classify, fstep.sgd(lambda count: 0.1 if count < 2 else 0.01)
        )
        data = batches()
        with pytest.warns(fstep.FallbackWarning, match="count < 2"):
            state = train(fstep.compile(eager, donate=True, without="branches"), data)
        assert_close(state, train(eager, data))

    def test_an_output_from_the_state_outlives_the_fallbacks_donation(self):
        def loss(model, batch, *, state):
            return classify(model, batch) * batch["y"].numpy().size, {
                "at": fstep.Output(state.step)
            }

        step = fstep.compile(fstep.make_step(mlp(), loss, fstep.sgd()), donate=True)
        with pytest.warns(fstep.FallbackWarning):
            assert step(train(step, batches(2)), batch_of())[1]["at"].tree == 2

    def test_two_steps_in_a_row_are_one_graph(self):
        eager = fstep.make_step(mlp(nn.Dropout()), classify, full_chain())

        def twice(state, batch):
            state, first = eager(state, batch)
            state, second = eager.replace(microbatches=2)(state, batch)
            return state, {"first": first["loss"], "second": second["loss"]}

        step, data = fstep.compile(twice, donate=True, fullgraph=True), batches(2)
        assert_close(train(step, data, eager.init()), train(twice, data, eager.init()))
        assert step.compilations == 1

    def test_counts_that_depend_on_a_draw_agree_between_the_two_sweeps(self):
        def loss(model, batch):
            each = model(batch["x"] + 0 * torch.rand(1)).square().sum(1)
            mask = torch.rand_like(each) < 0.5
            return {"all": each.mean(), "masked": fstep.Mean((each * mask).sum(), mask.sum())}

        eager, data = fstep.make_step(mlp(), loss, fstep.sgd(0.1), microbatches=2), batches(3, 7)
        assert_close(
            train(fstep.compile(eager, donate=True, fullgraph=True), data), train(eager, data)
        )

    def test_evaluation_takes_any_seed_in_one_graph(self):
        model = mlp(nn.BatchNorm1d(8))
        state = train(fstep.make_step(model, classify, full_chain()), batches())
        eager = fstep.make_eval_step(
            model, lambda m, b: classify(m, b) + torch.rand(()), weights="ema"
        )
        step = fstep.compile(eager, fullgraph=True)
        for seed, batch in enumerate(batches(6)):
            assert_close(step(state, batch, seed=seed), eager(state, batch, seed=seed))
        assert step.compilations == 1

    def test_a_compiled_step_can_be_replaced(self):
        step = fstep.compile(fstep.make_step(mlp(), classify, fstep.sgd()), donate=True)
        step = step.replace(microbatches=2)
        assert (step.microbatches, train(step, batches()).step, step.compilations) == (2, 4, 2)

    def test_what_the_step_leaves_alone_is_neither_copied_nor_written(self):
        model = mlp()
        model.mask = nn.Buffer(torch.ones(5))
        step = fstep.compile(fstep.make_step(model, classify, full_chain()), fullgraph=True)
        state = step.init()
        assert train(step, batches(), state).buffers["mask"] is state.buffers["mask"]
