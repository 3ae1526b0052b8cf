import argparse
import math
import re

import pytest
import torch

from fstep.demo import __main__ as demo, text


def run(capsys, **options):
    demo.main(argparse.Namespace(**{"text": None, "checkpoint": None, "wandb": False} | options))
    return capsys.readouterr().out


def test_it_beats_a_bigram_model_and_resumes(capsys, tmp_path, without_inductor):
    printed = run(capsys, steps=150, checkpoint=tmp_path)
    ours, bigram = map(float, re.findall(r": (\d\.\d{3})", printed)[-2:])
    assert "Compiling" in printed
    assert ours < bigram
    again = run(capsys, steps=150, checkpoint=tmp_path)
    assert "from step 150 to 150" in again
    assert again.splitlines()[-2:] == printed.splitlines()[-2:]


def test_the_bigram_baseline():
    cycle, coin = torch.arange(9000) % 3, torch.randint(2, (9000,))
    assert text.bigram_loss(cycle, cycle[None, :99]) == pytest.approx(0, abs=1e-3)
    assert text.bigram_loss(coin, coin[None]) == pytest.approx(math.log(2), abs=1e-2)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "is empty"), (b"a" * 99, "too short")]
)
def test_a_file_that_will_not_do_gets_one_line(tmp_path, content, message):
    path = tmp_path / "book.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^.*book\.txt.*{message}.*$"):
        demo.main(argparse.Namespace(text=path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_text(tmp_path, encoding):
    (tmp_path / "book.txt").write_text("naïve " * 1000, encoding)
    assert bytes(text.read_text(tmp_path / "book.txt").tolist()) == ("naïve " * 1000).encode()


def test_a_sample_cannot_steer_the_terminal():
    assert text.printable(torch.tensor(list(b"a\x1b[2J\n"))) == "a?[2J\n"
