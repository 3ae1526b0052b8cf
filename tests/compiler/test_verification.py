"""A graph is compared with eager code: faults are caught, and rounding is not taken for one."""

import copy
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fstep
from fstep.compiler import dynamo
from fstep.compiler.verification import graphs
from tests import zoo
from tests.compiler.faults import aten, miscompiled
from tests.support import assert_close, assert_same, batches, classify, full_chain, mlp, train

COMPILATION = "fstep.compiler.backends.inductor.compilation"
DYNAMO_BACKEND = dynamo._compile
WRONG_SLOPE = aten.sigmoid_backward.default


def gated(m, x):
    hidden = m.a(x).relu()
    gate = m.gate.sigmoid()
    return m.b(hidden * gate)


GATE_LINE = rf"test_verification\.py:{gated.__code__.co_firstlineno + 2}"


def gated_step(transform=None, **options):
    layers = {"a": nn.Linear(4, 300), "b": nn.Linear(300, 3)}
    model = zoo.Net(gated, gate=nn.Parameter(torch.zeros(1)), **layers).float()
    return fstep.make_step(model, classify, transform or full_chain(), **options)


def floats(count=3):
    return [batch | {"x": batch["x"].float()} for batch in batches(count)]


def rungs(compiled):
    return {row.stage: row.rung for row in compiled.report().rows}


@pytest.mark.parametrize("without", [(), "replay"])
def test_a_wrong_gradient_in_one_small_leaf_is_caught_in_compiled_code(without):
    step, data = gated_step(fstep.sgd(0.0)), floats()  # The state cannot show it.
    compiled = fstep.compile(step, donate=True, fullgraph=True, without=without)
    state = step.init()
    found = rf"gradient of gate \(by 1%\)\. The likely cause is SigmoidBackward0 at .*{GATE_LINE}"
    with miscompiled(WRONG_SLOPE, 1.01), pytest.raises(fstep.CompileError, match=found):
        compiled(state, data[0])
    assert_same(state, step.init())


def test_an_operator_that_is_lowered_wrongly_is_caught():
    from torch._inductor.lowering import lowerings as rules

    step = fstep.make_step({"w": torch.ones(3)}, lambda m, x: m["w"].atan() @ x, fstep.sgd())
    with (
        torch._inductor.config.patch(force_disable_caches=True),
        mock.patch.dict(rules, {aten.atan.default: rules[aten.tanh.default]}),
    ):
        result = fstep.verify(fstep.compile(step), step.init(), torch.ones(3))
    assert [difference.leaf for difference in result.differences] == ["metrics['loss']"]
    assert result.cause.startswith("atan at ")


