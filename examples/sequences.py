"""A GRU puts the spaces and capitals back into Python's manual. It gets 98% of the gaps right.

    python examples/sequences.py [--time-major]
    tensorboard --logdir runs/sequences

Lines are padded and come with their lengths. Two losses are differentiated, and a third drives
the rate. A NaN in any of them ends the run by name, while infinite gradients are only zeroed.
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import fstep

PADDING, WIDTH = -1, 96


class Restorer(nn.Module):
    """For each letter, whether a space follows it and whether it is a capital."""

    def __init__(self, *, batch_first: bool) -> None:
        super().__init__()
        self.letters = nn.Embedding(128, 32)
        self.gru = nn.GRU(32, WIDTH, bidirectional=True, batch_first=batch_first)
        self.head = nn.Linear(2 * WIDTH, 2)

    def forward(self, letters: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        batch_first = self.gru.batch_first
        packed = pack_padded_sequence(self.letters(letters), lengths, batch_first, False)
        return self.head(pad_packed_sequence(self.gru(packed)[0], batch_first)[0]).unbind(-1)


def loss_fn(model: Restorer, batch: dict[str, Any]) -> Any:
    spaces, capitals = model(batch["letters"], batch["lengths"])
    is_real = batch["spaces"] != PADDING

    def by_letter(logits: Tensor, targets: Tensor) -> fstep.Mean:
        losses = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        return fstep.Mean(total=losses.where(is_real, 0).sum(), count=is_real.sum())

    differentiated = {
        "spaces": by_letter(spaces, batch["spaces"]),
        "capitals": by_letter(capitals, batch["capitals"]),
    }
    # These are only reported. A name that is in both dicts is an error.
    watched = {
        "loss/brier": fstep.metrics.l2_error(spaces.sigmoid(), batch["spaces"], mask=is_real),
        "accuracy": fstep.metrics.binary_accuracy(spaces, batch["spaces"], mask=is_real),
    }
    return differentiated, watched


def make_transform() -> fstep.Transform:
    optimizer = fstep.adam(fstep.hyper("lr", 1e-2))
    return fstep.chain(
        fstep.zero_nonfinite(keep_nan=True),
        fstep.skip_nonfinite(metrics="loss/*"),
        fstep.clip_by_global_norm(1.0),
        fstep.clip_by_value(0.1),
        fstep.reduce_on_plateau(optimizer, metric="loss/brier", every=25, patience=2, factor=0.5),
        fstep.ema(0.98, warmup=True),
    )


def lines() -> list[str]:
    """Topics quote each other, so each line is taken once."""
    every = (" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())
    return [x for x in dict.fromkeys(every) if x.isascii() and x.count(" ") > 2 and len(x) < 80]


def collate(examples: list[str], *, batch_first: bool) -> dict[str, Any]:
    rows = [
        [(ord(c.lower()), line[i + 1 : i + 2] == " ", c.isupper()) for i, c in kept]
        for line in examples
        if (kept := [(i, c) for i, c in enumerate(line) if c != " "])
    ]
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first, PADDING)
    letters, spaces, capitals = padded.unbind(-1)
    lengths = [
        len(row) for row in rows
    ]  # As a list they stay on the host, where packing needs them.
    return {
        "letters": letters.clamp_min(0),
        "spaces": spaces,
        "capitals": capitals,
        "lengths": lengths,
    }


def count_lines(batch: dict[str, Any]) -> int:
    return len(batch["lengths"])


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--time-major", action="store_true")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--out", type=Path, default=Path("runs/sequences"))
    options = parser.parse_args(arguments)

    device, batch_first = "cuda" if torch.cuda.is_available() else "cpu", not options.time_major
    text, collate_fn = lines(), partial(collate, batch_first=batch_first)
    training = [line for index, line in enumerate(text) if index % 10]
    loader = fstep.StepLoader(training, 32, collate_fn=collate_fn, num_workers=1)
    validation = fstep.StepLoader(text[::10], 128, shuffle=False, collate_fn=collate_fn)

    torch.manual_seed(0)
    model = Restorer(batch_first=batch_first).to(device)
    train_step = fstep.make_step(model, loss_fn, make_transform(), examples=count_lines)
    if not options.eager:
        train_step = fstep.compile(train_step, donate=True, dynamic=True)
    eval_step = fstep.make_eval_step(model, loss_fn, weights="ema", examples=count_lines)

    def validate(state: fstep.TrainState) -> dict[str, float]:
        batches = fstep.prefetch(validation, device)
        return fstep.evaluate(eval_step, state, batches, nonfinite="raise")

    state = fstep.fit(
        train_step,
        train_step.init(),
        fstep.prefetch(loader, device),
        steps=options.steps,
        loggers=[
            fstep.ConsoleLogger(options.out / "log.txt"),
            fstep.TensorBoardLogger(options.out),
        ],
        log_every=100,
        evaluate=validate,
        evaluate_every=200,
        max_skip_streak=1,
    )
    return validate(state)


if __name__ == "__main__":
    main()
