"""Activation checkpointing in a graph, the planned peak, and `memory_budget`."""

import functools
import logging
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fstep
from fstep.compiler.backends.cpu import arena
from fstep.compiler.errors import MemoryBudgetError
from fstep.compiler.memory.api import planned_peak
from fstep.compiler.verification import graphs as checks
from tests.compiler import as_if_cuda
from tests.compiler.graphs import count, interpreted_graphs
from tests.support import assert_close, assert_matches, assert_same, snapshot, torch_train, train

DEPTH, WIDTH, ROWS = 4, 4, 512
HIDDEN = ROWS * 8 * WIDTH * 8  # The bytes of one wide activation.


def plain(block, x):
    return block(x)


def again(block, x, **options):
    return checkpoint(block, x, use_reentrant=False, **options)


def reentrant(block, x):
    return checkpoint(
        block, x if x.requires_grad else x.clone().requires_grad_(), use_reentrant=True
    )


def nested(block, x):
    return again(lambda x: block[2:](again(block[:2], x)), x)


def selective(block, x):
    saved = [torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return again(block, x, context_fn=contexts)


class Residual(nn.Module):
    def __init__(self, run=plain, dropout=0.2):
        super().__init__()
        self.run = run
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Dropout(dropout)),
                nn.Linear(8 * WIDTH, WIDTH),
            )
            for _ in range(DEPTH)
        )
        self.double()

    def forward(self, x):
        for block in self.blocks:
            x = x + self.run(block, x)
        return x


def squares(model, x):
    return model(x).square().mean()


def rows(count=ROWS):
    return torch.randn(count, WIDTH, dtype=torch.float64)


def compiled(model, loss=squares, microbatches=1, **options):
    step = fstep.make_step(model, loss, fstep.sgd(0.1), microbatches=microbatches)
    return fstep.compile(step, **{"verify": False} | options)


def trained_as_in_torch(model, data, loss=squares, **options):
    """The compiled step, after it has given the weights and buffers of a plain loop."""
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    step = compiled(model, loss, fullgraph=True, **options)
    assert_matches(model, train(step, data), reference)
    return step


def temporaries(step):
    return max(row.peak - row.inputs for row in step.report().rows if row.peak)


def least_for(model, batch, **options):
    step = compiled(model, memory_budget=1, **options)
    with pytest.raises(MemoryBudgetError) as caught:
        step(step.init(), batch)
    return caught.value.least


def allocated_at_most(step, state, batch):
    """What torch's allocator has seen of one call, and the replay's arena."""
    arena.idle.clear()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        step(state, batch)
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([0, *(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))])
    return int(changes.cumsum(0).max()) + sum(block.size for block in arena.idle)


class TestCheckpointing:
    @pytest.mark.parametrize("run", [again, reentrant, nested])
    def test_it_holds_with_dropout(self, run):
        with interpreted_graphs() as graphs:
            step = trained_as_in_torch(Residual(run), [rows()] * 2)
            usual = trained_as_in_torch(Residual(), [rows()])
        assert count(graphs[0], "gelu") >= 2 * DEPTH
        assert count(graphs[1], "gelu", "optimization_barrier") == DEPTH
        assert temporaries(step) < 5 * HIDDEN < 2 * DEPTH * HIDDEN < temporaries(usual)

    def test_selective_checkpointing_recomputes_only_what_it_does_not_save(self):
        with interpreted_graphs() as graphs:
            trained_as_in_torch(Residual(selective), [rows()])
        assert (count(graphs[0], "gelu"), count(graphs[0], "addmm")) == (2 * DEPTH, 2 * DEPTH)

    @pytest.mark.parametrize("options", [{"dynamic": True}, {"microbatches": 2}])
    def test_it_holds_with_symbolic_sizes_and_microbatches(self, options):
        data = [rows(), rows(2 * ROWS)] if "dynamic" in options else [rows()]
        with interpreted_graphs() as graphs:
            step = compiled(Residual(again), fullgraph=True, **options)
            assert_close(train(step, data), train(step.__wrapped__, data))
        assert count(graphs[0], "gelu") == 2 * DEPTH

    @pytest.mark.parametrize("run", [again, reentrant])
    def test_a_recomputation_is_traced_as_its_forward_pass_was(self, run):
        def loss(model, x):
            def block(x):
                return F.interpolate(model(x)[0][None], scale_factor=1.5, mode="linear")

            return run(block, x).square().mean()

        with interpreted_graphs() as graphs:
            trained_as_in_torch(nn.GRU(WIDTH, 4).double(), [rows(5)], loss)
        assert count(graphs[0], "recurrence") == 2

    def test_transformers_own_switch(self):
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=16, num_hidden_layers=2, use_cache=False, **sizes
        )
        model = transformers.LlamaForCausalLM(config)
        with warnings.catch_warnings(action="ignore"):  # It is being renamed.
            model.gradient_checkpointing_enable()
        data = [torch.randint(16, (2, 5))]
        with interpreted_graphs() as graphs:
            step = compiled(model, lambda m, x: m(input_ids=x, labels=x).loss, fullgraph=True)
            assert_close(train(step, data), train(step.__wrapped__, data), 1e-5)
        assert count(graphs[0], "silu") == 4

    @pytest.mark.parametrize("without", [(), "replay"])
    def test_the_back_ends_keep_to_the_plan(self, without):
        """Neither fusion nor reordering brings the activations back."""
        batch = rows()
        step = trained_as_in_torch(Residual(again), [batch], donate=True, without=without)
        measured = allocated_at_most(step, train(step, [batch]), batch)
        assert measured < 5 * HIDDEN
        assert temporaries(step) == pytest.approx(measured, rel=0.1)


