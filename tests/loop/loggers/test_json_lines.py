import json
import math

import pytest
import torch

import fstep


def rows(path):
    text = path.read_text()
    assert text.endswith("\n")
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def log(path, step, **values):
    with fstep.JsonLinesLogger(path) as logger:
        logger.log(values, step=step)


def test_a_row_is_strict_json_and_in_the_file_at_once(tmp_path):
    text = 'a "line"\nbreak \u2028 \ud800 é'
    with fstep.JsonLinesLogger(path := tmp_path / "new" / "metrics.jsonl") as logger:
        numbers = {"a": 0.1 + 0.2, "b": math.nan, "c": math.inf, "d": torch.tensor(-math.inf)}
        logger.log({**numbers, text: text, "step": 0, "h": fstep.Histogram([1])}, step=7)
        [row] = rows(path)
    assert row.pop("time") == pytest.approx(path.stat().st_mtime, abs=60)
    assert row == {
        "step": 7, "a": 0.1 + 0.2, "b": "NaN", "c": "Infinity", "d": "-Infinity", text: text
    }  # fmt: skip


def test_a_kill_at_any_byte_costs_only_that_row(tmp_path):
    log(path := tmp_path / "metrics.jsonl", 1, loss=1.0)
    log(path, 2, loss=2.0, note="} {")
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        log(path, 3)
        complete = whole[: size + 1].count(b"\n")
        assert [row["step"] for row in rows(path)] == [*[1, 2][:complete], 3]


@pytest.mark.parametrize("tail", [b'{"step": 2, "note": "' + b"x" * 20_000, b'{"st\0\0', b"\0" * 9])
def test_a_torn_end_is_mended_even_if_nothing_more_is_logged(tmp_path, tail):
    log(path := tmp_path / "metrics.jsonl", 1)
    path.write_bytes(path.read_bytes() + tail)
    fstep.JsonLinesLogger(path).close()
    assert [row["step"] for row in rows(path)] == [1]


def test_a_line_that_is_not_ours_is_never_cut(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my only copy")
    log(path, 1)
    assert path.read_text().splitlines()[0] == "my only copy"


def test_a_full_disk_warns_and_leaves_no_half_row(tmp_path, full_disk):
    with fstep.JsonLinesLogger(path := tmp_path / "metrics.jsonl") as logger:
        logger.log({"loss": 1.0}, step=1)
        with pytest.warns(RuntimeWarning, match="OSError"), full_disk(path.stat().st_size + 20):
            logger.log({"loss": 2.0}, step=2)
        assert len(rows(path)) == 1
        logger.log({"loss": 3.0}, step=3)
    assert [row["loss"] for row in rows(path)] == [1.0, 3.0]


def test_a_path_that_cannot_be_written_warns(tmp_path):
    with pytest.warns(RuntimeWarning, match=f"JsonLinesLogger could not write.*{tmp_path.name}"):
        log(tmp_path, 1, loss=1.0)
