"""Plan the step of an 8-billion-parameter Llama on many ranks: `python -m benchmarks.plan`.

The real step is traced for rank 0, on fake tensors and in torch's fake process group. Nothing is
run, so it needs no GPU and little memory. The weights are fp32, with bf16 autocast, checkpointed
layers, a clip, AdamW and an EMA. With few `--tokens`, the peak is that before activations.
"""

import argparse
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import fstep
from benchmarks.loops import make_step
from fstep.compiler.memory.api import PlannedPeak, planned_peak
from fstep.distributed.sharding import local_part, with_local_part

LLAMA_8B = {
    **{"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
}
COLUMNS = "mesh", "state, GB", "peak, GB", "sent in a step, GB"


def llama(layers: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **LLAMA_8B))


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def plan(step: Any, batch: Any, shape: tuple[int, ...]) -> PlannedPeak:
    """The plan of a step whose model is on the meta device, split over such a mesh."""
    dist.init_process_group("fake", rank=0, world_size=math.prod(shape), store=FakeStore())
    try:
        meshed = step.replace(mesh=dist.init_device_mesh("cpu", shape), shard="params")
        with fstep.alone():  # There is nobody to compare the step with.
            outline = meshed.init(state=step.init())
        mode = FakeTensorMode()

        def fake(leaf: Tensor) -> Tensor:
            part = local_part(leaf)
            with mode:
                part = torch.empty_strided(part.shape, part.stride(), dtype=part.dtype)
            return with_local_part(leaf, part)

        return planned_peak(meshed, fstep.tree.map(fake, outline), batch, donate=True)
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("meshes", nargs="*", default=["8", "64", "512"], help="shards, or replicas x shards: 64x8")
    add("--tokens", type=int, default=8, help="of each rank")
    add("--layers", type=int, default=32)
    options = parser.parse_args()
    model = llama(options.layers)
    step = make_step(model, loss_fn=loss_fn, precision="bf16", remat="model.layers.*")
    size = sum(p.numel() for p in model.parameters())
    print(
        f"Planned, and not run: {size / 1e9:.2f} billion parameters, {options.tokens} tokens a rank"
    )
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|", flush=True)
    for mesh in options.meshes:
        tokens = torch.zeros(1, options.tokens, dtype=torch.int64)
        peak = plan(step, tokens, tuple(map(int, mesh.split("x"))))
        cells = [f"{figure / 1e9:.1f}" for figure in (peak.inputs, peak.total, peak.sent)]
        print(f"| {mesh} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
