"""A short run of each example, and the faults that it says it survives."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import fstep
from examples import detection, fine_tuning, multi_task, recipe, sequences, two_learners
from tests.parallel.ranks import linux_only, torchrun
from tests.support import assert_close, assert_same, interpreted, snapshot

pytestmark = pytest.mark.usefixtures("without_inductor", "no_key_and_no_network")


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_two_ranks(example, *arguments):
    torchrun("-m", "tests.parallel.quickly", example.__file__, *arguments, cwd=Path.cwd())


def last(name, text):
    return float(re.findall(rf"{name} ([\d.]+)", text)[-1])


def test_multi_task_learns_and_repeats():
    scores = multi_task.main(["--steps", "60"])
    assert min(scores["digit/top1"], scores["is_odd/top1"]) > 0.75
    assert scores["turns/top1"] > 0.5
    assert multi_task.main(["--steps", "60"]) == scores


@linux_only
def test_multi_task_on_rank_groups(capfd):
    on_two_ranks(multi_task, "--steps", "60")
    output = capfd.readouterr()
    assert min(last(f"held_out/{k}", "".join(output)) for k in ("digit", "is_odd")) > 0.75


def test_sequences_learn_alike_in_either_layout_and_on_either_route():
    scores = sequences.main(["--steps", "12"])
    assert scores["loss"] < 0.8  # Guessing costs 1.39.
    others = sequences.main(["--steps", "12", "--time-major", "--eager"])
    assert others == pytest.approx(scores, rel=1e-3)
    assert " GiB" in Path("runs/sequences/log.txt").read_text()
    assert list(Path("runs/sequences").glob("events.*"))


def test_sequences_stop_at_a_nan_by_name_and_survive_infinite_gradients():
    def with_a_nan(model, batch):
        losses, watched = sequences.loss_fn(model, batch)
        return losses, watched | {"loss/brier": fstep.Mean(torch.nan, 1)}

    def with_a_cliff(model, batch):
        losses, watched = sequences.loss_fn(model, batch)
        return losses | {
            "cliff": (model.head.bias - model.head.bias.detach()).sum() * 1e30 * 1e30
        }, watched

    model = sequences.Restorer(batch_first=True)
    batches = [sequences.collate(sequences.lines()[:4], batch_first=True)]
    step = fstep.make_step(model, with_a_nan, sequences.make_transform())
    with pytest.raises(FloatingPointError, match=r"losses: loss/brier\n?$"):
        fstep.fit(step, step.init(), batches, steps=2, max_skip_streak=1)
    with pytest.raises(FloatingPointError, match="loss/brier is nan"):
        fstep.evaluate(
            fstep.make_eval_step(model, with_a_nan), step.init(), batches, nonfinite="raise"
        )
    state, metrics = step.replace(loss_fn=with_a_cliff)(step.init(), batches[0])
    assert (state.applied, float(metrics["zero_nonfinite/entries"])) == (1, 2)
    with pytest.raises(ValueError, match="loss/spaces"):
        step.replace(loss_fn=lambda m, b: (sequences.loss_fn(m, b)[0], {"loss/spaces": 0}))(
            state, batches[0]
        )


@linux_only
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its lists of boxes take a lower rung")
def test_detection_learns_alike_on_one_rank_and_two(capfd):
    with interpreted():  # A fallback would warn, and so fail.
        scores = detection.main(["--epochs", "1"])
    assert scores["mAP"] > 0.05
    capfd.readouterr()
    on_two_ranks(detection, "--epochs", "1", "--eager")
    output = "".join(capfd.readouterr())
    assert last("eval/examples", output) == scores["examples"] == 360
    assert last("eval/loss", output) == pytest.approx(scores["loss"], rel=0.15)


def test_mean_average_precision():
    boxes = np.array([[0, 0, 8, 8], [10, 0, 18, 8], [0, 10, 8, 18]], float)
    predicted = {
        "scores": [0.9, 0.8, 0.7, 0.6],
        "labels": [1, 1, 1, 2],
        "boxes": np.array([boxes[0], boxes[0], boxes[1] + 1, boxes[2] + 4]),  # Twice; near; far.
    }
    found = [(predicted, {"boxes": boxes, "labels": np.array([1, 1, 2])})]
    assert detection.mean_average_precision(found) == pytest.approx(((1 + 2 / 3) / 2 + 0) / 2)


@linux_only
def test_fine_tuning_resumes_on_two_ranks_and_exports_the_best():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        AutoModel.from_pretrained(name, num_hidden_layers=1).save_pretrained("shallow")
        AutoTokenizer.from_pretrained(name).save_pretrained("shallow")
    except OSError:
        pytest.skip("needs a model from the Hugging Face hub")
    first = fine_tuning.main(["--model", "shallow", "--epochs", "0.04"])
    on_two_ranks(fine_tuning, "--model", "shallow", "--epochs", "0.07", "--eager")

    folder = Path("runs/fine_tuning")
    assert re.findall(r"step (\d+)/\d+ \| eval", (folder / "log.txt").read_text()) == ["3", "5"]
    assert len({path.name for path in folder.glob("wandb/offline-*/*.wandb")}) == 1  # One run.
    model = AutoModelForSequenceClassification.from_pretrained(folder / "model").train()
    step = fstep.make_step(model, fine_tuning.loss_fn, fine_tuning.make_transform(model, 1, 1))
    checkpoints = fstep.Checkpointer(folder / "checkpoints", best="eval/f1", mode="max")
    best = checkpoints.restore(like=step.init(), step=checkpoints.best_step())
    assert_same(best.params, step.init().params)
    assert checkpoints.metrics(int(best.step))["eval/f1"] >= first["eval/f1"] > 0


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_two_learners_beat_random_pixels_and_keep_text_as_text():
    name = '<script>alert("é")</script>&amp;'
    scores = two_learners.main(["--steps", "500", "--names", name, *"123456789"])
    assert scores["accuracy"] > 0.6
    assert scores["selected"] < 0.2
    rows = json.loads(Path("runs/two_learners/predictions.json").read_text())
    page = Page(Path("runs/two_learners/predictions.html").read_text(encoding="utf-8"))
    assert np.mean([row["label"] == row["answer"] for row in rows]) == pytest.approx(
        scores["accuracy"]
    )
    assert page.tags.count("img") == len(rows) == 360
    assert "script" not in page.tags
    assert f"{name}: {rows[0]['answer']}" in page.texts


def test_two_learners_take_no_harm_from_a_constant_or_a_steep_batch():
    teacher = torch.nn.Linear(64, 10, bias=False)
    teacher.weight.data *= 100
    warm_up, joint = two_learners.make_phases(two_learners.make_models(teacher)).values()
    pixels, labels = torch.rand(64, 64), torch.randint(10, (64,))
    state, _ = joint(
        joint.init(state=warm_up(warm_up.init(), (pixels, labels))[0]), (pixels, labels)
    )
    assert state.applied == 2
    before = snapshot([state.params, state.opt_state])

    state, metrics = joint(state, (0 * pixels, labels))  # The teacher is sure of none.
    assert (float(metrics["loss"]), bool(metrics["skipped"])) == (0, False)
    state, metrics = joint(state, (1000 * pixels, labels))
    assert metrics["skipped/too_steep"]
    assert_same([state.params, state.opt_state], before)


def test_the_recipe_gives_one_curve_both_ways():
    curves = recipe.main(["--steps", "20"])
    assert_close(curves["fstep"], curves["torch"], 1e-4)
    assert curves["torch"][-1] < curves["torch"][0] - 0.5
    assert Path("runs/recipe.png").read_bytes().startswith(b"\x89PNG")