class TestPlannedPeak:
    def test_the_report_has_it_for_each_shape(self):
        with interpreted_graphs():
            step = compiled(Residual(), dynamic=True)
            state = train(step, [rows(), rows(4 * ROWS)])
        small, large = step.report().rows
        assert small.inputs == sum(x.nbytes for x in fstep.tree.leaves(state)) + rows().nbytes
        assert large.peak / small.peak == pytest.approx(4, rel=0.05)
        assert re.search(r"planned peak.*\n.* MB \([\d.]+ kB of inputs\)", repr(step.report()))

    def test_it_needs_no_memory_and_no_compiler(self):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(2**16, 2**16, bias=False) for _ in range(2)))
        step, weights = fstep.make_step(model, squares, fstep.sgd(0.1)), 2 * 4 * 2**32
        state = step.init()
        with FakeTensorMode():
            state = fstep.tree.map(lambda x: torch.empty(x.shape, dtype=x.dtype), state)
        peak = planned_peak(step, state, torch.ones(2, 2**16), donate=True)
        assert (peak.inputs, peak.total) == pytest.approx((weights, 2 * weights), rel=1e-3)
        assert "float32[65536, 65536]" in peak.largest[0]


class TestBudget:
    def test_a_smaller_budget_recomputes_more_and_changes_no_result(self):
        model, data, work = Residual(), [rows()] * 2, []
        with interpreted_graphs() as graphs:
            least = least_for(model, data[0])
            for budget in (20 * HIDDEN, 8 * HIDDEN, least):
                step = trained_as_in_torch(model, data, memory_budget=budget)
                assert step.report().rows[0].peak <= budget
                work.append(count(graphs[-1], "addmm", "gelu"))
            with pytest.raises(MemoryBudgetError):
                train(compiled(model, memory_budget=least - 1), data)
        assert least < 5 * HIDDEN
        assert 3 * DEPTH == work[0] < work[1] < work[2]

    def test_the_replay_stays_within_it(self):
        batch, budget = rows(), 6 * HIDDEN
        step = trained_as_in_torch(Residual(), [batch], memory_budget=budget, donate=True)
        measured = allocated_at_most(step, train(step, [batch]), batch)
        assert 0.7 * budget < measured + step.report().rows[0].inputs <= budget

    def test_writes_in_place_and_running_statistics_happen_once(self):
        def layer():
            return (
                nn.Conv1d(4, 4, 3, padding=1),
                nn.BatchNorm1d(4),
                nn.ReLU(True),
                nn.Dropout1d(0.1),
            )

        model = nn.Sequential(*(part for _ in range(6) for part in layer())).double()
        batch = torch.randn(16, 4, 64, dtype=torch.float64)
        with interpreted_graphs() as graphs:
            trained_as_in_torch(model, [batch] * 2, memory_budget=least_for(model, batch))
        assert count(graphs[-1], "relu_") > 6

    def test_a_result_is_not_recomputed_from_the_new_weights(self):
        def loss(model, x):
            first = model.blocks[0][0](x)
            return squares(model, x), {"first": fstep.Output(first)}

        model, batch = Residual(), rows()
        with interpreted_graphs():
            options = {"loss": loss, "donate": True}
            step = compiled(model, memory_budget=least_for(model, batch, **options), **options)
            _, metrics = step(step.init(), batch)
        torch.testing.assert_close(metrics["first"].tree, model.blocks[0][0](batch))

    def test_what_a_rounding_could_upset_is_not_recomputed(self):
        def loss(model, x):
            wide = model.blocks[0][0](x)
            ranks = wide.cos().argsort(-1)
            return squares(model, x + wide.tanh().amax(-1, True) + wide.gather(1, ranks)[:, :1])

        model, batch = Residual(), rows()
        with interpreted_graphs() as graphs:
            budget = least_for(model, batch, loss=loss)
            trained_as_in_torch(model, [batch], loss, memory_budget=budget)
        assert (count(graphs[-1], "tanh"), count(graphs[-1], "sort")) == (1, 1)
        assert count(graphs[-1], "gelu") > DEPTH

    def test_the_error_comes_first_and_says_what_would_do(self):
        with interpreted_graphs():
            step = compiled(Residual(), memory_budget=HIDDEN, donate=True)
            before = snapshot(state := step.init())
            with pytest.raises(MemoryBudgetError) as caught:
                step(state, rows())
        assert_same(state, before)
        assert f"would fit is memory_budget={caught.value.least} " in str(caught.value)
        assert re.search(r"float64\[512, 32\] from \w+ at .*test_memory.py", str(caught.value))
        assert "batch, float64[512, 4]" in str(caught.value)

    def test_a_larger_batch_gets_another_plan_or_the_error(self):
        budget, sizes = 16 * HIDDEN, [ROWS, ROWS + 9, 3 * ROWS, ROWS // 2]
        with interpreted_graphs():
            options = {"memory_budget": budget, "dynamic": True}
            step = trained_as_in_torch(Residual(), list(map(rows, sizes)), **options)
            assert step.compilations == 2
            with pytest.raises(MemoryBudgetError, match="least that would fit"):
                train(step, [rows(8 * ROWS)])
            train(step, [rows(2 * ROWS)])
        assert all(row.peak <= budget for row in step.report().rows)

    def test_microbatches_need_less_and_their_sums_count(self):
        with interpreted_graphs():
            least = least_for(model := Residual(), rows(), microbatches=4)
            assert least < least_for(model, rows()) / 2
            step, data = compiled(model, microbatches=4, memory_budget=least), [rows()]
            assert_close(train(step, data), train(step.__wrapped__, data))
            wide = nn.Linear(WIDTH, 4096).double()
            weights = sum(p.nbytes for p in wide.parameters())
            assert least_for(wide, rows(2), microbatches=2, donate=True) > 4 * weights

    @pytest.mark.parametrize(
        ("loss", "cause"),
        [
            (lambda m, x: squares(m, x) / int((x > 0).sum()), "needs a graph.*value of a tensor"),
            (lambda m, x: m(x.repeat_interleave((x[:, 0] > 0).long(), 0)).sum(), "no known limit"),
        ],
    )
    def test_what_cannot_be_planned_is_refused(self, loss, cause):
        with interpreted_graphs(), pytest.raises(MemoryBudgetError, match=cause):
            train(compiled(Residual(), loss, memory_budget=1e9), [rows(8)])

    def test_a_size_that_depends_on_data_counts_at_its_limit(self):
        def masked(model, x):
            return squares(model, x[x[:, 0] > 0])

        with interpreted_graphs():
            step = trained_as_in_torch(
                Residual(dropout=0), [rows()], masked, memory_budget=6 * HIDDEN
            )
        assert 3 * HIDDEN < step.report().rows[0].peak <= 6 * HIDDEN

    def test_the_check_is_left_out_unless_it_fits_or_is_asked_for(self, caplog, monkeypatch):
        runs, compare = [], checks.compare
        monkeypatch.setattr(checks, "compare", lambda *args: runs.append(1) or compare(*args))
        with interpreted_graphs(), caplog.at_level(logging.WARNING, "fstep"):
            step = compiled(Residual(), memory_budget=6 * HIDDEN, verify=True)
            state = train(step, [rows()])
            assert not runs
            assert "over memory_budget" in caplog.text
            assert fstep.verify(step, state, rows())
            train(compiled(Residual(), memory_budget=100 * HIDDEN, verify=True), [rows()])
        assert len(runs) == 2

    @pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf"), "20GB", True])
    def test_a_bad_budget_is_refused(self, budget):
        with pytest.raises((TypeError, ValueError), match="memory_budget"):
            compiled(Residual(), memory_budget=budget)


class TestAsIfCuda:
    pytestmark = as_if_cuda.needs_interpreter

    @pytest.mark.parametrize(("run", "budget"), [(again, None), (plain, 6 * HIDDEN)])
    def test_the_model_stays_one_part(self, run, budget, monkeypatch):
        counts = as_if_cuda.cpu_as_device(monkeypatch)
        trained_as_in_torch(Residual(run), [rows()], memory_budget=budget, donate=True)
        assert counts["parts"] == 1
