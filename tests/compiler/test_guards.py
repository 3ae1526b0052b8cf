"""A Python value that a graph was compiled for takes effect when it changes."""

import argparse
import collections
import contextvars
import ctypes
import dataclasses
import functools
import importlib.util
import itertools
import logging
import os
import sys
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fstep
from tests import zoo
from tests.support import assert_close, batch_of, batches, classify, mlp, train

pytestmark = pytest.mark.usefixtures("without_inductor")

SCALE = 1.0
loss = step = None  # As a script's loop has them, beside a loss that reads `.loss` and `.step`.


def both(loss_fn, model=None, **options):
    eager = fstep.make_step(model or mlp(), loss_fn, fstep.sgd(0.1))
    return eager, fstep.compile(eager, **{"fullgraph": True, **options})


def agree(eager, compiled):
    data = batches(2)
    assert_close(train(compiled, data), train(eager, data))


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float = 1.0


class Config:
    shared = 1.0

    def __init__(self):
        self.own, self.table, self.items = 1.0, {"a": 1.0}, [argparse.Namespace(scale=1.0)]
        self.slots, self.array, self.names, self.scale_2 = Slots(), np.ones(1), {"a"}, 1.0
        self.counter, self.variable = ctypes.c_int(1), contextvars.ContextVar("scale")
        self.proxy, self.chain = weakref.proxy(self.items[0]), collections.ChainMap(self.table)
        self.pair = collections.namedtuple("Pair", "first")(self.items[0])

    @property
    def through_a_property(self):
        return self.items[0]


CASES = {
    "attribute": (lambda c: c.own, lambda c: setattr(c, "own", 2.0)),
    "of the class": (lambda c: c.shared, lambda c: setattr(type(c), "shared", 2.0)),
    "shadowing": (lambda c: c.shared, lambda c: setattr(c, "shared", 2.0)),
    "absent": (lambda c: getattr(c, "late", 1.0), lambda c: setattr(c, "late", 2.0)),
    "formatted": (lambda c, i=2: getattr(c, f"scale_{i}"), lambda c: setattr(c, "scale_2", 2.0)),
    "item": (lambda c: c.table["a"], lambda c: c.table.update(a=2.0)),
    "new item": (lambda c: sum(c.table.values()), lambda c: c.table.update(b=2.0)),
    "in a list": (lambda c: c.items[0].scale, lambda c: setattr(c.items[0], "scale", 2.0)),
    "appended": (lambda c: len(c.items), lambda c: c.items.append(None)),
    "property": (lambda c: c.through_a_property.scale, lambda c: setattr(c.items[0], "scale", 2)),
    "slot": (lambda c: c.slots.scale, lambda c: setattr(c.slots, "scale", 2.0)),
    "vars": (lambda c: vars(c.items[0])["scale"], lambda c: setattr(c.items[0], "scale", 2.0)),
    "array": (lambda c: torch.as_tensor(c.array)[0], lambda c: c.array.fill(2)),
    "set": (lambda c: 1 + ("b" in c.names), lambda c: c.names.add("b")),
    "of a function": (lambda c: getattr(agree, "k", 1), lambda c: setattr(agree, "k", 2)),
    "of a result": (lambda c: max([c], key=id).own, lambda c: setattr(c, "own", 2.0)),
    "method": (lambda c: c.rate(), lambda c: setattr(type(c), "rate", lambda self: 2)),
    "shared": (lambda c: c.counter.value, lambda c: setattr(c.counter, "value", 2)),
    "context": (lambda c: c.variable.get(1), lambda c: c.variable.set(2)),
    "environment": (lambda c: int(os.getenv("GAIN", "1")), lambda c: os.environ.update(GAIN="2")),
    "got": (lambda c: c.table.get("b", 1), lambda c: c.table.update(b=2.0)),
    "weak": (lambda c: c.proxy.scale, lambda c: setattr(c.items[0], "scale", 2.0)),
    "copied": (
        lambda c: dataclasses.replace(c.slots).scale,
        lambda c: setattr(c.slots, "scale", 2),
    ),
    "own class": (lambda c: c.__class__.shared, lambda c: setattr(type(c), "shared", 2.0)),
    "chained": (lambda c: c.chain["a"], lambda c: c.table.update(a=2.0)),
    "array's method": (lambda c: float(c.array.sum()), lambda c: c.array.fill(2)),
    "named tuple": (lambda c: c.pair.first.scale, lambda c: setattr(c.items[0], "scale", 2.0)),
    "global": (lambda c: SCALE, lambda c: globals().update(SCALE=SCALE + 1)),
}


