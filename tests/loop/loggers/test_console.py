import io
import re
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

import fstep
from fstep.loop.loggers import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, strftime=time.strftime)
    monkeypatch.setattr(console, "time", clock)
    return clock


def train(logger, clock, steps):
    """Half a second and 64 examples a step, with a row every ten."""
    with logger:
        for step in steps:
            clock.now += 0.5
            logger.progress(step, total=1000)
            if step % 10 == 0:
                row = {"loss": 0.123456, "examples": 640.0, "data_time": 0.125, "step_time": 0.375}
                logger.log(row, step=step)


def test_a_pipe_gets_whole_lines_with_speed_time_left_and_memory(clock):
    train(fstep.ConsoleLogger(stream=(pipe := io.StringIO())), clock, range(1, 21))
    _, line = pipe.getvalue().splitlines()
    text, memory = re.fullmatch(r"(.*), CPU (\S+) GiB(?:, GPU .*)?", line).groups()
    assert text == (
        "step 20/1000 | loss 0.1235 | ETA 0:08:10, 128 examples/s, data 125 ms, step 375 ms"
    )
    assert float(memory) == pytest.approx(psutil.Process().memory_info().rss / 2**30, abs=0.1)


def test_a_resumed_run_counts_only_its_own_steps(clock):
    train(fstep.ConsoleLogger(stream=(pipe := io.StringIO())), clock, range(908, 921))
    first, second = pipe.getvalue().splitlines()
    assert "examples/s" not in first
    assert "ETA 0:00:40, 128 examples/s" in second


def test_a_terminal_gets_a_bar_that_stays_out_of_the_file(clock, tmp_path):
    path = tmp_path / "logs" / "train.log"
    train(fstep.ConsoleLogger(path, stream=(terminal := Terminal())), clock, range(1, 16))
    bars = [part for part in terminal.getvalue().split("\r") if "%|" in part]
    assert re.search(r"15/1000 \[.*<.*128 examples/s, data 125 ms, step 375 ms, CPU", bars[-1])
    [line] = path.read_text().splitlines()
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d step 10/1000 \| loss 0.1235", line)


def test_the_file_is_appended_to_and_current(tmp_path, capsys):
    for step in (1, 2):
        with fstep.ConsoleLogger(path := tmp_path / "train.log") as logger:
            logger.log({"loss": 1.0, "weights": fstep.Histogram([1.0])}, step=step)
            assert len(path.read_text().splitlines()) == step
    assert capsys.readouterr().err.startswith("step 1 | loss 1 | CPU")


def test_text_cannot_break_the_line_or_command_the_terminal():
    with fstep.ConsoleLogger(stream=(pipe := io.StringIO())) as logger:
        logger.log({"a\x1b[2J\n": "b\r\n\x07", "größe": 1}, step=1)
    assert pipe.getvalue().startswith(r"step 1 | a\x1b[2J\n 'b\r\n\x07'  größe 1 |")


def test_a_closed_pipe_costs_no_line_of_the_file(tmp_path):
    (pipe := io.StringIO()).close()
    with fstep.ConsoleLogger(path := tmp_path / "train.log", stream=pipe) as logger:
        with pytest.warns(RuntimeWarning, match="could not show progress"):
            logger.progress(1)
        with pytest.warns(RuntimeWarning, match="could not print"):
            logger.log({"loss": 1.0}, step=1)
    assert "loss 1" in path.read_text()


@pytest.mark.gpu
def test_gpu_memory():
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    with fstep.ConsoleLogger(stream=(pipe := io.StringIO())) as logger:
        logger.log({"loss": 1.0}, step=1)
    assert float(re.search(r"GPU (\S+) GiB", pipe.getvalue())[1]) >= 0.25
