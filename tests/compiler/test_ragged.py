"""Batches that are lists of items, each with sizes of its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.support import assert_close, interpreted

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")

ROWS = [(2, 3, 1, 4, 2), (3, 1, 2, 2, 5), (1, 1, 4, 3, 1), (4, 2, 2, 1, 3), (1, 1, 1, 1, 1)]
WITH_NONE = [*ROWS, (0, 2, 1, 0, 3), (2, 0, 0, 1, 1)]


def lists(rows):
    return [[torch.randn(n, 3, dtype=torch.float64) for n in sizes] for sizes in rows]


def padded(model, items):
    longest = max(len(x) for x in items)
    stacked = torch.stack([F.pad(x, (0, 0, 0, longest - len(x))) for x in items])
    return (model(stacked) * torch.arange(longest)[:, None]).sin().sum() / (
        1 + min(map(len, items))
    )


def each(function):
    return lambda model, items: sum(function(model(x)).sin().sum() for x in items)


def compare(loss_fn, rows, as_batch=list):
    """The compiled step, after it has given autograd's loss and gradient for every batch."""
    model = nn.Linear(3, 2).double()
    step = fstep.compile(fstep.make_step(model, loss_fn, fstep.sgd(1.0)), verify=False)
    state = step.init()
    for batch in map(as_batch, lists(rows)):
        new, metrics = step(state, batch)
        loss = loss_fn(model, batch)
        (grad,) = torch.autograd.grad(loss, model.weight)
        assert_close(metrics["loss"], loss.detach())
        assert_close(state.params["weight"] - new.params["weight"], grad)
    return step


def test_one_graph_serves_all_lengths_of_items_that_are_padded_to_the_longest():
    assert compare(padded, WITH_NONE).compilations == 2


def assigned(model, batch):
    items = batch["items"]
    table = torch.zeros(len(items), max(len(x) for x in items), 2, dtype=torch.float64)
    scattered = torch.zeros(3, 8, 2, dtype=torch.float64)
    for i, x in enumerate(items):
        table[i, : len(x)] = model(x)
        scattered[i % 3, torch.arange(len(x)) + i // 3] = model(x)
        scattered[:, torch.arange(len(x)), 0] += model(x)[:, 1]
    return table.sin().sum() + (scattered * torch.arange(8)[:, None]).cos().sum()


def test_items_are_assigned_to_slices_and_indices():
    with interpreted():
        assert compare(assigned, ROWS[:4], lambda items: {"items": items}).compilations == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y @ y.T,
        lambda y: y.sum(0) / max(len(y), 1),
        lambda y: y[:, None] - y[None],
        lambda y: y * torch.arange(len(y))[:, None],
        lambda y: torch.cat([y, y.flip(0)]) * torch.arange(2 * len(y))[:, None],
    ],
)
def test_sizes_of_none_and_one_share_that_graph(function):
    with interpreted():
        assert compare(each(function), WITH_NONE).compilations == 2


@pytest.mark.filterwarnings("ignore::fstep.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.squeeze(0).sum(0),
        lambda y: y.squeeze().sum(0),
        lambda y: y.T.squeeze((0, 1)).sum(-1),
        lambda y: y * 2 if len(y) == 1 else y,
        lambda y: y[1:].sum(0) + y[:2].prod(0) + y[-3:].sum(0),
        lambda y: y - y[:1],
        lambda y: y.softmax(0),
        lambda y: y.cumsum(0),  # Its derivative asks whether it is empty.
        lambda y: y.mean(0) if len(y) > 0 else y.sum(0),
        lambda y: y if y.numel() else y.sum() + 1,
        lambda y: y.T.reshape(-1).cumsum(0),
        lambda y: y[::2].sum(0),
        lambda y: torch.stack([part.sum() for part in y.split(2)]),
    ],
)
def test_code_that_treats_them_apart_is_still_right(function):
    with interpreted():
        assert compare(each(function), WITH_NONE).compilations <= 4  # One is the update's.


def test_graphs_that_do_not_last_are_given_up():
    with interpreted(), pytest.warns(fstep.FallbackWarning, match="items of a list vary"):
        compare(each(lambda y: y.squeeze()), ROWS)
