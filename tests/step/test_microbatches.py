import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import nn

import fstep
from tests import zoo
from tests.support import assert_close, assert_matches, batch_of, classify, mlp, torch_train, train


def terms(model, batch):
    logits = model(batch["x"])
    each, size = F.cross_entropy(logits, batch["y"], reduction="none"), logits.square().sum(1)
    return {
        "a": fstep.Mean((each * batch["a"]).sum(), batch["a"].sum()),
        "b": fstep.Mean((size * batch["b"]).sum(), batch["b"].sum()),
        "bare": logits.sin().mean(),
    }


def numbers(metrics):
    return {
        k: v.tree if k == "logits" else torch.tensor(float(v), dtype=torch.float64)
        for k, v in metrics.items()
    }


@given(
    st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=9),
    st.integers(2, 10),
    st.sets(st.sampled_from(["a", "b", "bare"]), min_size=1),
)
def test_any_split_equals_the_whole(masks, microbatches, names):
    def loss(model, batch):
        logits = model(batch["x"])
        aux = {"mean": logits.mean(), "logits": fstep.Output(logits), "n": fstep.Sum(len(logits))}
        aux |= {"low": fstep.Min(logits.min()), "high": fstep.Max(logits.max())}
        return {name: terms(model, batch)[name] for name in sorted(names)}, aux

    model, masks = mlp(), torch.tensor(masks)
    batch = batch_of(len(masks)) | {"a": masks[:, 0], "b": masks[:, 1]}
    step = fstep.make_step(model, loss, fstep.sgd(1))
    whole, split = (s(s.init(), batch) for s in (step, step.replace(microbatches=microbatches)))
    assert_close((split[0], numbers(split[1])), (whole[0], numbers(whole[1])))

    def plain(m, b):
        values = [terms(m, b)[name] for name in names]
        return sum(v if torch.is_tensor(v) else v.total / v.count.clamp_min(1) for v in values)

    reference = torch_train(model, plain, [batch], lambda m: torch.optim.SGD(m.parameters(), 1))
    assert_matches(model, split[0], reference)


def check_equals_whole(model, loss, batch, **options):
    whole = fstep.make_step(model, loss, fstep.sgd(1), carry=options.get("carry"))
    split = whole.replace(**{"microbatches": 3} | options)
    assert_close(train(split, [batch] * 2), train(whole, [batch] * 2))


def test_a_masked_microbatch_whose_loss_is_nan_adds_nothing():
    def loss(model, batch):
        count = batch["keep"].sum()
        mean = (model(batch["x"]).square().sum(1) * batch["keep"]).sum() / count
        return fstep.Mean(mean * count, count)

    check_equals_whole(mlp(), loss, batch_of() | {"keep": torch.tensor([0, 0, 1, 0, 1, 1])})


def test_a_term_that_only_some_microbatches_have():
    def loss(model, batch):
        logits = model(batch["x"])
        rare = {"rare": fstep.Mean(logits[batch["rare"]].sum(), batch["rare"].sum())}
        return {"common": logits.square().mean()} | (rare if batch["rare"].any() else {})

    check_equals_whole(mlp(), loss, batch_of() | {"rare": torch.arange(6) > 2})


def test_batch_statistics_are_per_microbatch_also_when_counts_come_first():
    model, batch = mlp(nn.BatchNorm1d(8)), batch_of() | {"a": torch.ones(6), "b": torch.ones(6)}
    state = train(fstep.make_step(model, terms, fstep.sgd(), microbatches=2), [batch])
    for half in batch["x"].chunk(2):
        model(half)
    assert_close(state.buffers, dict(model.named_buffers()))


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    pair: Pair
    weights: np.ndarray
    names: list
    ragged: list
    views: list
    temperature: float
    nothing: None = None


