"""torch's higher-order operators, and operations that torch cannot trace, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fstep
from tests.compiler.test_branches import check, compiled, with_corners
from tests.support import classify, mlp, train

pytestmark = [
    pytest.mark.usefixtures("without_inductor"),
    pytest.mark.filterwarnings(
        "ignore:The .grad attribute of a Tensor"
    ),  # Dynamo's own look at it.
]


def test_the_side_of_a_cond_that_is_not_taken_does_no_harm():
    def loss(model, batch):
        corner, hidden = batch["x"][0, 0], model[0](batch["x"])

        def if_positive(hidden):
            roots = (corner * model[2].weight.square()).sqrt()  # Its weight is no operand.
            return roots.sum() * hidden[corner.long()[None]].sum()

        return torch.cond(corner > 0, if_positive, lambda hidden: hidden.sin().sum(), (hidden,))

    assert check(loss, with_corners(1, -100, 2), verify=True).compilations == 1


@pytest.mark.parametrize(
    ("effect", "message"),
    [(torch.rand_like, "a side that draws"), (lambda x: x.neg_() + 1, "input mutation")],
)
def test_a_cond_that_draws_or_writes_is_not_one_graph(effect, message):
    def loss(model, batch):
        x = torch.cond(batch["y"][0] > 0, effect, torch.sin, (batch["x"],))
        return classify(model, batch | {"x": x})

    with pytest.raises(RuntimeError, match=message):
        train(compiled(loss, mlp()), with_corners(1))


def test_a_while_loop_has_a_graph_for_each_number_of_turns():
    def loss(model, batch):
        start = torch.zeros((), dtype=torch.float64), model[0](batch["x"])
        _, hidden = torch.while_loop(
            lambda turn, _: turn < batch["x"][0, 0],
            lambda turn, hidden: (turn + 1, (hidden + model[2].weight[0]).tanh()),
            start,
        )
        return hidden.square().mean()

    step = check(loss, with_corners(2, 3, 1.5))
    assert step.compilations == 2
    with pytest.raises(fstep.CompileError, match="makes no turn"):
        train(step, with_corners(0))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="eager torch gets this gradient wrong")
def test_a_scan():
    def loss(model, batch):
        def cell(carry, x):
            hidden = (carry["hidden"] + model[0](x)).tanh()
            return {"hidden": hidden}, model[2](hidden)

        last, logits = scan(cell, {"hidden": batch["x"].new_ones(8)}, batch["x"], reverse=True)
        return F.cross_entropy(logits, batch["y"]) + last["hidden"].sum()

    assert check(loss, with_corners(1, 2)).compilations == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_before_the_trained_layers():
    """On a CPU, torch has no gradient for it."""
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 6, 6, "cpu")

    def loss(model, batch):
        x, bias = batch["x"][None, None], batch["y"]
        mixed = flex_attention(x, x, x, lambda score, b, h, query, key: score + bias[key], mask)
        return classify(model, batch | {"x": mixed[0, 0]})

    assert check(loss, with_corners(1, 2)).compilations == 1


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_lengths_that_change(zero_infinity):
    def loss(model, batch):
        log_probs = model(batch["x"].view(3, 2, 4)).log_softmax(2)
        labels, frames = torch.tensor([[1, 1, 2], [2, 1, 2]]), torch.tensor([3, 2])
        return F.ctc_loss(log_probs, labels, frames, batch["lengths"], zero_infinity=zero_infinity)

    lengths = [[1, 1], [2, 0], [3, 2] if zero_infinity else [1, 2]]
    data = [
        b | {"lengths": torch.tensor(n)}
        for b, n in zip(with_corners(1, 2, 3), lengths, strict=True)
    ]
    assert check(loss, data, nn.Linear(4, 3).double()).compilations == 1
