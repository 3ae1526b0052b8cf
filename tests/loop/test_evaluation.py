import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fstep

ROWS = torch.Generator().manual_seed(0)
X = torch.randn(23, 4, generator=ROWS, dtype=torch.float64)
Y = torch.randint(3, (23,), generator=ROWS)


def batches(size=5):
    return DataLoader([(X[i], Y[i], f"row {i}") for i in range(23)], batch_size=size)


def loss_fn(model, batch):
    x, y, names = batch
    logits = model(x)
    is_right = logits.argmax(-1) == y
    return F.cross_entropy(logits, y), {
        "recall": fstep.Mean(total=(is_right & (y == 2)).sum(), count=(y == 2).sum()),
        "surest": fstep.Max(logits.max()),
        "logits": fstep.Output(logits),
        "names": fstep.Output(list(names)),
    }


@pytest.fixture
def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5)).double()


@pytest.fixture
def state(model):
    return fstep.make_step(model, loss_fn, fstep.sgd(0.1)).init()


@pytest.fixture
def eval_step(model):
    return fstep.make_eval_step(model, loss_fn)


def by_hand(linear, rows=23):
    logits, y = linear(X[:rows]).detach(), Y[:rows]
    return {
        "loss": F.cross_entropy(logits, y).item(),
        "examples": rows,
        "recall": (logits.argmax(-1)[y == 2] == 2).double().mean().item(),
        "surest": logits.max().item(),
    }


@pytest.mark.parametrize("size", [1, 5, 22, 23])
def test_uneven_batches_give_the_means_of_the_whole(model, eval_step, state, size):
    values = fstep.evaluate(eval_step, state, batches(size))
    assert values == pytest.approx(by_hand(model[0]), rel=1e-12)