@pytest.mark.usefixtures("without_inductor")
class TestBeforeInductor:
    @pytest.mark.parametrize("donate", [False, True])
    @pytest.mark.parametrize(
        "options", [{}, {"microbatches": 2}, {"gradients": fstep.sam(0.05)}, {"precision": "fp16"}]
    )
    def test_a_wrong_graph_gives_way_to_a_rung_that_is_right(self, donate, options):
        step, data = gated_step(**options), floats(6)
        compiled = fstep.compile(step, donate=donate)
        with (
            miscompiled(WRONG_SLOPE, 1.5),
            pytest.warns(fstep.FallbackWarning, match=f"gradient of gate.*{GATE_LINE}") as caught,
        ):
            state = train(compiled, data)
        assert len(caught) == 1
        assert_close(state, train(step, data), 1e-6)
        assert (rungs(compiled)["grad"], rungs(compiled)["update"]) == ("eager", "graph")

    def test_a_fault_in_the_update_leaves_the_gradients_compiled(self):
        step, data = gated_step(fstep.adam()), floats()
        compiled = fstep.compile(step, donate=True)
        with miscompiled(aten.sqrt.default), pytest.warns(match=r"state\.params\['a\.weight'\]"):
            assert_close(train(compiled, data), train(step, data), 1e-6)
        assert (rungs(compiled)["grad"], rungs(compiled)["update"]) == ("graph", "eager")

    def test_a_fault_of_the_whole_step_alone_leaves_both_stages_compiled(self):
        step, data = gated_step(fstep.adam()), floats()
        compiled = fstep.compile(step)
        has_update = lambda graph: graph.find_nodes(op="call_function", target=aten.sqrt.default)  # noqa: E731
        with miscompiled(WRONG_SLOPE, applies=has_update), pytest.warns(match="wrong graph"):
            assert_close(train(compiled, data), train(step, data), 1e-6)
        assert rungs(compiled) == {"step": "stage by stage", "grad": "graph", "update": "graph"}

    def test_a_wrong_buffer_is_caught(self):
        def update(m, value):
            m.mean.copy_(value.erf())

        model, loss, batch = zoo._with_running_mean(update)
        step = fstep.make_step(model, lambda m, b: 0 * loss(m, b), fstep.sgd())
        with miscompiled(aten.erf.default):
            result = fstep.verify(fstep.compile(step), step.init(), batch())
        assert not result
        assert "state.buffers['mean'] (by 5%). The likely cause is erf at" in repr(result)

    def test_an_evaluation_step_a_sweep_and_a_function_are_checked(self):
        step, (batch,) = gated_step(), floats(1)
        evaluate = fstep.make_eval_step(step.binding.model, classify)
        sweep, stacked = fstep.sweep(step), fstep.stack([step.init(), step.init(1)])
        cases = [(evaluate, step.init()), (sweep, stacked)]
        cases += [(lambda state, batch: step(step(state, batch)[0], batch), step.init())]
        for function, state in cases:
            assert fstep.verify(fstep.compile(function), state, batch)
            with miscompiled(aten.sigmoid.default, 1.5), pytest.raises(fstep.CompileError):
                fstep.compile(function, fullgraph=True)(state, batch)

    def test_a_fault_that_the_first_batch_hides_is_found_later(self):
        step, data = gated_step(), floats(4)
        hidden = step.init()
        hidden = hidden.replace(params=hidden.params | {"b.weight": torch.zeros(3, 300)})
        with miscompiled(WRONG_SLOPE):
            unwatched, watched = fstep.compile(step), fstep.compile(step, verify_every=3)
            state = train(unwatched, data, hidden)
            assert "gradient of gate" in repr(fstep.verify(unwatched, state, data[0]))
            state = train(watched, data[:2], hidden)
            with pytest.warns(fstep.FallbackWarning, match="gradient of gate"):
                after, _ = watched(state, data[2])
        assert_close(after, step(state, data[2])[0], 1e-6)

    @pytest.mark.parametrize(
        "transform",
        [
            fstep.adam(fstep.linear_schedule(0, total_steps=5, final=0.1)),
            fstep.accumulate(3, fstep.adam()),
        ],
    )
    def test_an_update_that_comes_later_is_checked_then(self, transform):
        compiled = fstep.compile(gated_step(transform), fullgraph=True, donate=True)
        with miscompiled(aten.sqrt.default), pytest.raises(fstep.CompileError, match="params"):
            train(compiled, floats())

    def test_a_gradient_far_below_the_others_is_checked_in_bf16(self):
        model, loss, make_batch = zoo.llama()
        step = fstep.make_step(model.float(), loss, fstep.sgd(), precision="bf16")
        with miscompiled(aten._softmax_backward_data.default, 0.0), sdpa_kernel(SDPBackend.MATH):
            result = fstep.verify(fstep.compile(step), step.init(), make_batch())
        assert "q_proj" in repr(result)

    def test_gradients_that_are_not_finite_put_the_check_off(self):
        step, data = gated_step(), floats(1)
        compiled = fstep.compile(step, fullgraph=True)
        with miscompiled(WRONG_SLOPE):
            state = train(compiled, [data[0] | {"x": data[0]["x"] / 0}] * 2)
            with pytest.raises(fstep.CompileError, match="gradient of gate"):
                compiled(state, data[0])

    def test_the_check_can_be_turned_off(self):
        step = gated_step()
        with miscompiled(WRONG_SLOPE):
            compiled = fstep.compile(step, verify=False, donate=True)
            state = train(compiled, floats())
        assert not fstep.verify(compiled, state, floats()[0])
        assert state.applied == 3
        assert rungs(compiled) == {"step": "graph"}

    def test_the_check_changes_no_bit(self):
        def run(**options):
            torch.manual_seed(0)
            teacher, model = mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8), nn.Dropout())
            step = fstep.make_step(
                model, lambda m, b: F.mse_loss(m(b["x"]), teacher(b["x"]).detach()), full_chain()
            )
            state = train(fstep.compile(step, donate=True, **options), batches())
            return state, dict(teacher.state_dict()), torch.get_rng_state()

        assert_same(run(verify_every=1), run(verify=False))

    @pytest.mark.parametrize("lacks", ["room", "an allocation"])
    def test_a_check_that_does_not_fit_is_left_out(self, lacks, monkeypatch, caplog):
        def loss(model, batch):
            if lacks == "an allocation" and type(batch["x"]) is torch.Tensor:
                torch.empty(2**60, dtype=torch.uint8)
            return classify(model, batch)

        if lacks == "room":
            monkeypatch.setattr(graphs, "free_host_memory", lambda: 1000)
        compiled = fstep.compile(fstep.make_step(mlp(), loss, fstep.adam()), fullgraph=True)
        with caplog.at_level(logging.WARNING, "fstep"):
            state = train(compiled, batches())
        assert state.applied == 4
        assert caplog.text.count("was not compared with eager code") == 1
        assert "memory" in repr(fstep.verify(compiled, state, batches()[0]))

    def test_a_wrong_graph_of_dynamos_gives_way_to_eager_code(self, monkeypatch):
        def backend(module, inputs):
            module = copy.deepcopy(module)
            for node in module.graph.find_nodes(op="call_method", target="tanh"):
                node.target = "atan"
            module.recompile()
            return module.forward

        def forward(m, x):
            return m.deep(m.a(x if x.sum() > 0 else -x).tanh())

        monkeypatch.setattr(dynamo, "_compile", DYNAMO_BACKEND)
        monkeypatch.setattr(f"{COMPILATION}.compile_for_dynamo", backend)
        deep = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))
        model, loss, _ = zoo.two_layers(forward, deep=deep)
        step, data = fstep.make_step(model, loss, fstep.sgd(0.1)), batches()
        compiled = fstep.compile(step, without="branches")
        with pytest.warns(fstep.FallbackWarning, match="wrong graph: with Dynamo"):
            assert_close(train(compiled, data), train(step, data))
        assert rungs(compiled)["grad"] == "eager"


