"""The demo's data, and the baseline that it must beat."""

import sys
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from fstep.demo.model import BYTES

SHORTEST = 5_000
_BLOCK, _BLOCKS_PER_HELD_OUT = 500, 10


def read_text(path: Path | None) -> Tensor:
    """The bytes of a file, or of Python's manual. A file that will not do ends the program."""
    if path is None:
        from pydoc_data.topics import topics

        # Topics quote each other, and a repeated paragraph would leak into the validation set.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        data = "\n\n".join(dict.fromkeys(paragraphs)).encode()
    else:
        try:
            data = _as_utf8(path.read_bytes())
        except OSError as error:
            raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
        if len(data) < SHORTEST:
            size = f"is too short, at {len(data):,} bytes" if data else "is empty"
            raise SystemExit(f"{path} {size}. The demo needs at least {SHORTEST:,} bytes of text.")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def split(text: Tensor) -> tuple[Tensor, Tensor]:
    """Training and validation text. The last 500 bytes of every 5,000 are held out."""
    blocks = text.split(_BLOCK)
    held_out = [(i + 1) % _BLOCKS_PER_HELD_OUT == 0 for i in range(len(blocks))]
    train = [block for block, is_held in zip(blocks, held_out, strict=True) if not is_held]
    return torch.cat(train), torch.cat(blocks[_BLOCKS_PER_HELD_OUT - 1 :: _BLOCKS_PER_HELD_OUT])


def random_windows(text: Tensor, *, rows: int, context: int, seed: int) -> Tensor:
    """Rows of `context + 1` bytes. They depend on the seed alone, so a run can resume."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - context, (rows, 1), generator=generator)
    return text[starts + torch.arange(context + 1)].long()


def all_windows(text: Tensor, *, context: int, most: int = 512) -> Tensor:
    """Rows that follow each other through the text, thinned out evenly if there are too many."""
    windows = text.unfold(0, context + 1, context)
    return windows[:: -(-len(windows) // most)].long()


def bigram_loss(train: Tensor, windows: Tensor) -> float:
    """The loss on `windows` of guessing each byte from the one before, at the best smoothing."""
    pairs = train[:-1].long() * BYTES + train[1:]
    counts = pairs.bincount(minlength=BYTES**2).view(BYTES, BYTES)

    def loss(smoothing: float) -> float:
        odds = (counts + smoothing) / (counts + smoothing).sum(1, keepdim=True)
        return -odds[windows[:, :-1], windows[:, 1:]].log().mean().item()

    return min(map(loss, (1.0, 0.1, 0.01, 0.001)))


def printable(tokens: Tensor) -> str:
    """Sampled bytes as text that a terminal can show, and that cannot steer it."""
    encoding = sys.stdout.encoding or "utf-8"
    text = bytes(tokens.cpu().byte().tolist()).decode(errors="replace")
    text = text.encode(encoding, errors="replace").decode(encoding)
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text.replace("\r", ""))


def _as_utf8(data: bytes) -> bytes:
    """Windows saves "Unicode" text as UTF-16, in which every other byte would be 0."""
    text, encoding = import_module("webencodings").decode(data, "latin1")
    return text.encode() if encoding.name.startswith("utf") else data
