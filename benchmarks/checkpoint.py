"""How long a save blocks the loop, beside `torch.save` and `async_save`, and what memory it takes.

python -m benchmarks.checkpoint [--megabytes 1000] [--rounds 5] [--directory DIR]
python -m benchmarks.checkpoint --parameters 1000   # many small ones: a whole save, and a restore
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp

import fstep

LAYERS = 24


def make_state(megabytes):
    """Weights, two moments and an average, all random, so that no page is still unmapped."""
    width = max(1, round((megabytes * 1e6 / (4 * 4 * LAYERS)) ** 0.5))
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    transform = fstep.chain(fstep.adamw(), fstep.ema())
    state = fstep.make_step(model, lambda model, x: model(x).sum(), transform).init()
    return fstep.tree.map(lambda leaf: leaf.uniform_() if leaf.ndim else leaf, state)


def time_save(start):
    """`start` begins a save and returns what waits for it. Seconds blocked, and until its end."""
    os.sync()  # One contender's unwritten pages must not slow the next.
    began = time.perf_counter()
    wait = start()
    blocked = time.perf_counter() - began
    wait()
    return blocked, time.perf_counter() - began


def peak_growth(function):
    """The most that resident memory grows while `function` runs, in bytes."""
    process, thread = psutil.Process(), threading.Thread(target=function)
    before = peak = process.memory_info().rss
    thread.start()
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.002)
    return peak - before


def run(state, rounds, root):
    paths = ("/".join(map(str, path)) for path in fstep.tree.paths(state))
    tensors = dict(zip(paths, fstep.tree.leaves(state), strict=True))
    size = sum(tensor.nbytes for tensor in tensors.values())
    checkpoints = fstep.Checkpointer(root / "fstep", keep=1)

    def with_fstep():
        nonlocal state
        state = state.replace(step=state.step + 1)
        checkpoints.save(state)
        return checkpoints.wait

    def with_torch():
        torch.save(tensors, root / "others" / "state.pt")
        return lambda: None

    def with_dcp():
        return dcp.async_save(tensors, checkpoint_id=root / "others" / "dcp", no_dist=True).result

    def twice():
        with_fstep()
        with_fstep()
        checkpoints.close()

    with fstep.Checkpointer(root / "warm-up") as small:
        small.save(make_state(0))
    copies = peak_growth(twice) / size

    contenders = {
        "torch.save": with_torch,
        "async_save": with_dcp,
        "fstep, first save without resume": with_fstep,
        "fstep, later saves": with_fstep,
    }
    times = defaultdict(list)
    for _ in range(rounds):
        (root / "others").mkdir()
        for name, start in contenders.items():
            times[name].append(time_save(start))
        checkpoints.close()
        with fstep.Checkpointer(root / "others" / "resumed") as resumed:
            resumed.resume(state)
            time.sleep(5)  # The steps before a run's first save.
            own = time_save(lambda: resumed.save(state) or resumed.wait)
        times["fstep, first save after resume"].append(own)
        shutil.rmtree(root / "others")

    def ratio(name, other):
        pairs = zip(times[name], times[other], strict=True)
        return statistics.median(own[0] / theirs[0] for own, theirs in pairs)

    print(f"{size / 1e6:,.0f} MB in {len(tensors)} leaves; medians of {rounds} rounds\n")
    print("| | blocked, ms | of torch.save | of async_save | until finished, ms |")
    print("| --- | --- | --- | --- | --- |")
    for name, own in times.items():
        blocked, finished = (1000 * statistics.median(column) for column in zip(*own, strict=True))
        ratios = f"{ratio(name, 'torch.save'):.2f} | {ratio(name, 'async_save'):.2f}"
        print(f"| {name} | {blocked:.0f} | {ratios} | {finished:.0f} |")
    print(
        "\ntorch.save is finished once the page cache has its data; the others wait for the disk."
    )
    print(f"Peak extra memory over two fstep saves in a row: {copies:.2f} copies of the state.")


def run_small(parameters, rounds, root):
    """Each parameter has 128 values, two moments, an average and a count."""
    model = {f"layer_{number}": torch.randn(128) for number in range(parameters)}
    transform = fstep.chain(fstep.adamw(), fstep.ema())
    state = fstep.make_step(model, lambda model, _: sum(model.values()).sum(), transform).init()
    times = defaultdict(list)
    with fstep.Checkpointer(root) as checkpoints:
        for step in range(3 + rounds):  # From the fourth on, a save also deletes an old one.
            state = state.replace(step=step)
            began = time.perf_counter()
            checkpoints.save(state)
            returned = time.perf_counter()
            checkpoints.wait()
            saved = time.perf_counter()
            fstep.Checkpointer(root).resume(state)
            times["save, blocked"].append(returned - began)
            times["save, until finished"].append(saved - began)
            times["resume"].append(time.perf_counter() - saved)
    leaves = fstep.tree.leaves(state)
    size = sum(leaf.nbytes for leaf in leaves)
    print(f"{size / 1e6:.1f} MB in {len(leaves):,} leaves; medians of {rounds} rounds\n")
    print("| | ms |\n| --- | --- |")
    for name, own in times.items():
        print(f"| {name} | {1000 * statistics.median(own[3:]):.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--parameters", type=int, help="time so many small parameters instead")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", help="a folder on the disk to measure")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory(dir=options.directory) as root:
        if options.parameters:
            run_small(options.parameters, options.rounds, Path(root))
        else:
            run(make_state(options.megabytes), options.rounds, Path(root))


if __name__ == "__main__":
    main()