@pytest.mark.parametrize(("read", "change"), CASES.values(), ids=CASES)
def test_a_changed_value_compiles_again(read, change, monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    config = type("Config", (Config,), {"shared": 1.0, "rate": lambda self: 1})()
    eager, compiled = both(lambda m, b: classify(m, b) * read(config))
    agree(eager, compiled)
    change(config)
    agree(eager, compiled)
    assert compiled.compilations == 2


def test_so_does_a_change_to_the_model_a_closure_or_a_teacher(caplog):
    model, teacher, weight = mlp(nn.Dropout(0.1)), mlp(nn.Dropout()), 1.0
    eager, compiled = both(lambda m, b: weight * (m(b["x"]) - teacher(b["x"])).sum(), model)
    changes = [lambda: setattr(model[1], "p", 0.5), lambda: model.__setitem__(2, nn.GELU())]
    changes += [teacher.eval, lambda: setattr(model[2], "forward", torch.sin)]
    with caplog.at_level(logging.WARNING, "fstep"):
        for change in changes:
            agree(eager, compiled)
            change()
        agree(eager, compiled)
        weight = 2.0
        agree(eager, compiled)
    assert compiled.compilations == 6
    assert all(f"{name} has changed" in caplog.text for name in ("Dropout.p", "weight"))


def test_so_does_a_change_to_what_a_partial_holds():
    weights = [1.0]
    eager, compiled = both(functools.partial(lambda w, m, b: classify(m, b) * sum(w), weights))
    agree(eager, compiled)
    weights.append(2.0)
    agree(eager, compiled)


def test_what_the_loss_does_not_read_or_what_stays_equal_costs_nothing():
    class Trainer:
        def __init__(self):
            self.step, self.history, self.weights, self.options = 0, [], [1.0], {"scale": 2}

        def loss_fn(self, model, batch, *, state):
            if not self.weights:
                print(step, self.step)
            out = argparse.Namespace(loss=classify(model, batch))
            return (
                out.loss * self.weights[0] * self.options["scale"]
                + state.step
                + self.options.get("shift", 0)
            )

    trainer = Trainer()
    _, compiled = both(trainer.loss_fn)
    trainer.state = compiled.init()
    for number, batch in enumerate(batches(4)):
        trainer.state, metrics = compiled(trainer.state, batch)
        trainer.step, trainer.loss, trainer.weights = (
            number,
            float(metrics["loss"]),
            [number * 0 + 1.0],
        )
        trainer.history.append(metrics)
        trainer.options["step"] = number
        globals().update(step=number, loss=trainer.loss)
    assert compiled.compilations == 1


def test_a_flag_that_goes_back_and_forth_keeps_both_graphs():
    model, loss, _ = zoo.two_layers(lambda m, x: m.b(m.a(x) if m.flag else -m.a(x)), flag=True)
    eager, compiled = both(loss, model)
    for _ in range(10):
        agree(eager, compiled)
        model.flag = not model.flag
    assert compiled.compilations == 2


def test_a_hook_that_no_graph_can_hold_costs_speed_only_while_it_is_there():
    model, seen = mlp(), []
    eager, compiled = both(classify, model, fullgraph=False)
    agree(eager, compiled)
    hook = model[0].register_forward_hook(lambda m, x, out: seen.append(out.detach().numpy()))
    with hook, pytest.warns(fstep.FallbackWarning):
        train(compiled, batches(2))
    assert len(seen) == 2
    with mock.patch.object(nn.functional, "linear", side_effect=AssertionError):  # No eager code.
        train(compiled, batches(2))


def test_a_value_that_keeps_changing_is_named_and_still_takes_effect():
    model, loss, _ = zoo.two_layers(lambda m, x: m.b(m.a(x)) / m.temperature, temperature=1.0)
    eager, compiled = both(loss, model, fullgraph=False, exact_shapes=1)

    def anneal():
        for _ in range(9):
            agree(eager, compiled)
            model.temperature *= 0.9

    with pytest.warns(fstep.FallbackWarning, match=r"Net\.temperature keeps changing"):
        anneal()
    assert compiled.compilations == 9  # One is the update's.


def test_a_global_of_an_installed_package_is_followed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (path := folder / "installed.py").write_text("def scaled(x):\n    return x * SCALE\n")
    package = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("installed", path)
    )
    monkeypatch.setitem(sys.modules, "installed", package)
    spec.loader.exec_module(package)
    eager, compiled = both(lambda m, b: package.scaled(classify(m, b)))
    for value in (1.0, 2.0, 3.0):
        package.SCALE = torch.tensor(value)
        agree(eager, compiled)
    assert compiled.compilations == 1


