"""A script for torchrun, of which rank 1 is killed in the middle of its first try's second save."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fstep
from fstep.checkpoint import orbax_io
from tests.loop.common import Augmented, make_step


def main(directory):
    mesh, restarts = init_device_mesh("cpu", (2,)), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    step, write, saves = make_step(mesh=mesh, shard="params"), orbax_io.write, []

    def write_or_die(*arguments):
        write(*arguments)
        saves.append(arguments)
        if (restarts, dist.get_rank(), len(saves)) == (0, 1, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    orbax_io.write = write_or_die
    resumed = fstep.Checkpointer(directory / "killed").steps()
    for name in ("killed", "whole"):
        loader, checkpoints = fstep.StepLoader(Augmented(), 4), fstep.Checkpointer(directory / name)
        fstep.fit(step, step.init(), loader, steps=10, checkpoints=checkpoints, save_every=3)
    if dist.get_rank() == 0:
        outcome = {"restarts": restarts, "resumed": resumed[-1]}
        (directory / "outcome.json").write_text(json.dumps(outcome))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
