import io
import math
import sys

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fstep


def read(directory):
    return EventAccumulator(str(directory)).Reload()


def losses(directory):
    return [(event.step, event.value) for event in read(directory).Scalars("loss")]


def test_tensorboard_reads_every_kind_of_value_before_close(tmp_path):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    with fstep.TensorBoardLogger(tmp_path / "run") as logger:
        weights = {"w": torch.tensor([0.0, 0.5, 3.0, 4.0, 4.0])}
        histograms = fstep.tree.map(lambda w: fstep.Histogram(w, bins=2), weights)
        logger.log({"loss": 0.5, "params": histograms, "sample": fstep.Image(pixels)}, step=3)
        logger.log({"loss": math.inf, "n": 2, "flag": True}, step=4)
        events = read(tmp_path / "run")
    assert losses(tmp_path / "run") == [(3, 0.5), (4, math.inf)]
    assert (events.Scalars("n")[0].value, events.Scalars("flag")[0].value) == (2, 1)
    histogram = events.Histograms("params/w")[0].histogram_value
    assert (histogram.min, histogram.bucket_limit, histogram.bucket) == (0, [2, 4], [2, 3])
    [image] = events.Images("sample")
    assert (image.step, image.height, image.width) == (3, 4, 5)
    np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(image.encoded_image_string)), pixels)


@pytest.mark.filterwarnings("ignore:html5lib's sanitizer is deprecated")
def test_text_stays_text(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    with fstep.TensorBoardLogger(tmp_path) as logger:
        logger.log({"sample": "<b>x</b>\n```\n# title ![](a.png)"}, step=1)
    events = read(tmp_path)
    assert list(events.PluginTagToContent("text")) == ["sample"]
    html = markdown_to_safe_html(events.Tensors("sample")[0].tensor_proto.string_val[0])
    assert html == "<pre><code>&lt;b&gt;x&lt;/b&gt;\n```\n# title ![](a.png)\n</code></pre>"


def test_a_resumed_run_adds_to_the_folder(tmp_path):
    for step in (1, 2, 3):
        with fstep.TensorBoardLogger(tmp_path) as logger:
            logger.log({"loss": float(step)}, step=step)
    assert losses(tmp_path) == [(1, 1.0), (2, 2.0), (3, 3.0)]


def test_rows_after_a_full_disk_are_readable(tmp_path, full_disk):
    with fstep.TensorBoardLogger(tmp_path) as logger:
        logger.log({"loss": 1.0}, step=1)
        [file] = tmp_path.iterdir()
        with pytest.warns(RuntimeWarning, match="OSError"), full_disk(file.stat().st_size + 20):
            logger.log({"loss": 2.0}, step=2)
        logger.log({"loss": 3.0}, step=3)
    assert losses(tmp_path) == [(1, 1.0), (3, 3.0)]


def test_what_cannot_work_is_refused_before_the_run(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="local folder"):
        fstep.TensorBoardLogger("gs://bucket/run")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboard"):
        fstep.TensorBoardLogger(tmp_path)
