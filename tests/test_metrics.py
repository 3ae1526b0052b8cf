import math

import pytest
import torch
import torch.nn.functional as F

import fstep
from fstep import metrics


def problem():
    logits, labels = torch.randn(12, 5, 4, dtype=torch.float64), torch.randint(3, (12, 5))
    return logits, labels, torch.rand(12, 5) > 0.3


def recall(logits, labels):
    found = logits.argmax(-1)
    return sum((found[labels == c] == c).double().mean() for c in range(3)) / 3


# Ours, of (logits, labels, mask, class counts), and the same of what the mask leaves.
CASES = {
    "accuracy": (
        lambda x, y, mask, counts: metrics.accuracy(x, y, mask=mask),
        lambda x, y: (x.argmax(-1) == y).double().mean(),
    ),
    "top_2": (
        lambda x, y, mask, counts: metrics.accuracy(x, y, k=2, mask=mask),
        lambda x, y: (x.topk(2).indices == y[:, None]).any(-1).double().mean(),
    ),
    "balanced": (
        lambda x, y, mask, counts: metrics.balanced_accuracy(x, y, class_counts=counts, mask=mask),
        recall,
    ),
    "binary": (
        lambda x, y, mask, counts: metrics.binary_accuracy(x[..., 0], y % 2, mask=mask),
        lambda x, y: (x[:, 0].sigmoid().round() == y % 2).double().mean(),
    ),
    "saturation": (
        lambda x, y, mask, counts: metrics.saturation(x, mask=mask),
        lambda x, y: x.abs().mean(),
    ),
    "min_saturation": (
        lambda x, y, mask, counts: metrics.min_saturation(x, mask=mask),
        lambda x, y: x.abs().min(),
    ),
    "l1": (
        lambda x, y, mask, counts: metrics.l1_error(x, y[..., None].expand_as(x), mask=mask),
        lambda x, y: F.l1_loss(x, y[:, None].expand_as(x).double()),
    ),
    "l2": (
        lambda x, y, mask, counts: metrics.l2_error(x, y[..., None].expand_as(x), mask=mask),
        lambda x, y: F.mse_loss(x, y[:, None].expand_as(x).double()),
    ),
}


def all_metrics(model, batch):
    return None, {name: ours(*batch) for name, (ours, _) in CASES.items()}


def steps(device="cpu"):
    model = {"w": torch.zeros((), device=device)}
    state = fstep.make_step(model, lambda m, x: m["w"], fstep.sgd()).init()
    return fstep.make_eval_step(model, all_metrics), state


@pytest.mark.parametrize("route", [lambda step: step, fstep.compile], ids=["eager", "compiled"])
def test_uneven_masked_batches_read_as_the_whole_set(route, without_inductor):
    logits, labels, mask = problem()
    mask[:2] = False
    logits[~mask] = math.nan
    counts = labels[mask].bincount(minlength=4)
    parts = zip(*(t.split([2, 8, 2]) for t in (logits, labels, mask.long())), strict=True)
    step, state = steps()
    scores = fstep.evaluate(route(step), state, [(*part, counts) for part in parts])
    for name, (_, reference) in CASES.items():
        assert scores[name] == pytest.approx(reference(logits[mask], labels[mask]).item()), name


def test_they_read_no_value_and_work_under_vmap():
    logits, labels, mask = problem()
    rest = (labels, mask, torch.ones(4))
    step, state = steps("meta")
    assert step(state, [t.to("meta") for t in (logits, *rest)])["balanced"].total.is_meta
    for ours, _ in CASES.values():
        both = torch.func.vmap(lambda x, ours=ours: ours(x, *rest).value)
        alone = torch.stack([ours(x, *rest).value for x in (logits, -logits)])
        torch.testing.assert_close(both(torch.stack([logits, -logits])), alone)


def test_a_dead_model_scores_no_better_than_argmax_says():
    labels = torch.arange(4)
    assert float(metrics.accuracy(torch.zeros(4, 4), labels)) == 0.25
    assert float(metrics.accuracy(torch.zeros(4, 4), labels, k=3)) == 0.75
    assert float(metrics.accuracy(torch.full((4, 4), math.nan), labels, k=9)) == 0
    assert float(metrics.accuracy(torch.eye(4), torch.tensor([0, -100, 9, 9]))) == pytest.approx(
        1 / 3
    )
    assert float(metrics.binary_accuracy(torch.full((4,), math.nan), labels % 2)) == 0


def test_narrow_dtypes_neither_overflow_nor_wrap():
    assert float(metrics.l2_error(torch.full((4,), 1000.0).half(), torch.zeros(4).half())) == 1e6
    assert float(metrics.l1_error(torch.zeros(4).byte(), torch.ones(4).byte())) == 1
    assert float(metrics.saturation(torch.full((4,), 60_000.0).half())) == 60_000


@pytest.mark.parametrize("error", [metrics.l1_error, metrics.l2_error])
def test_a_hidden_nan_stays_out_of_the_gradient(error):
    x, targets = torch.ones(2, requires_grad=True), torch.tensor([0.0, math.nan])
    error(x, targets, mask=targets.isfinite()).value.backward()
    assert x.grad[0] > 0
    assert x.grad[1] == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: metrics.accuracy(x.movedim(-1, 1), y), "classes last"),
        (lambda x, y: metrics.accuracy(x, x), "integer label"),
        (lambda x, y: metrics.accuracy(x[..., :1], y), "binary_accuracy"),
        (lambda x, y: metrics.accuracy(x, y, k=0), "k must be"),
        (lambda x, y: metrics.accuracy(x, y, mask=y[0]), r"mask must have the shape \[12, 5\]"),
        (lambda x, y: metrics.balanced_accuracy(x, y, class_counts=y[0]), "each of the 4 classes"),
        (lambda x, y: metrics.l2_error(x[..., :1], y), "same shape"),
        (lambda x, y: metrics.binary_accuracy(x, y), "same shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(*problem()[:2])