def test_a_hook_that_keeps_an_activation_is_named_unless_the_loss_reads_it():
    model, kept = mlp(), {}
    model[0].register_forward_hook(lambda m, x, out: kept.update(hidden=out))
    with pytest.warns(UserWarning, match="leaves a tensor in kept"):
        train(both(classify, model)[1], batches())
    assert kept == {}
    eager, compiled = both(lambda m, b: classify(m, b) + kept["hidden"].square().mean(), model)
    for size in range(1, 4):
        data = batches(1)
        assert_close(train(compiled, data), train(eager, data))
        model(batch_of(size)["x"])
    assert compiled.compilations == 1


def test_an_activation_kept_for_the_next_call_keeps_the_loss_eager():
    def loss(model, batch):
        out = model(batch["x"])
        target = 0 if memory.last is None else memory.last
        memory.last = out.detach()
        return (out - target).square().mean()

    (eager, compiled), data = both(loss, fullgraph=False), batches()
    memory = argparse.Namespace(last=None)
    expected, memory.last = train(eager, data), None
    with pytest.warns(fstep.FallbackWarning, match="from call to call"):
        assert_close(train(compiled, data), expected)


def test_a_count_in_an_array_is_not_moved_by_the_check():
    def loss(model, batch):
        count[0] += 1
        return classify(model, batch) * int(count[0])

    count = np.zeros(1)
    with pytest.warns(fstep.FallbackWarning, match="changes count, and depends on that"):
        train(both(loss, fullgraph=False)[1], batches(3))
    assert count[0] == 3


def test_a_list_that_the_model_makes_at_each_call_is_its_own_business():
    def forward(m, x):
        m.sizes = []
        m.sizes.append(len(x))
        return m.b(m.a(x)) / m.sizes[0]

    model, loss, _ = zoo.two_layers(forward)
    eager, compiled = both(loss, model)
    agree(eager, compiled)
    assert compiled.compilations == 1


def test_what_cannot_be_watched_is_named(caplog):
    table = np.ones(100_000)
    train(both(lambda m, b: classify(m, b) * float(table[1]) * (time.time() > 0))[1], batches())
    assert caplog.text.count("may go unnoticed") == 1
    assert all(name in caplog.text for name in ("the clock at", "the entries of table"))


def test_a_loss_that_advances_an_iterator_gets_every_item():
    (eager, compiled), data = (
        both(lambda m, b: classify(m, b) * next(items), fullgraph=False),
        batches(),
    )
    items = itertools.count(1)
    expected, items = train(eager, data), itertools.count(1)
    with pytest.warns(fstep.FallbackWarning, match=r"advances an iterator, at .*next\(items\)"):
        assert_close(train(compiled, data), expected)


def test_a_count_of_calls_is_named():
    model, calls = mlp(), []
    model[0].register_forward_hook(lambda m, x, out: calls.append(1))
    with pytest.warns(UserWarning, match="changes calls each time it runs"):
        train(both(classify, model)[1], batches())


def test_a_count_of_calls_that_the_loss_depends_on_keeps_it_eager():
    def warming_up(model, batch):
        counter.calls += 1
        return classify(model, batch) * counter.calls

    (eager, compiled), data = both(warming_up, fullgraph=False), batches()
    counter = argparse.Namespace(calls=0)
    expected, counter.calls = train(eager, data), 0
    with pytest.warns(fstep.FallbackWarning, match=r"changes Namespace\.calls, and depends on"):
        assert_close(train(compiled, data), expected)
    assert counter.calls == len(data)


def test_a_hook_that_initializes_and_removes_itself_does_so_once():
    def run(wrap):
        def initialize(layer, inputs):
            layer.bias.data.copy_(-layer.weight.detach() @ inputs[0].mean(0))
            handle.remove()

        torch.manual_seed(0)
        model = mlp()
        handle = model[0].register_forward_pre_hook(initialize)
        step = wrap(fstep.make_step(model, classify, fstep.sgd(0.1)))
        return train(step, batches()), step

    with pytest.warns(fstep.FallbackWarning, match="_forward_pre_hooks"):
        state, compiled = run(fstep.compile)
    assert_close(state, run(lambda step: step)[0])
    assert compiled.report().rows[0].rung == "graph"


def test_a_function_that_draws_with_no_new_key_is_told_so():
    state = both(classify)[0].init()
    for function in (lambda s, x: torch.rand(2), lambda s, x: (s, torch.rand(2))):
        with pytest.warns(UserWarning, match="the same numbers at every call"):
            fstep.compile(function)(state, None)
    moving = fstep.compile(lambda s, x: (s.replace(step=s.step + 1), torch.rand(2)))
    later, first = moving(state, None)
    assert not torch.equal(moving(later, None)[1], first)
    sampling = fstep.make_eval_step(mlp(), lambda m, b: torch.rand(()))
    fstep.compile(sampling)(state, batch_of())
