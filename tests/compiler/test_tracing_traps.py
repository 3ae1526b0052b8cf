"""What a trace would get silently wrong."""

import enum
import functools
import random
import types
import warnings
from collections import UserDict, deque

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
    mlp,
    snapshot,
    train,
)


def both(loss_fn, model=None, *, options=(), **step_options):
    eager = fstep.make_step(model or mlp(), loss_fn, fstep.sgd(0.1), **step_options)
    return eager, fstep.compile(eager, **{"donate": True, "fullgraph": True, **dict(options)})


def regress(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def test_another_dtype_stride_or_alias_in_the_batch_gets_the_right_graph():
    eager, step = both(regress, nn.Linear(4, 4).double())
    x = torch.randn(4, 4, dtype=torch.float64)
    data = [{"x": x, "y": y} for y in (x, x + 1, x.float(), x.t())]
    assert_close(train(step, data), train(eager, data))
    assert step.compilations == 3


def test_symbolic_graphs_keep_to_their_guards_also_from_the_disk_cache():
    def loss(model, batch):
        out = model(batch["x"]).squeeze()
        return out.mean(0).square().sum() * (2 if batch["x"].shape[0] > 4 else 1)

    model = nn.Linear(4, 3).double()
    for sizes in ([6, 7, 9, 3, 1, 2, 4, 5], [6, 3, 2, 8, 5]):
        eager, step = both(loss, model, options={"exact_shapes": 1})
        data = [batch_of(size) for size in sizes]
        assert_close(train(step, data), train(eager, data))
        assert step.compilations <= 4


def test_sums_by_index_give_the_same_bits_every_time():
    def loss(model, batch):
        rows = F.embedding(batch["ids"], model["a"]) + model["b"][batch["ids"]]
        return (rows * model["c"].index_select(0, batch["ids"]) * batch["noise"]).sum()

    model = {name: torch.randn(3, 16) for name in "abc"}
    batch = {"ids": torch.randint(3, (40_000,)), "noise": torch.randn(40_000, 16)}
    eager, step = both(loss, model)
    first = train(step, [batch])
    assert_close(first, train(eager, [batch]), 1e-2)
    for _ in range(10):
        assert_same(train(step, [batch]), first)


@pytest.fixture(scope="module")
def tagger():
    def loss(model, batch):
        logits = model(batch["tokens"]) + F.one_hot(batch["hot"], 64)
        return (
            F.cross_entropy(logits[batch["rows"]], batch["labels"])
            + logits.gather(1, batch["columns"]).mean()
        )

    return both(loss, nn.Embedding(64, 64))[1]


@pytest.mark.parametrize(
    ("key", "index"),
    [
        *((key, index) for key in ("tokens", "labels", "hot", "columns") for index in (64, -1)),
        ("rows", 4096),
    ],
)
def test_an_index_out_of_range_raises_and_leaves_the_state(tagger, key, index):
    batch = {name: torch.randint(64, (4096,)) for name in ("tokens", "labels", "hot", "rows")}
    batch["columns"] = torch.randint(64, (4096, 2))
    batch["labels"][0], batch["rows"][0] = -100, -1  # Both are allowed.
    state = train(tagger, [batch])
    before = snapshot(state)
    batch[key][-1] = index
    with pytest.raises((IndexError, RuntimeError), match="token or a label, is out of range"):
        tagger(state, batch)
    assert_same(state, before)


def test_fp16_overflows_where_it_does_in_eager_code():
    def loss(model, x):
        return ((model(x) * 2**-6).tanh() * 2**6).float().sum()

    model, x = nn.Linear(2, 2), torch.full((1, 2), 0.01)
    eager, step = both(loss, model, precision="fp16")
    skips = [
        [
            bool(
                f(f.init().replace(scaler={"scale": 2.0**k, "growth_tracker": 0}), x)[1]["skipped"]
            )
            for k in range(8, 18)
        ]
        for f in (eager, step)
    ]
    assert skips[0] == skips[1] == [False] * 2 + [True] * 8


def test_autocast_around_a_call_is_honoured():
    eager, step = both(lambda m, x: (m(x).sum(), {"out": fstep.Output(m(x))}), nn.Linear(4, 4))
    x = torch.randn(3, 4)
    for enabled in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            actual, expected = (f(f.init(), x) for f in (step, eager))
        assert actual[1]["out"].tree.dtype == (torch.bfloat16 if enabled else torch.float32)
        assert_close(actual, expected, 1e-2)


def test_closed_over_tensors_are_read_at_every_call():
    teacher, weights, scale = mlp(), torch.ones(3, dtype=torch.float64), torch.ones(())

    def loss(model, batch):
        return (weights * (model(batch["x"]) - teacher(batch["x"])).square()).mean() * (
            scale * 2
        ).item()

    eager, step = both(loss)
    for number in range(5):
        batch = batch_of()
        assert_close(train(step, [batch]), train(eager, [batch]))
        weights = torch.rand(3, dtype=torch.float64)
        scale.add_(1)
        teacher[0].weight.data.mul_(0.5)
        teacher[2].bias = nn.Parameter(torch.randn(3, dtype=torch.float64))
        teacher = mlp() if number == 3 else teacher
    assert step.compilations == 2


@pytest.mark.usefixtures("without_inductor")
class TestBeforeInductor:
    def falls_back(self, loss_fn, message, reseed=lambda: None):
        eager, step = both(loss_fn, options={"fullgraph": False})
        data = batches()
        reseed()
        expected = train(eager, data)
        reseed()
        with pytest.warns(fstep.FallbackWarning, match=message) as caught:
            assert_close(train(step, data), expected)
        assert (len(caught), step.compilations) == (1, 1)

    @pytest.mark.parametrize(
        "read",
        [
            lambda y: y.numpy().sum(),
            lambda y: len(y[y > 0]),
            lambda y: max(y.tolist()),
            lambda y: int(y[0]),
        ],
    )
    def test_a_value_read_into_python_is_not_frozen(self, read):
        eager, step = both(
            lambda m, b: classify(m, b) * float(read(b["y"])), options={"fullgraph": False}
        )
        data = batches(8)
        with warnings.catch_warnings(action="ignore", category=fstep.FallbackWarning):
            assert_close(train(step, data), train(eager, data))

    def test_a_closed_over_value_read_into_python(self):
        scale = torch.ones(1)
        self.falls_back(lambda m, b: classify(m, b) * scale.tolist()[0], "needs the value")

    @pytest.mark.parametrize("kind", ["random", "numpy", "Random", "Generator"])
    def test_a_python_or_numpy_generator(self, kind):
        own = types.SimpleNamespace(random=random, numpy=np.random)

        def reseed():
            random.seed(0), np.random.seed(0)
            own.Random, own.Generator = random.Random(0), np.random.default_rng(0)

        self.falls_back(
            lambda m, b: classify(m, b) * getattr(own, kind).random(), "random generator", reseed
        )

    def test_a_generator_made_inside_the_loss(self):
        self.falls_back(
            lambda m, b: classify(m, b) + np.random.default_rng().random(), "random generator"
        )

    def test_seeding_inside_the_loss(self):
        def loss(model, batch):
            torch.manual_seed(5)
            return classify(model, batch) * torch.rand(())

        self.falls_back(loss, r"seeds torch's generator.*test_tracing_traps\.py:\d+.*torch\.rand")

    def test_a_generator_of_the_users(self):
        generator = torch.Generator()
        self.falls_back(
            lambda m, b: classify(m, b) * torch.rand((), generator=generator),
            "its own generator",
            lambda: generator.manual_seed(0),
        )

    def test_a_tensor_kept_from_call_to_call(self):
        held = {}

        def loss(model, batch):
            held["mean"] = 0.5 * held["mean"] + batch["x"].mean()
            return classify(model, batch) * held["mean"]

        self.falls_back(loss, "outside the state", lambda: held.update(mean=torch.ones(())))

    @pytest.mark.parametrize("home", ["class", "slots", "deque", "list", "literal"])
    def test_a_closed_over_tensor_is_followed_wherever_it_lives(self, home):
        class Config:
            __slots__ = ("own",)
            shared = torch.ones(())

        config, queue, history, fixed = (
            Config(),
            deque([torch.ones(())], 1),
            [torch.ones(())],
            torch.ones(()),
        )
        config.own = torch.ones(())
        read, change = {
            "class": (lambda: Config.shared, lambda new: setattr(Config, "shared", new)),
            "slots": (lambda: config.own, lambda new: setattr(config, "own", new)),
            "deque": (lambda: queue[0], queue.append),
            "list": (lambda: history[-1], history.append),
            "literal": (lambda: torch.tensor([1.0, fixed]).sum(), fixed.copy_),
        }[home]
        eager, step = both(lambda m, b: classify(m, b) * read())
        for value, batch in enumerate(batches(3), 2):
            assert_close(train(step, [batch]), train(eager, [batch]))
            change(torch.tensor(float(value)))

    def test_a_batch_whose_items_are_its_attributes(self):
        class Batch(dict):
            def __init__(self, **items):
                super().__init__(items)
                self.__dict__ = self

        eager, step = both(lambda m, b: F.cross_entropy(m(b.x), b.y))
        data = [Batch(**batch) for batch in batches()]
        assert_close(train(step, data), train(eager, data))

    def test_a_tensor_that_is_only_an_attribute_of_the_batch(self):
        eager, step = both(lambda m, b: classify(m, b) * b.scale, options={"fullgraph": False})
        data = [UserDict(batch) for batch in batches()]
        for batch in data:
            batch.scale = torch.rand(())
        with pytest.warns(fstep.FallbackWarning, match="attribute of the batch"):
            assert_close(train(step, data), train(eager, data))

    def test_an_enum_compared_by_identity_and_floats_used_as_python_does(self):
        task = enum.Enum("Task", "A B")

        def loss(model, batch):
            scale = batch["decay"]
            scale *= batch["decay"]
            scale = scale + batch["decay"] + torch.tensor(batch["floats"]).sum()
            return classify(model, batch) * scale * (1 if batch["task"] is task.A else 2)

        eager, step = both(loss)
        extras = [
            {"task": t, "decay": i / 4, "floats": [i / 2, 0.5]} for i, t in enumerate([*task] * 2)
        ]
        data = [batch_of() | extra for extra in extras]
        assert_close(train(step, data), train(eager, data))
        assert step.compilations == 2

    def test_no_fake_tensor_is_left_in_a_cache(self):
        teacher, _, _ = zoo.lazy_cache()
        table, ones = {}, functools.cache(lambda n: torch.ones(n))

        def loss(model, batch):
            scale = table.setdefault("scale", torch.arange(3.0)) * ones(3)
            return (scale * model(batch["x"]) * teacher(batch["x"])).mean()

        eager, step = both(loss)
        data = [batch_of(3), batch_of(4)]
        assert_close(train(step, data), train(eager, data))
        assert type(teacher.table) is type(table["scale"]) is type(ones(3)) is torch.Tensor

    def test_a_batch_size_that_equals_a_weights_is_not_tied_to_it(self):
        eager, step = both(classify, options={"exact_shapes": 1})
        data = [batch_of(size) for size in (5, 8, 4, 3, 20)]
        assert_close(train(step, data), train(eager, data))
        assert step.compilations == 2

    def test_a_size_pinned_by_len_serves_no_other(self):
        eager, step = both(lambda m, b: m(b["x"]).sum() / len(b["x"]), options={"exact_shapes": 1})
        data = [batch_of(size) for size in (5, 8, 7, 8)]
        assert_close(train(step, data), train(eager, data))
