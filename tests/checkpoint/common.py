"""A small run, and ways to compare and to damage what it saves."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

import fstep

ROOT = Path(__file__).parents[2]


def make_model(classes=2, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = {"base": nn.Linear(3, 4), "norm": nn.BatchNorm1d(4), "drop": nn.Dropout(0.3)}
        model = nn.Sequential()
        for name, layer in {**layers, "head": nn.Linear(4, classes)}.items():
            model.add_module(name, layer)
    model.base.requires_grad_(False)
    return model


def make_step(model):
    schedule = fstep.warmup_cosine(fstep.hyper("lr", 0.1), warmup_steps=2, total_steps=20)
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.adamw(schedule), fstep.ema(0.9))
    return fstep.make_step(model, lambda model, x: model(x).square().mean(), transform)


def train(step, state, until):
    while int(state.step) < until:
        batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(int(state.step)))
        state, _ = step(state, batch)
    return state


def tiny(step, value=None, size=4):
    """A state that is cheap to save, and whose weights say which step it is."""
    weights = torch.full((size,), float(step if value is None else value))
    state = fstep.make_step({"w": weights}, lambda model, _: model["w"].sum(), fstep.sgd()).init()
    return state.replace(step=step)


def save_all(checkpoints, steps):
    for step in steps:
        checkpoints.save(tiny(step), extra=step)
    checkpoints.wait()


def bits(tensor):
    flat = tensor.cpu().resolve_conj().resolve_neg().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    assert fstep.tree.paths(found) == fstep.tree.paths(expected)
    leaves = zip(*map(fstep.tree.leaves, (found, expected)), strict=True)
    for path, (a, b) in zip(fstep.tree.paths(found), leaves, strict=True):
        assert (a.dtype, a.shape, bits(a)) == (b.dtype, b.shape, bits(b)), path


def folder(directory, step):
    return Path(directory) / f"step_{step:08}"


def names(directory):
    return sorted(path.name for path in Path(directory).iterdir() if path.name != ".fstep.lock")


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flip(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)


def damage(checkpoint):
    """Flip one bit of the arrays."""
    flip(max(checkpoint.glob("shard_0/state/ocdbt*/d/*"), key=lambda path: path.stat().st_size))


def start(code, *arguments):
    """Run a script in a new Python, with `tiny` imported."""
    preamble = "import os, sys, torch, fstep\nfrom tests.checkpoint.common import tiny\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(code), *map(str, arguments)]
    env = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes)


def run(code, *arguments, status=0):
    with start(code, *arguments) as process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == status, err
    return out, err
