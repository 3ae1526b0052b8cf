import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import fstep


class Recorder(fstep.Logger):
    def __init__(self):
        self.rows, self.events = [], []

    def write(self, row, step):
        self.rows.append((step, row))

    def progress(self, step, *, total=None):
        self.events.append((step, total))

    def state_dict(self):
        return {"rows": len(self.rows)}

    def load_state_dict(self, saved):
        self.events.append(saved)

    def close(self):
        self.events.append("closed")


class Broken(fstep.Logger):
    def write(self, *args, **kwargs):
        raise ConnectionError("no route")

    progress = state_dict = load_state_dict = close = write


def test_a_row_is_flat_and_plain():
    values = {
        "loss": fstep.Mean(torch.tensor(3.0), 2),
        "eval": {"n": torch.tensor([7]), 5: {"x": np.float32(0.5)}},
        "grad": torch.ones((), requires_grad=True, dtype=torch.bfloat16),
        "note": "text",
        "logits": fstep.Output(torch.ones(3)),
        "nothing": None,
    }
    (logger := Recorder()).log(values, step=torch.tensor(4))
    [(step, row)] = logger.rows
    assert row == {"loss": 1.5, "eval/n": 7, "eval/5/x": 0.5, "grad": 1.0, "note": "text"}
    assert [type(value) for value in (step, *row.values())] == [int, float, int, float, float, str]


def test_a_value_that_cannot_be_logged_costs_no_other():
    logger = Recorder()
    with pytest.warns(RuntimeWarning, match=r"'w'.*float32\[3\].*Histogram") as caught:
        logger.log({"w": torch.ones(3), "loss": 1.0}, step=1)
    assert caught[0].filename == __file__
    assert logger.rows == [(1, {"loss": 1.0})]


def test_a_wrong_call_is_an_error():
    with pytest.raises(TypeError, match="step must be a whole number"):
        Recorder().log({}, step=1.5)
    with pytest.raises(TypeError, match="dict of values"):
        Recorder().log(fstep.Meter(), step=1)
    with pytest.raises(TypeError, match=r"subclass of fstep\.Logger"):
        fstep.Loggers(print)


def test_a_failing_logger_warns_once_and_is_tried_again():
    class Flaky(Recorder):
        def write(self, row, step):
            if step < 3:
                raise OSError(f"disk full at {step}")
            super().write(row, step)

    logger = Flaky()
    with pytest.warns(RuntimeWarning, match="Flaky could not write: OSError: disk full at 1"):
        logger.log({"loss": 1.0}, step=1)
    logger.log({"loss": 2.0}, step=2)
    logger.log({"loss": 3.0}, step=3)
    assert logger.rows == [(3, {"loss": 3.0})]


def test_no_failure_reaches_the_loop_or_the_other_loggers():
    def train(loggers):
        with loggers:
            loggers.load_state_dict({"Broken": {"x": 1}})
            loggers.progress(1, total=2)
            loggers.log({"loss": 1.0}, step=1)
            return loggers.state_dict()

    with pytest.warns(RuntimeWarning, match="Broken could not .*no route") as caught:
        saved = train(fstep.Loggers(Broken(), sound := Recorder()))
    assert len(caught) == 5
    assert saved == {"Recorder": {"rows": 1}}
    assert (sound.rows, sound.events) == ([(1, {"loss": 1.0})], [(1, 2), "closed"])


def test_an_interrupt_is_not_swallowed():
    class Interrupted(Recorder):
        def write(self, row, step):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), fstep.Loggers(logger := Interrupted()) as loggers:
        loggers.log({}, step=1)
    assert logger.events == ["closed"]


def test_saved_state_finds_its_logger_when_others_are_added():
    before = Recorder(), Recorder()
    before[1].log({}, step=1)
    after = Recorder(), Recorder()
    saved = fstep.Loggers(*before).state_dict()
    fstep.Loggers(fstep.ConsoleLogger(), *after).load_state_dict(saved)
    assert [logger.events for logger in after] == [[{"rows": 0}], [{"rows": 1}]]


def test_importing_fstep_loads_no_back_end():
    heavy = "wandb", "tensorboard", "matplotlib", "PIL"
    code = f"import sys, fstep; fstep.WandbLogger; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("size", [1000, (1 << 22) + 5])
def test_a_histogram_equals_numpys(size):
    values = np.random.default_rng(0).normal(size=size)
    counts, edges = np.histogram(values, bins=17)
    histogram = fstep.Histogram(np.append(values, [math.nan, math.inf]), bins=17)
    assert histogram.counts == counts.tolist()
    assert histogram.edges == pytest.approx(edges.tolist())


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (torch.zeros(5, dtype=torch.bfloat16), 5),
        (torch.full((2, 2), 1e30), 4),
        (torch.tensor([-3e38, 3e38]), 2),
        (torch.tensor([True, False, True]), 3),
        (torch.nn.Parameter(torch.tensor(1 + 2j)), 1),
        (torch.tensor([math.nan]), 0),
        (torch.empty(0), 0),
    ],
)
def test_a_histogram_of_awkward_values(values, count):
    histogram = fstep.Histogram(values)
    assert sum(histogram.counts) == count
    assert np.isfinite(histogram.edges).all()
    assert (np.diff(histogram.edges) > 0).all()


def test_every_layout_of_an_image_gives_the_same_pixels():
    import PIL.Image

    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    tensor = torch.from_numpy(pixels)
    for source in (
        pixels,
        pixels / 255,
        tensor.permute(2, 0, 1) / 255,
        PIL.Image.fromarray(pixels),
    ):
        np.testing.assert_array_equal(fstep.Image(source).pixels, pixels)
    grey = fstep.Image(torch.tensor([[-1, 0.5, 2, math.nan]])).pixels
    assert grey.tolist() == [[[level] * 3 for level in (0, 128, 255, 0)]]


def test_a_figure_is_logged_as_an_image():
    from matplotlib.figure import Figure

    (logger := Recorder()).log({"plot": Figure(figsize=(2, 1), dpi=10, facecolor="red")}, step=1)
    assert logger.rows[0][1]["plot"].pixels.tolist() == [[[255, 0, 0, 255]] * 20] * 10


def test_bad_media_is_named():
    with pytest.raises(ValueError, match=r"not \[2, 3, 8, 8\]"):
        fstep.Image(torch.ones(2, 3, 8, 8))
    with pytest.raises(TypeError, match=r"tree\.map"):
        fstep.Histogram({"w": torch.ones(2)})
    with pytest.raises(ValueError, match="bins"):
        fstep.Histogram(torch.ones(2), bins=0)
