"""A model too large for any one process trains on four, is killed, and resumes to the same bits.

    python -m benchmarks.memory_limit

Each rank may allocate only 1.8 times the size of the weights, beyond what it holds after a run
with a tiny model. That is less than the weights and their gradients. Linux enforces it, with
RLIMIT_DATA. As a control, the same ranks must run out of memory without sharding.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

import fstep

RANKS, STEPS, KILLED_AT, ALLOWANCE = 4, 3, 2, 1.8
OUT_OF_MEMORY = 3  # An exit code.


def make_model(layers: int, width: int) -> nn.Module:
    blocks = (
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
        for _ in range(layers)
    )
    return nn.Sequential(*blocks)


def loss_fn(model: nn.Module, x: Tensor) -> Tensor:
    return (model(x) - x).square().mean()


def train(
    model: nn.Module, weights: Any, run: Path, mesh: Any, *, is_killed: bool = False
) -> fstep.TrainState:
    transform = fstep.quantize_state(fstep.adamw())
    step = fstep.make_step(model, loss_fn, transform, mesh=mesh, shard="params")
    with fstep.Checkpointer(run) as checkpoints:
        state = checkpoints.resume(step.init(weights=weights))
        (run.parent / f"{run.name}-began-at").write_text(str(int(state.step)))
        for n in range(int(state.step), STEPS):
            state, _ = step(state, batch_of(model, n))
            if n + 1 == KILLED_AT and is_killed and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if n + 2 == KILLED_AT:
                checkpoints.save(state)
                checkpoints.wait()
    return state


def batch_of(model: Any, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step * RANKS + dist.get_rank())
    return torch.randn(4, model[0][1].in_features, generator=generator)


def on_rank(rank: int, folder: Path, launch: str, layers: int, width: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/{launch}.store", rank=rank, world_size=RANKS)
    mesh, tiny = dist.init_device_mesh("cpu", (RANKS,)), make_model(2, 64)
    torch.manual_seed(0)
    train(tiny, make_model(2, 64).state_dict(), folder / f"{launch}-tiny", mesh)  # Threads start.
    with torch.device("meta"):
        model = make_model(layers, width)
    allowed = int(ALLOWANCE * sum(p.nbytes for p in model.parameters()))
    limit = psutil.Process().memory_info().data + allowed
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    if launch == "control":
        step = fstep.make_step(model, loss_fn, fstep.sgd(), mesh=mesh)
        try:
            step(step.init(weights=folder / "weights"), batch_of(model, 0))
        except RuntimeError as error:
            os._exit(OUT_OF_MEMORY if "allocate memory" in str(error) else 1)
        return
    run = folder / ("undisturbed" if launch == "undisturbed" else "disturbed")
    if launch == "killed":
        with contextlib.suppress(fstep.RankError):
            train(model, folder / "weights", run, mesh, is_killed=True)
        os._exit(0)
    state = train(model, folder / "weights", run, mesh)
    digest = hashlib.sha256()
    for leaf in fstep.tree.leaves(state):
        local = leaf.to_local() if hasattr(leaf, "to_local") else leaf
        if not local.isfinite().all():
            raise FloatingPointError("The run has diverged.")
        digest.update(local.numpy().tobytes())
    (folder / f"{launch}-{rank}").write_text(digest.hexdigest())
    dist.destroy_process_group()


def launch(name: str, folder: Path, *sizes: int) -> list[int | None]:
    """The ranks' exit codes. As under torchrun, the first that fails ends the others."""
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=on_rank, args=(n, folder, name, *sizes)) for n in range(RANKS)]
    for process in ranks:
        process.start()
    while (alive := [x for x in ranks if x.is_alive()]) and not any(x.exitcode for x in ranks):
        multiprocessing.connection.wait([process.sentinel for process in alive])
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
        process.join()
    return codes


def require(condition: bool, claim: str) -> None:
    print(f"{'yes' if condition else 'NO '}  {claim}", flush=True)
    if not condition:
        raise SystemExit(1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args(arguments)
    sizes = options.layers, options.width
    # glibc would keep freed memory, and an arena and 8 MB of stack for each thread. All of that
    # counts against the limit.
    resource.setrlimit(resource.RLIMIT_STACK, (2**21, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="65536", GLOO_SOCKET_IFNAME="lo")
    multiprocessing.set_forkserver_preload(
        ["fstep", "torch.distributed.tensor", "orbax.checkpoint.v1", "torch._dynamo"]
    )
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), make_model(*sizes)
        size = sum(p.nbytes for p in model.parameters()) / 1e6
        print(
            f"Weights and gradients: {2 * size:.0f} MB. Each rank may use {ALLOWANCE * size:.0f}."
        )
        state = fstep.make_step(model, loss_fn, fstep.sgd()).init(donate=True)
        fstep.save_safetensors(model, state, folder / "weights")
        del state
        require(OUT_OF_MEMORY in launch("control", folder, *sizes), "unsharded, even SGD runs out")
        require(not any(launch("undisturbed", folder, *sizes)), "sharded, AdamW in 8 bits trains")
        require(launch("killed", folder, *sizes)[1] == -signal.SIGKILL, "a second run is killed")
        require(not any(launch("resumed", folder, *sizes)), "it runs again, to its end")
        began = int((folder / "disturbed-began-at").read_text())
        require(began == KILLED_AT - 1, f"it has gone on from its checkpoint of step {began}")
        ends = [
            [(folder / f"{run}-{rank}").read_text() for rank in range(RANKS)]
            for run in ("undisturbed", "resumed")
        ]
        require(ends[0] == ends[1], "both end on the same bits")


if __name__ == "__main__":
    main()
