"""The workloads that are large enough to be worth splitting among ranks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.workloads import BATCHES, Logits, Workload

WIDTH, HIDDEN, CLASSES = 1024, 2048, 10


class Adapted(nn.Module):
    """A frozen linear layer with a trained one of low rank beside it, as in LoRA."""

    def __init__(self, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mlp_blocks(layer: Callable[[int, int], nn.Module], rows: int = 32) -> Workload:
    """Eight blocks of 17 MB each."""
    blocks = [Residual(layer(WIDTH, HIDDEN), nn.GELU(), layer(HIDDEN, WIDTH)) for _ in range(8)]
    batches = [(torch.randn(rows, WIDTH), torch.randint(CLASSES, (rows,))) for _ in range(BATCHES)]
    return Workload(nn.Sequential(*blocks, nn.Linear(WIDTH, CLASSES)), batches, lr=1e-4)


def llama() -> Workload:
    """Twelve blocks, and 11 million parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=2048, num_hidden_layers=12, use_cache=False, **sizes)
    draw = partial(torch.randint, config.vocab_size, (2, 64))
    return Workload(Logits(LlamaForCausalLM(config)), [(draw(), draw()) for _ in range(BATCHES)])


WORKLOADS = workloads.WORKLOADS | {
    "large": partial(workloads.mlp, *[2048] * 17, 10),
    "blocks": partial(mlp_blocks, nn.Linear),
    "blocks-256": partial(mlp_blocks, nn.Linear, 256),  # It computes for as long as it sends.
    "adapters": partial(mlp_blocks, Adapted),
    "llama-12": llama,
}