def test_any_nest_is_split():
    def loss(model, batch):
        assert len(batch.names) == len(batch.ragged) == len(batch.pair.x) == len(batch.views[1])
        scale = torch.as_tensor(batch.weights) * torch.stack([item.sum() for item in batch.ragged])
        scale = scale * torch.tensor([len(name) for name in batch.names])
        return (model(batch.pair.x + batch.views[0]).sum(1) * scale).mean() / batch.temperature

    pair, sizes = Pair(*batch_of(7).values()), range(1, 8)
    batch = Sample(
        pair,
        np.arange(7.0),
        ["n" * n for n in sizes],
        [torch.rand(n) for n in sizes],
        [pair.x] * 2,
        50.0,
    )
    check_equals_whole(mlp(), loss, batch)


def test_a_loaders_list_of_two_fields_is_not_a_list_of_two_examples():
    check_equals_whole(mlp(), lambda m, b: F.cross_entropy(m(b[0]), b[1]), [*batch_of(2).values()])


def test_a_list_of_examples_is_split():
    def loss(model, examples):
        return torch.stack([model(example["x"]).sum() for example in examples]).mean()

    check_equals_whole(mlp(), loss, [batch_of(size) for size in range(1, 5)])


def test_a_pair_of_dicts_is_two_fields():
    check_equals_whole(
        mlp(), lambda m, pair: sum(classify(m, b) for b in pair), (batch_of(), batch_of())
    )


def test_a_zipped_detection_batch_is_split_by_image():
    def loss(model, batch):
        assert len(batch[0]) == len(batch[1]) == len(batch[2])
        parts = zip(*batch, strict=True)
        return torch.stack([model(x).mean() * t["boxes"].sum() * n for x, t, n in parts]).mean()

    samples = [(torch.rand(3, n, 4).double(), {"boxes": torch.rand(n, 4)}, n) for n in range(1, 6)]
    check_equals_whole(mlp(), loss, tuple(zip(*samples, strict=True)))


def test_a_list_that_may_hold_views_or_examples_is_an_error():
    step = fstep.make_step(mlp(), classify, fstep.sgd(), microbatches=2)
    with pytest.raises(ValueError, match=r"\['views'\] has 4 .*\[0\] has 6.*split="):
        step(step.init(), {"views": [torch.ones(6, 4)] * 4})


def test_an_lstms_carry_is_split_by_example():
    def loss(model, batch, *, state):
        outputs, carry = model(batch, state.carry)
        return outputs.square().mean(), {"carry": carry}

    carry = tuple(torch.randn(2, 2, 5, 3, dtype=torch.float64))
    model, batch = nn.LSTM(2, 3, 2, batch_first=True).double(), torch.randn(5, 4, 2).double()
    check_equals_whole(model, loss, batch, carry=carry)


def test_a_packed_sequence_is_split():
    model, loss, make_batch = zoo.packed_lstm()
    check_equals_whole(model, loss, make_batch())


def test_a_users_split_along_time_major_batches_weighs_uneven_parts():
    batch = torch.randn(5, 7, 4, dtype=torch.float64)
    check_equals_whole(
        mlp(), lambda m, b: m(b).square().mean(), batch, split=lambda b, n: b.chunk(n, 1)
    )


def test_a_carry_is_split_by_example_or_handed_on():
    def loss(model, batch, *, state):
        hidden = model(batch["x"]) + state.carry["rows"]
        carry = {"rows": hidden, "seen": state.carry["seen"] + len(hidden)}
        return hidden.square().mean(), {"carry": carry}

    carry = {"rows": torch.randn(7, 3, dtype=torch.float64), "seen": 0}
    check_equals_whole(mlp(), loss, batch_of(7), carry=carry)


@pytest.mark.parametrize("extra", [torch.ones(5), ["a"] * 5])
def test_sizes_that_disagree_are_an_error(extra):
    step = fstep.make_step(mlp(), classify, fstep.sgd(), microbatches=2)
    with pytest.raises(ValueError, match=r"batch\['x'\] has 6 .* batch\['z'\] has 5.*split="):
        step(step.init(), batch_of() | {"z": extra})