def test_each_term_of_a_loss_has_its_own_count(model, state):
    def terms(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        rare, never = batch[1] == 2, batch[1] == 7
        return {
            "all": losses.mean(),
            "rare": fstep.Mean(losses[rare].sum(), rare.sum()),
            "never": fstep.Mean(losses[never].sum(), never.sum()),
        }

    with pytest.warns(RuntimeWarning, match="not finite: loss/never is nan. .* count was 0"):
        values = fstep.evaluate(fstep.make_eval_step(model, terms), state, batches(2))
    losses = F.cross_entropy(model[0](X), Y, reduction="none").detach()
    assert values["loss"] == pytest.approx((losses.mean() + losses[Y == 2].mean()).item(), 1e-12)


def test_averaged_weights(model):
    step = fstep.make_step(model, loss_fn, fstep.chain(fstep.sgd(0.5), fstep.ema(0.9)))
    state = step.init()
    for batch in batches():
        state, _ = step(state, batch)
    raw, averaged = (
        fstep.evaluate(fstep.make_eval_step(model, loss_fn, weights=name), state, batches())
        for name in ("params", "ema")
    )
    model.load_state_dict(fstep.state_dict(model, state, weights="ema"))
    assert averaged == pytest.approx(by_hand(model[0]), rel=1e-12)
    assert raw["loss"] != pytest.approx(averaged["loss"])


def test_the_first_batches_only(model, eval_step, state):
    stream = iter(batches())
    values = fstep.evaluate(eval_step, state, stream, max_batches=2)
    assert values == pytest.approx(by_hand(model[0], rows=10))
    assert next(stream)[2][0] == "row 10"


def test_each_batch_has_its_own_noise_and_each_evaluation_the_same(model, state):
    noisy = fstep.make_eval_step(model, lambda *_: (None, {"z": fstep.Output(torch.rand(1))}))
    first, second = (fstep.evaluate(noisy, state, [X] * 3, gather=True)["z"].tree for _ in "12")
    assert first.tolist() == second.tolist()
    assert first.tolist() == [noisy(state, X, seed=i)["z"].tree.item() for i in range(3)]
    assert len(set(first.tolist())) == 3


def test_gathering(model, eval_step, state):
    values = fstep.evaluate(eval_step, state, batches(), gather=True)
    torch.testing.assert_close(values["logits"].tree, model[0](X).detach())
    assert values["names"].tree == [f"row {i}" for i in range(23)]


@pytest.mark.parametrize("kind", [bool, torch.tensor, lambda flag: torch.tensor(flag).numpy()[()]])
def test_the_callback_sees_each_batch_and_may_stop(model, eval_step, state, kind):
    seen = []

    def on_batch(batch, outputs):
        assert list(batch[2]) == outputs["names"]
        seen.append(outputs["logits"])
        return kind(len(seen) == 3)

    values = fstep.evaluate(eval_step, state, batches(), on_batch=on_batch)
    assert values == pytest.approx(by_hand(model[0], rows=15))
    torch.testing.assert_close(torch.cat(seen), model[0](X[:15]).detach())


def test_torchmetrics_whose_batch_scores_do_not_stop_it(model, eval_step, state):
    from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

    for kind in (MulticlassF1Score, MulticlassAUROC):
        metric = kind(num_classes=3)
        fstep.evaluate(
            eval_step, state, batches(12), on_batch=lambda b, out, m=metric: m(out["logits"], b[1])
        )
        assert metric.compute() == pytest.approx(kind(num_classes=3)(model[0](X).detach(), Y))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_loss_is_reported_by_name(model, state, bad):
    eval_step = fstep.make_eval_step(model, lambda model, x: {"fit": x[0], "prior": x[1]})
    loader = torch.tensor([[1.0, 1.0], [3.0, bad]]).unbind()
    message = f"not finite: loss is {bad}, loss/prior is {bad}\\."
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert fstep.evaluate(eval_step, state, loader)["loss/fit"] == 2
    assert caught[0].filename == __file__
    with pytest.raises(FloatingPointError, match=message):
        fstep.evaluate(eval_step, state, loader, nonfinite="raise")


def test_another_metric_that_counted_nothing_is_nan_and_no_error(eval_step, state):
    values = fstep.evaluate(eval_step, state, [(X, Y * 0, [])], nonfinite="raise")
    assert math.isnan(values["recall"])


def test_a_spent_generator_is_an_error(eval_step, state):
    loader = iter(batches())
    fstep.evaluate(eval_step, state, loader)
    with pytest.raises(ValueError, match=r"gave no batch.*first pass"):
        fstep.evaluate(eval_step, state, loader)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"loader": []}, ValueError, "gave no batch"),
        ({"loader": {"x": X}}, TypeError, "put it in a list"),
        ({"loader": X}, TypeError, "put it in a list"),
        ({"state": {}}, TypeError, "TrainState"),
        ({"max_batches": 0}, ValueError, "max_batches"),
        ({"max_batches": 0.5}, ValueError, "max_batches"),
        ({"on_batch": []}, TypeError, "on_batch"),
        ({"nonfinite": "ignore"}, ValueError, '"warn" or "raise"'),
    ],
)
def test_bad_arguments(eval_step, state, changes, error, message):
    with pytest.raises(error, match=message):
        fstep.evaluate(eval_step, **{"state": state, "loader": batches(), **changes})


def test_a_training_step_is_refused(model, state):
    with pytest.raises(TypeError, match="make_eval_step"):
        fstep.evaluate(fstep.make_step(model, loss_fn, fstep.sgd(0.1)), state, batches())


def test_a_compiled_step_compiles_once_and_leaves_the_state_usable(model, eval_step, state):
    compiled = fstep.compile(eval_step, fullgraph=True)
    values = fstep.evaluate(compiled, state, batches(), max_batches=4, gather=True)
    torch.testing.assert_close(values.pop("logits").tree, model[0](X[:20]).detach())
    assert values.pop("names").tree == [f"row {i}" for i in range(20)]
    assert values == pytest.approx(by_hand(model[0], rows=20), rel=1e-12)
    assert compiled.compilations == 1
    assert fstep.evaluate(eval_step, state, batches(), max_batches=4) == pytest.approx(values)


@pytest.mark.parametrize("wrap", [lambda loader: loader, fstep.prefetch])
def test_an_endless_step_loader_gives_one_epoch(model, eval_step, state, wrap):
    loader = wrap(fstep.StepLoader(batches().dataset, 5))
    seen = itertools.count()  # Ends the test if nothing else does.
    scores = fstep.evaluate(eval_step, state, loader, on_batch=lambda *_: next(seen) > 9)
    assert scores == pytest.approx(by_hand(model[0]))
    assert fstep.evaluate(eval_step, state, loader, max_batches=2)["examples"] == 10