def at_the_edges(m, x):
    """ReLUs at and near zero, ties, a gradient that is zero but for rounding, and a sign."""
    hidden = m.norm(m.a(x))
    centred = (hidden - hidden.mean(0)).sum(0).relu()
    tied = F.gelu(m.ones * x[:, :1]).amax(-1, keepdim=True)
    pooled = F.max_pool1d(hidden.relu()[:, None], 3, 1, 1)[:, 0]
    return m.b(pooled + tied + centred + (m.zeros * hidden).relu())


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [(None, fstep.lion()), ("bf16", fstep.adamw()), ("fp16", fstep.adam())],
)
def test_rounding_is_not_taken_for_a_fault(precision, optimizer):
    constants = {"ones": nn.Parameter(torch.ones(5)), "zeros": nn.Parameter(torch.zeros(8))}
    model, loss, _ = zoo.two_layers(at_the_edges, norm=nn.BatchNorm1d(8), **constants)

    def with_accuracy(model, batch):
        return loss(model, batch), {"hits": (model(batch["x"]).argmax(1) == batch["y"]).sum()}

    step = fstep.make_step(model.float(), with_accuracy, optimizer, precision=precision)
    state = train(fstep.compile(step, donate=True, fullgraph=True, verify_every=1), floats(40))
    assert state.applied > 20


def test_bad_arguments():
    step = gated_step()
    with pytest.raises(TypeError, match=r"result of fstep\.compile, not a Step"):
        fstep.verify(step, step.init(), None)
    with pytest.raises(ValueError, match="verify_every"):
        fstep.compile(step, verify_every=0)
    for flag in ("donate", "fullgraph", "verify", "cuda_graphs"):
        with pytest.raises(TypeError, match=f"{flag} must be True or False, not 'no'"):
            fstep.compile(step, **{"donate": True, flag: "no"})
