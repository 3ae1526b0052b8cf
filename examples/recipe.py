"""nanoGPT's recipe for a character model on a CPU, as a plain torch loop and with fstep.

    python examples/recipe.py

Both start from the same weights and take the same batches of Python's manual. Their loss curves
are drawn on top of each other, with the time that each took, compiling included.
"""

import argparse
import copy
import functools
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import fstep

# The figures are those that github.com/karpathy/nanoGPT gives for `shakespeare_char` on a CPU.
LAYERS, HEADS, WIDTH, CONTEXT, ROWS = 4, 4, 128, 64, 12
PEAK, FINAL, BETAS, WEIGHT_DECAY, MAX_NORM = 1e-3, 1e-4, (0.9, 0.99), 0.1, 1.0


def with_torch(model: nn.Module, batches: Tensor) -> Tensor:
    steps, warmup, losses = len(batches), len(batches) // 20, []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
    for n, batch in enumerate(batches):
        share = (1 + math.cos(math.pi * (n - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = PEAK * n / warmup if n < warmup else FINAL + share * (PEAK - FINAL)
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def with_fstep(model: nn.Module, batches: Tensor, *, quantize: bool) -> Tensor:
    steps, losses = len(batches), []
    rate = fstep.warmup_cosine(PEAK, warmup_steps=steps // 20, total_steps=steps, final=FINAL)
    optimizer = fstep.partition(
        matrices=(
            lambda _, p: p.ndim > 1,
            fstep.adamw(rate, betas=BETAS, weight_decay=WEIGHT_DECAY),
        ),
        gains=("*", fstep.adamw(rate, betas=BETAS, weight_decay=0.0)),
    )
    if quantize:
        optimizer = fstep.quantize_state(optimizer)
    transform = fstep.chain(fstep.clip_by_global_norm(MAX_NORM), optimizer)
    step = fstep.compile(fstep.make_step(model, loss_fn, transform), donate=True)
    state = step.init()
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append(metrics["loss"])
    return torch.stack(losses)


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.split, self.mix = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH, is_residual=True)
        self.up, self.down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH, is_residual=True)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.split(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.characters = nn.Parameter(0.02 * torch.randn(characters, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        blocks = (Block() for _ in range(LAYERS))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(WIDTH, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(F.embedding(tokens, self.characters) + self.places)
        return F.linear(x, self.characters)


def linear(inputs: int, outputs: int, *, is_residual: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * LAYERS if is_residual else 1))
    return layer


def main(arguments: list[str] | None = None) -> dict[str, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=Path, default=Path("runs/recipe.png"))
    parser.add_argument("--quantize", action="store_true", help="keep fstep's moments in 8 bits")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    codes = torch.tensor([ord(character) for character in "".join(topics.values())])
    characters, text = codes.unique(return_inverse=True)
    torch.manual_seed(0)
    model = GPT(len(characters)).to(device)
    starts = torch.randint(len(text) - CONTEXT, (options.steps, ROWS, 1))
    batches = text[starts + torch.arange(CONTEXT + 1)].to(device)

    figure, curves = Figure((7, 3.5), layout="tight"), {}
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss"})
    ours = functools.partial(with_fstep, quantize=options.quantize)
    for name, train, width in [("torch", with_torch, 2.5), ("fstep", ours, 0.6)]:
        began = time.perf_counter()
        curves[name] = train(copy.deepcopy(model), batches).cpu()
        label = f"{name}: {time.perf_counter() - began:.0f} s"
        axes.plot(curves[name], linewidth=width, label=label)
        print(
            f"{label}, and a mean loss of {curves[name][-100:].mean():.4f} at the end", flush=True
        )
    print(f"The curves are at most {(curves['torch'] - curves['fstep']).abs().max():.1e} apart.")
    axes.legend()
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot)
    return curves


if __name__ == "__main__":
    main()
